"""The paper's method, against plain loops over its equations: models, crop, training, GAP."""

import gc
import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import data
import gap
import models
import train
import yt8m
from plumbing.running import checkpoints, scoring
from tests.helpers import TINY, command, indexed, report, rows, scores_in, shard, torchrun, video
from yt8m import InputError, Video

# The models.


def plain_lstm(layer, frames):
    """Each direction's outputs, in the order in which it makes them."""

    def norm(x, gain, shift):
        return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * gain + shift

    passes = []
    for d, (W, U, *biases) in enumerate(layer.stock.all_weights):
        h, c, outputs = torch.zeros(U.shape[1]), 0, []
        for x in frames.flip(0) if d else frames:
            gates = (W @ x + U @ h + sum(biases)).chunk(4)
            if layer.layer_norm:
                gains, shifts = layer.gate_gain[d].chunk(4), layer.gate_shift[d].chunk(4)
                gates = map(norm, gates, gains, shifts, strict=True)
            i, f, g, o = gates
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            if layer.layer_norm:
                c = norm(c, layer.cell_norm[d].weight, layer.cell_norm[d].bias)
            outputs.append(h := o.sigmoid() * c.tanh())
        passes.append(torch.stack(outputs))
    return passes


def plain_model(model, stored):
    """One video's probabilities, from the equations."""

    def in_time(passes):
        return [outputs.flip(0) if d else outputs for d, outputs in enumerate(passes)]

    s, encoder, x = model.settings, model.encoder, stored.float() * 4 / 255 + 4 / 512 - 2
    x = x.mean(0, keepdim=True) if s.encoder == "mlp" else x
    rgb, audio = x[:, :1024], x[:, 1024:]
    parts = {"both": [rgb, audio], "visual": [rgb], "audio": [audio]}[s.inputs]
    if s.normalize == "l2":
        x = torch.cat([*map(F.normalize, parts if s.late_fusion else [torch.cat(parts, 1)])], 1)
    else:
        gains = [1 / (torch.arange(part.shape[1]) + 16.0).sqrt() for part in parts]
        gains = [gain * len(gain) / gain.norm() for gain in gains]
        x = torch.cat([F.normalize(p) * gain for p, gain in zip(parts, gains, strict=True)], 1)
    if s.encoder == "mlp":
        descriptor = (encoder[0].weight @ x[0] + encoder[0].bias).relu()
    else:
        layers = list(encoder.layers)
        if s.late_fusion:
            towers = layers.pop(0)
            visual = in_time(plain_lstm(towers.visual, x[:, :1024]))
            x = torch.cat(visual + in_time(plain_lstm(towers.audio, x[:, 1024:])), 1)
        for layer in layers:
            passes = plain_lstm(layer, x)
            x = torch.cat(in_time(passes), 1)
        steps = [math.ceil(k * len(x) / s.points) for k in range(1, s.points + 1)]
        points = torch.cat(passes, 1)[[step - 1 for step in steps]]
        weights = torch.ones(s.points) / s.points
        if s.pooling == "adaptive":
            first, _, second = encoder.attention
            weights = second(first(points.flatten()).tanh()).softmax(0)
        descriptor = weights @ points
    experts = (model.head.weight @ descriptor + model.head.bias).sigmoid()
    if s.head == "logistic":
        return experts
    gates = (model.head.gates.weight @ descriptor).view(3, -1).softmax(0)
    return (gates[:2] * experts.view(2, -1)).sum(0)


def random_batch(lengths):
    torch.manual_seed(0)  # the padding is random too
    return torch.randint(256, (len(lengths), max(lengths), 1152)).byte(), torch.tensor(lengths)


VARIANTS = [(name, {}) for name in models.MODELS] + [
    ("attention", {"layer_norm": True, "head": "moe"}),
    ("cropped", {"inputs": "audio", "pooling": "three-point", "layers": 3}),
    ("attention", {"points": 5}),
    ("late-fusion", {"points": 2, "pooling": "adaptive"}),
    ("late-fusion", {"normalize": "l2"}),
    ("bilstm", {"normalize": "l2", "prior_bias": False}),
]


@pytest.mark.parametrize("name, changes", VARIANTS)
def test_models_match_their_equations_whatever_the_padding_and_batch(name, changes):
    frames, lengths = random_batch([2, 11, 1, 7])
    model = models.build(name, classes=6, hidden=8, **changes)
    for weight in model.parameters():  # so that no gain is 1 and no shift 0
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    ours = model(frames, lengths).sigmoid()
    plain = torch.stack([plain_model(model, v[:T]) for v, T in zip(frames, lengths, strict=True)])
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad(p.square().sum(), model.parameters()) for p in (ours, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", models.MODELS)
def test_a_descriptor_depends_on_neither_padding_nor_batch(name):
    frames, lengths = random_batch([2, 11, 1, 7])
    model = models.build(name, classes=6, hidden=8)
    alone = [model.describe(frames[v : v + 1, :T], T[None]) for v, T in enumerate(lengths)]
    torch.testing.assert_close(model.describe(frames, lengths), torch.cat(alone))
    torch.testing.assert_close(model.head(torch.cat(alone)), model(frames, lengths))


@pytest.mark.parametrize("both_ways", [False, True])
def test_lstm_outputs_and_gradients_match_pytorch(both_ways):
    torch.manual_seed(0)
    layer = models.LSTM(5, 4, both_ways, layer_norm=False).double()
    packed = pack_padded_sequence(torch.randn(7, 4, 5).double(), [7, 4, 4, 1])
    inputs = [packed.data.requires_grad_(), *layer.parameters()]
    ours, theirs = layer(packed.data, packed.batch_sizes), layer.stock(packed)[0].data
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)))


@pytest.mark.parametrize(
    "name, width, stride, directions, points, normalised",
    [
        ("prototype", 1152, 1, 1, 1, False),
        ("visual", 1024, 1, 1, 1, False),
        ("cropped", 1152, 5, 1, 1, False),
        ("bilstm", 1152, 5, 2, 1, False),
        ("layernorm", 1152, 5, 2, 1, True),
        ("attention", 1152, 5, 2, 3, False),
    ],
)
def test_the_rows_of_table_2(name, width, stride, directions, points, normalised):
    model = models.build(name, classes=2, hidden=400)
    first, _ = model.encoder.layers
    assert (first.stock.input_size, model.settings.crop_stride) == (width, stride)
    assert (first.directions, model.encoder.points) == (directions, points)
    assert (first.layer_norm, first.stock.bias) == (normalised, not normalised)
    if normalised:  # the forget gate's shift starts at 1
        assert first.gate_shift[0].view(4, -1).mean(1).tolist() == pytest.approx(
            [0, 1, 0, 0], abs=0.03
        )


def test_three_points_of_seven_frames():
    frames = models.pooling_frames(torch.tensor([7, 1]), points=3) + 1
    assert frames[0].T.tolist() == [[3, 5, 7], [5, 3, 1]] and (frames[1] == 1).all()


def test_late_fusion_has_the_authors_widths():
    with torch.device("meta"):
        stack = models.build("late-fusion", classes=1).encoder
    assert [m.hidden_size for m in stack.modules() if isinstance(m, nn.LSTM)] == [512, 150, 1200]


@pytest.mark.parametrize(
    "changes", [{"pooling": "max"}, {"head": "svm"}, {"stride": 0}, {"points": 5}]
)
def test_unknown_settings_are_refused(changes):
    with pytest.raises(InputError, match=next(iter(changes))[:5]):
        models.build("bilstm", classes=2, hidden=2, **changes)


def test_dropout_keeps_one_mask_for_all_of_a_videos_frames():
    frames, lengths = random_batch([4, 4])
    model, inputs = models.build("prototype", classes=2, hidden=2, dropout=0.5), []
    model.encoder.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model(frames, lengths)
    dropped = (inputs[0] == 0).view(4, 2, 1152)  # (step, video, feature)
    assert (dropped == dropped[0]).all() and (dropped[0, 0] != dropped[0, 1]).any()
    assert dropped.float().mean() == pytest.approx(0.5, abs=0.05)


def test_the_mlp_drops_out_its_input_and_its_output():
    model = models.build("mlp", classes=2, hidden=999, dropout=0.5)
    first, seen = model.encoder[0], []
    first.register_forward_hook(lambda _, args, output: seen.extend([args[0], output.relu()]))
    descriptors = model.describe(*random_batch([4, 4]))
    inputs, units = seen
    kept = (descriptors / units)[units > 0]
    assert set(kept.tolist()) == {0, 2} and kept.mean().item() == pytest.approx(1, abs=0.15)
    assert (inputs == 0).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("head", ["logistic", "moe"])
def test_a_new_head_gives_each_label_its_frequency(head):
    frequencies = torch.tensor([0.001, 0.1, 0.5])
    model = models.Model(models.Settings(3, hidden=8, head=head), frequencies)
    probabilities = model(*random_batch([4, 3])).sigmoid()
    torch.testing.assert_close(probabilities, frequencies.expand(2, 3), rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_stay_finite_in_mixed_precision(dtype):
    torch.manual_seed(0)
    head, x = models.MixtureOfExperts(4, 50), (500 * torch.randn(9, 4)).requires_grad_()
    with torch.autocast("cpu", dtype):
        logits = head(x)
    logits.sum().backward()
    assert logits.abs().max() > 100 and logits.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize("name", ["mlp", "attention"])
@pytest.mark.parametrize("part", ["visual", "audio"])
def test_zero_bytes_mean_no_picture_or_no_audio(name, part):
    frames, lengths = random_batch([5, 3])
    floats = torch.from_numpy(yt8m.dequantize(frames.numpy()))
    frames[:, 1:, models.COLUMNS[part]] = floats[:, 1:, models.COLUMNS[part]] = 0
    model = models.build(name, classes=6, hidden=8)
    torch.testing.assert_close(model(frames, lengths), model(floats, lengths))


@pytest.mark.parametrize("name", ["mlp", "layernorm", "adaptive"])
def test_mixed_precision_stays_near_float32(name):
    frames, lengths = random_batch([5, 3])
    model, results = models.build(name, classes=6, hidden=8), []
    for mixed in False, True:
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits = model(frames, lengths)
        gradients = torch.autograd.grad(logits.sum(), model.parameters())
        results.append(torch.cat([tensor.flatten() for tensor in (logits, *gradients)]))
    assert 0 < (results[0] - results[1]).norm() < 0.1 * results[0].norm()


def test_the_mean_frame_and_the_predicting_head_stay_float32():
    frames, lengths = random_batch([5, 3])
    model, means = (
        models.build("mlp", classes=999, hidden=8).eval(),
        models.mean_frame(frames, lengths),
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert models.mean_frame(frames, lengths).equal(means)
        assert len(model(frames, lengths)[0].unique()) > 990


def test_the_two_experts_learn_different_things():
    model = models.Model(models.Settings(1, hidden=8, head="moe"), torch.tensor([0.1]))
    model(*random_batch([5, 3])).sum().backward()
    assert not torch.equal(*model.head.weight.grad)


def test_layer_norm_has_finite_gradients_on_silence():
    frames, lengths = random_batch([60, 50])
    frames[..., 1024:] = 0
    model = models.build("late-fusion", classes=6, hidden=64, layer_norm=True)
    model(frames, lengths).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_lstm_refuses_a_second_derivative_and_frees_its_states():
    model = models.build("bilstm", classes=2, hidden=3)
    loss = model(*random_batch([4, 3])).sum()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, model.parameters(), create_graph=True)
    loss.backward()
    with_states = [o for o in gc.get_objects() if type(o) is torch.Tensor and o.shape[1:] == (3,)]
    assert not with_states


# The crop and the epoch.


@pytest.mark.parametrize("stride", [1, 3, 5])
def test_the_crops_cover_each_frame_once(stride):
    for T in range(1, 13):
        crops = data.random_crops(T, draw=T * 7, stride=stride, count=min(stride, T))
        assert sorted(t for crop in crops for t in range(T)[crop]) == list(range(T))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_gives_each_video_once_with_new_crops(toy, workers):
    files = sorted(toy.glob("train*"))
    videos = {v.id: v for file in files for v in yt8m.read_videos(file)}
    epochs = []
    for seed in 0, 1:
        starts = []
        for batch in data.loader(files, 8, crop=True, workers=workers, seed=seed):
            assert batch.frames.dtype == torch.uint8 and len(batch.ids) <= 8
            for id, frames, length, labels in zip(*batch, strict=True):
                whole = np.hstack([videos[id].rgb, videos[id].audio])
                (start,) = [s for s in range(5) if np.array_equal(whole[s::5], frames[:length])]
                assert not frames[length:].any()
                assert length and labels.nonzero()[:, 0].tolist() == sorted(videos[id].labels)
                starts.append((id, start))
        assert sorted(id for id, _ in starts) == sorted(videos)
        epochs.append(dict(starts))
    assert list(epochs[0]) != list(epochs[1]) and epochs[0] != epochs[1]
    assert set(epochs[0].values()) == set(range(5))


def test_a_large_set_is_shuffled_in_runs_of_neighbours(toy):
    videos = indexed(toy / "train*")
    small = data.plan_epoch(videos, seed=0, epoch=0)[:, 0]
    videos.rows["size"] = 1 << 25
    large, later = (data.plan_epoch(videos, 0, epoch)[:, 0] for epoch in (0, 1))
    assert sorted(large) == list(range(78)) and list(large) != list(later)
    assert (np.diff(small) == 1).mean() < 0.1 and 0.85 < (np.diff(large) == 1).mean() < 0.95


@pytest.mark.parametrize("videos, sizes", [(17, [6, 6, 5]), (16, [8, 8]), (9, [5, 4]), (3, [3])])
def test_an_epoch_leaves_no_tiny_batch(videos, sizes):
    shard("a", *(video(str(n)) for n in range(videos)))
    assert [len(batch.ids) for batch in data.loader("a", 8)] == sizes


def test_an_hour_long_video_is_whole_and_shrinks_its_batch():
    shard("a", video("hour", T=3600), *(video(str(n)) for n in range(40)))
    (batch,) = [b for b in data.loader("a", 32, crop=False) if "hour" in b.ids]
    assert batch.lengths.max() == 3600 and len(batch.ids) <= 3


# Training and the ensemble.


def test_two_steps_match_a_plain_calculation():
    videos = [video("a", [0, 2], 3), video("b", [1], 5), video("c", [2], 1)]
    start = "--data", shard("a", *videos), "--device", "cpu", "--float32", "--batch-size", 4
    first = "--model", "prototype", "--classes", 3, "--hidden", 4, "--lr", 0.008
    command(*start, *first, "--out", "start")
    recipe = "--lr", 0.1, "--weight-decay", 0.5, "--head-l2", 0.2, "--clip", 0.1, "--dropout", 0
    command(*start, "--init", "start", "--epochs", 2, *recipe, "--head-rate", 3, "--out", "end")

    model = train.load_model("start")
    weights = list(model.parameters())
    m, v = [0] * len(weights), [0] * len(weights)
    for t, done in (1, 0.25), (2, 0.75):  # the middle of each step
        loss = 0.2 * model.head.weight.square().sum() / 2
        for one in videos:
            p = plain_model(model, torch.from_numpy(np.hstack([one.rgb, one.audio])))
            loss -= sum((p[k] if k in one.labels else 1 - p[k]).log() for k in range(3)) / 4
        gradients = torch.autograd.grad(loss, weights)
        norm = sum(g.square().sum() for g in gradients).sqrt()
        assert norm > 0.1
        lr = 0.1 * (1 - done) / 0.95
        for n, (w, g) in enumerate(zip(weights, gradients, strict=True)):
            g = g * 0.1 / norm
            m[n], v[n] = 0.9 * m[n] + 0.1 * g, 0.999 * v[n] + 0.001 * g**2
            w.data *= 1 - lr * 0.5 * (w.ndim > 1)
            rate = 3 * lr if w is model.head.weight else lr
            w.data -= rate * m[n] / (1 - 0.9**t) / ((v[n] / (1 - 0.999**t)).sqrt() + 1e-8)
    # Adam magnifies the rounding in a gradient that is nearly 0, so a rare weight may stray.
    for ours, plain in zip(train.load_model("end").parameters(), weights, strict=True):
        assert (ours - plain).abs().quantile(0.999) < 1e-3


def test_two_processes_get_the_gradient_of_one_with_twice_the_batch():
    for n in 0, 1:
        shard(f"d/{n}.tfrecord", *(video(f"{n}-{k}", [k]) for k in range(4)))
    same = "--data", "d", *TINY, "--model", "prototype", "--float32", "--epochs", 1
    same += "--dropout", 0, "--clip", 1e9, "--no-prior-bias"
    command(*same, "--batch-size", 8, "--out", "one")
    code, err = torchrun(*same, "--batch-size", 4, "--out", "two")
    assert code == 0, err
    states = [checkpoints.read(Path(run))["kept"]["AdamW"]["state"] for run in ("one", "two")]
    torch.testing.assert_close(*states)  # after one step, Adam holds a tenth of the gradient


def test_the_loop_follows_its_seed_and_switches_dropout(toy, monkeypatch):
    def spy(model, frames, lengths, usual=models.Model.forward):
        calls.append((torch.is_grad_enabled(), model.training, lengths.tolist()))
        starts.append(model.encoder.layers[0].stock.weight_hh_l0.sum().item())
        return usual(model, frames, lengths)

    monkeypatch.setattr(models.Model, "forward", spy)
    seen = []
    for seed in 0, 1:
        calls, starts = [], []
        run = train.fit("--data", toy, *TINY, "--seed", seed)
        assert all(learning == dropping for learning, dropping, _ in calls)
        steps = [lengths for learning, _, lengths in calls if learning]
        assert len(steps) == 20 and steps[:10] != steps[10:]
        seen.append((starts[0], steps))
    assert seen[0][0] != seen[1][0] and seen[0][1] != seen[1][1]
    one_crop = train.fit("--data", toy, "--predict", run, "--crops", 1, "--device", "cpu")
    assert float(rows(run / "log.csv")[-1]["validation_gap"]) == report(one_crop)["gap"]


def test_the_gradient_is_clipped_at_its_true_scale():
    model = nn.Linear(1, 1, bias=False)
    start, optimizer = model.weight.item(), torch.optim.SGD(model.parameters(), lr=1)
    train.train_step(3 * model.weight.sum(), model, optimizer, torch.amp.GradScaler("cpu"), clip=2)
    assert model.weight.item() == pytest.approx(start - 2, abs=1e-5)


def test_training_on_validation_keeps_the_last_tenth():
    files = train.train_on_validation({"train": [-1], "validate": [*range(21)]})
    assert files == {"train": [*range(-1, 18)], "validate": [18, 19, 20]}


def test_each_bias_starts_at_its_labels_odds():
    shard("a", *(video(str(n), [0, 1] if n < 2 else [0]) for n in range(8)))
    still = "--data", "a", "--classes", 3, "--hidden", 2, "--epochs", 1, "--lr", 1e-12
    command(*still, "--out", "prior")
    assert train.load_model("prior").head.bias.sigmoid().tolist() == pytest.approx([0.9, 0.3, 0.1])
    command(*still, "--no-prior-bias", "--out", "even")
    assert train.load_model("even").head.bias.abs().max() <= 0.5


@pytest.mark.parametrize("steps, share", [(1, 0.998), (1000, 0.298), (10_000, 0.0407)])
def test_the_longer_an_mlp_trains_the_less_of_the_bias_it_is_given(steps, share):
    videos = SimpleNamespace(train=indexed(shard("a", video("x", [0]), video("y", [0]))))
    settings, recipe = models.Settings(1, "mlp"), SimpleNamespace(lr=0.002)
    job = SimpleNamespace(videos=videos, settings=settings, recipe=recipe, steps=steps)
    assert train.prior(job).logit().item() == pytest.approx(share * math.log(3), 0.01)


def chosen(videos, processes=1, given=None, classes=4716, **changes):
    settings = models.Settings(classes, **changes)
    return train.choose_recipe((given or {}) | changes, settings, videos, processes)


def test_the_default_width_follows_the_data():
    sizes = {(4_906_660, 4716): 1024, (3_888_919, 3862): 1024, (22_160, 527): 256, (9, 2): 64}
    assert {(N, C): chosen(N, classes=C)[1].hidden for N, C in sizes} == sizes
    assert chosen(9, given=train.AUTHORS)[1].hidden == chosen(9, encoder="mlp")[1].hidden == 1024
    assert chosen(9, given={"schedule": "staircase"})[1].hidden == 1024
    assert train.choose_recipe({}, models.Settings(2, hidden=7), 9, fine_tuning=True)[1].hidden == 7


def test_defaults_follow_the_data_the_width_and_the_processes():
    recipe, settings = chosen(4_906_660)
    assert (recipe, settings.dropout) == (train.Recipe(5, 128, 1e-3, 1, weight_decay=0), 0)
    recipe, _ = chosen(100, hidden=64)  # batches of a 16th of 128, and 16^¾ = 8
    assert (recipe.batch_size, recipe.epochs, recipe.lr, recipe.head_rate) == (8, 20, 1e-3, 32)
    assert chosen(100, hidden=64, encoder="mlp")[0].lr == 8e-3
    assert chosen(100, hidden=64, given={"lr": 0.01})[0].head_rate == 4
    assert chosen(100, hidden=64, given={"head_rate": 2})[0].lr == 8e-3
    recipe, settings = chosen(22_160, classes=527, inputs="audio")  # as docs/training.md says
    assert (recipe.epochs, recipe.lr, settings.dropout) == (16, 0.004, pytest.approx(0.2))
    assert recipe.weight_decay * recipe.lr * 16 * 22_160 / 128 == pytest.approx(3)
    one, four = (chosen(40_000, processes=n)[0].weight_decay for n in (1, 4))
    assert four == pytest.approx(4 * one) and one > 0  # for a quarter of the steps


def test_defaults_for_the_mlp_several_crops_fine_tuning_and_few_steps():
    recipe, settings = chosen(12_800, encoder="mlp")  # 2,000 steps
    assert (settings.dropout, recipe.weight_decay * recipe.lr * 2000) == pytest.approx((0.3, 6))
    recipe, settings = chosen(12_800, given={"train_crops": 5})
    assert (recipe.epochs, settings.dropout) == (4, pytest.approx(0.4))
    recipe, _ = train.choose_recipe({}, models.Settings(2, hidden=64), 12_800, fine_tuning=True)
    assert (recipe.lr, recipe.weight_decay) == (0.002, 0)
    assert chosen(8)[0].weight_decay == chosen(80)[0].weight_decay  # both count as 400 steps


def test_no_rate_makes_the_weights_decay_more():
    usual, low, high = (chosen(6000, given=g)[0] for g in ({}, {"lr": 1e-6}, {"lr": 0.1}))
    assert low.weight_decay == usual.weight_decay
    assert high.lr * high.weight_decay == pytest.approx(usual.lr * usual.weight_decay)


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden 64 --lr 1e-4 --epochs 60",
        "--hidden 64 --lr 1e-7",
        "--hidden 1",
        "--lr 1e-5 --epochs 3",
        "--hidden 8 --batch-size 1 --epochs 7",
        "--hidden 32 --batch-size 100 --epochs 100",
        "--hidden 4 --lr 1e-5 --model attention --epochs 10",
    ],
)
def test_no_choice_of_flags_falls_below_label_frequencies(flags):
    data.synthesize("d", shards=1, videos=100, frames=range(5, 8))
    run = train.fit("--data", "d", "--classes", 500, "--model", "mlp", *flags.split())
    (training,), (validation,) = (data.loader(f"d/{s}*", 100) for s in ("train", "validate"))
    counts = training.labels.sum(0) + torch.linspace(0.5, 0, 4716)  # with no ties
    assert report(run)["gap"] > 0.95 * gap.gap(counts.expand(100, -1), validation.labels)


EIGHT_FLAGS = """--normalize l2 --no-prior-bias --dropout 0 --weight-decay 0
    --schedule staircase --lr 0.001 --epochs 5 --head-l2 1e-8"""


def test_the_authors_recipe_undoes_every_departure():
    small = "--data", shard("a", video()), "--classes", 2, "--hidden", 4
    run = train.fit(*small, "--authors")
    recipe = train.Recipe(**json.loads((run / "settings.json").read_text())["recipe"])
    assert recipe == train.Recipe(5, 128, 1e-3, 1, 0, schedule="staircase", head_l2=1e-8)
    model = train.load_model(run)
    _, _, b1, b2 = model.encoder.layers[0].stock.all_weights[0]
    assert (b1 + b2).tolist() == pytest.approx([0] * 4 + [1] * 4 + [0] * 8, abs=0.02)
    assert (model.gain == 1).all() and model.head.bias.abs().max() < 0.5
    spelt_out = train.load_model(train.fit(*small, *EIGHT_FLAGS.split()))
    torch.testing.assert_close(spelt_out.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert rows(train.fit(*small, "--epochs", 1, "--authors") / "log.csv")[-1]["epoch"] == "1"


def test_the_rate_rises_for_a_twentieth_of_the_run_and_then_falls(toy):
    run = train.fit("--data", toy, *TINY, "--batch-size", 1, "--epochs", 1, "--lr", 0.1)
    for row in rows(run / "log.csv"):
        done = (int(row["step"]) - 0.5) / 78
        assert float(row["lr"]) == pytest.approx(np.interp(done, [0, 0.05, 1], [0, 0.1, 0]))


def test_the_authors_staircase():
    authors = train.Recipe(5, 128, lr=1e-3, head_rate=1, weight_decay=0, schedule="staircase")
    assert train.learning_rate(authors, 0.5, 8_000_000) == pytest.approx(1e-3 * 0.95**2)


def test_only_the_lstm_can_learn_the_order_of_frames():
    rng = np.random.default_rng(0)
    for split in "train", "validate":
        videos = []
        for n in range(100):  # the same frames, rising in class 0 and falling in class 1
            frames = yt8m.quantize(np.linspace(-1, 1, 20)[:, None] + rng.normal(0, 0.5, (20, 1152)))
            for label, order in enumerate([frames, frames[::-1]]):
                videos.append(
                    Video(f"{split}{n}-{label}", [label], order[:, :1024], order[:, 1024:])
                )
        shard(f"d/{split}.tfrecord", *videos)
    small = "--data", "d", "--classes", 2, "--hidden", 8, "--epochs", 4
    assert report(train.fit(*small, "--model", "attention"))["hit_at_one"] > 0.95
    assert report(train.fit(*small, "--model", "mlp"))["hit_at_one"] == 0.5


def test_the_ensemble_averages_probabilities_over_crops_and_runs(toy, trained, capsys):
    command("--data", toy, *TINY, "--model", "mlp", "--out", "mlp")
    Path("n.csv").write_text("label_id,label_name\n" + "".join(f"{n},T{n}\n" for n in range(100)))
    own = [video("short", T=2), video("long", T=23)]
    options = "--out", "p", "--float32", "--device", "cpu", "--names", "n.csv"
    command("--data", shard("own", *own), toy, "--predict", trained, "mlp", *options)
    lstm, mlp, got = train.load_model(trained), train.load_model("mlp"), scores_in("p/test.csv")
    for v in own:
        frames = torch.from_numpy(np.hstack([v.rgb, v.audio]))
        crops = [plain_model(lstm, frames[start::5]) for start in range(min(5, len(frames)))]
        assert train.predict_video(lstm, v) == pytest.approx(
            (sum(crops) / len(crops)).tolist(), 1e-4
        )
        mean = (sum(crops) / len(crops) + plain_model(mlp, frames)) / 2
        assert list(got[v.id].values()) == pytest.approx(mean[list(got[v.id])].tolist(), 1e-4)
    out = capsys.readouterr().out
    assert f"short: T{next(iter(got['short']))} 0." in out and "worst topics" in out


def test_the_stride_is_saved_and_sets_the_crops(toy):
    command("--data", toy, *TINY, "--float32", "--stride", 3, "--out", "run")
    model, one = (
        train.load_model("run"),
        max(yt8m.read_videos(toy / "test0000.tfrecord"), key=lambda v: len(v.rgb)),
    )
    frames = torch.from_numpy(np.hstack([one.rgb, one.audio]))
    mean = sum(plain_model(model, frames[start::3]) for start in range(3)) / 3
    got = scores_in("run/test.csv")[one.id]
    assert list(got.values()) == pytest.approx(mean[list(got)].tolist(), 1e-4)
    assert json.loads(Path("run/settings.json").read_text())["settings"]["stride"] == 3


def test_train_crops_reads_each_video_once_for_all_its_crops():
    whole = video("long", T=20)
    videos = data.Videos(indexed(shard("a", whole)), classes=2, stride=5, crops=3)
    batch = videos.batch(np.array([[0, 4]]))
    assert np.array_equal(batch.frames[:, 0, :1024], whole.rgb[[4, 0, 1]])
    command("--data", "a", *TINY, "--train-crops", 3, "--out", "run")
    assert rows("run/log.csv")[-1]["videos"] == str(2 * 3)


def test_the_demo_runs(monkeypatch):
    usual = data.synthesize
    monkeypatch.setattr(data, "synthesize", lambda folder: usual(folder, 2, 20, range(3, 9)))
    command("--demo", "--epochs", 1, "--hidden", 4)
    command("--demo", "--epochs", 1, "--init", "runs/attention-1")
    assert len(rows("runs/fine-tuned-1/validate.csv")) == 20


# GAP.


def plain_scores(scores, labels):
    """GAP, Hit@1 and PERR, one prediction at a time."""
    pool, first, perr = [], 0, 0
    for row, truth in zip(scores.tolist(), labels.tolist(), strict=True):
        ranked = sorted(zip([-score for score in row], truth, strict=True))
        pool += ranked[:20]
        first += ranked[0][1]
        perr += sum(hit for _, hit in ranked[: sum(truth)]) / max(1, sum(truth))
    total = right = 0
    for seen, (_, hit) in enumerate(sorted(pool), 1):
        right += hit
        total += hit * right / seen
    return total / labels.sum(), first / len(scores), perr / len(scores)


def test_gap_worked_on_paper():
    scores = np.array([[0.9, 0.8, 0.1], [0.7, 0.2, 0.3]])
    labels = np.array([[1, 0, 1], [1, 0, 0]])
    assert gap.gap(scores, labels) == pytest.approx((1 / 1 + 2 / 3 + 3 / 6) / 3)
    tensor = torch.tensor(scores, requires_grad=True).bfloat16()
    assert gap.gap(tensor, torch.tensor(labels).float()) == gap.gap(scores - 5, labels > 0)
    assert gap.gap(np.ones((1, 4)), np.eye(4)[:1]) == 1 / 4  # a tie puts the right answer last
    assert gap.gap(np.arange(30)[None], np.isin(np.arange(30), [0, 29])[None]) == 1 / 2
    assert gap.gap(scores.tolist(), labels.tolist(), top=1) == pytest.approx((1 / 1 + 2 / 2) / 3)
    assert gap.average_precision(np.array([0.9, 0.8, 0.7, 0.6]), np.array([1, 0, 0, 0]), 1) == 1
    with pytest.raises(InputError, match="scores first"):
        gap.gap(labels, scores)
    with pytest.raises(InputError, match="NaN"):
        gap.gap(np.where(np.eye(30), np.nan, 1), np.eye(30))


@pytest.mark.parametrize("classes, density, ties", [(60, 0.05, 0), (60, 0.5, 0), (12, 0.3, 1)])
def test_scores_match_a_plain_loop(classes, density, ties):
    rng = np.random.default_rng(classes)
    labels = rng.random((300, classes)) < density
    scores = (rng.normal(size=labels.shape) + labels).round(0 if ties else 12)
    parts = [slice(0, 7), slice(7, 300)]
    got = gap.join(gap.best(scores[p], labels[p]) for p in parts)
    expected = plain_scores(scores, labels)
    assert (got.gap(), got.hit_at_one.mean(), got.perr.mean()) == pytest.approx(expected)
    assert gap.gap(scores, labels) == pytest.approx(expected[0])
    if classes < 20:
        assert dict(scoring.by_class(got))[3] == pytest.approx(
            plain_scores(scores[:, 3:4], labels[:, 3:4])[0]
        )


def test_mean_average_precision_leaves_out_a_class_with_no_true_video():
    scores = [[0.9, 0.1, 0.5], [0.8, 0.7, 0.5], [0.2, 0.6, 0.5]]
    labels = [[1, 0, 0], [0, 0, 0], [1, 1, 0]]
    first, second = (1 / 1 + 2 / 3) / 2, 1 / 2
    assert gap.mean_average_precision(scores, labels) == pytest.approx((first + second) / 2)


def test_equal_scores_share_their_precision_in_mean_average_precision():
    assert gap.mean_average_precision([[0.5]] * 4, [[1], [0], [1], [0]]) == 0.5
    scores, labels = [[0.9], [0.5], [0.5], [0.5], [0.1]], [[0], [1], [1], [0], [1]]
    assert gap.mean_average_precision(scores, labels) == pytest.approx((2 / 4 + 2 / 4 + 3 / 5) / 3)


def test_the_gap_of_label_frequencies():
    labels = [[0, 1, 0], [0, 1, 1], [0, 1, 0], [0, 0, 0]]  # label 1 for all four, then label 2
    expected = (1 / 1 + 2 / 2 + 3 / 3 + 4 / 6) / 4
    assert scoring.frequency_gap(gap.best(np.zeros((4, 3)), labels)) == pytest.approx(expected)
