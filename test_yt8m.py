"""All tests, on synthetic data, in the order yt8m, gap, data, models, train."""

import copy
import csv
import errno
import gzip
import importlib
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tfrecord import TFRecordWriter, example_pb2
from tfrecord.reader import tfrecord_iterator
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import data
import flags
import gap
import models
import runs
import splits
import train
import yt8m
from plumbing import InputError
from yt8m import Video

HERE = Path(__file__).parent
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TINY = ["--classes", 100, "--hidden", 8, "--batch-size", 8, "--epochs", 2, "--device", "cpu"]
TINY += ["--dropout", 0.1, "--weight-decay", 0.1]


def video(id="a", labels=(1,), T=6, release=None):
    frames = np.frombuffer(random.Random(id).randbytes(T * 1152), np.uint8).reshape(T, 1152)
    return Video(id, list(labels), frames[:, :1024], frames[:, 1024:], release)


def means(id="a", labels=(1,), release=None):
    frame = video(id, labels, 1, release)
    return frame._replace(rgb=yt8m.dequantize(frame.rgb), audio=yt8m.dequantize(frame.audio))


def shard(path, *videos):
    yt8m.write_videos(path, videos)
    return path


def foreign(path, context=None, **lists):
    """A record from the tfrecord package's writer, which knows nothing of our checks."""
    context = {"id": (b"abcd", "byte"), "labels": ([1], "int")} | (context or {})
    writer = TFRecordWriter(str(path))
    writer.write({k: v for k, v in context.items() if v}, lists or None)
    writer.close()
    return path


def raw(T, width):
    return [bytes([t % 255 + 1]) * width for t in range(T)], "byte"


def command(*argv):
    train.main([str(word) for word in argv])


def refused(*argv):
    with pytest.raises(SystemExit) as stop:
        command(*argv)
    return stop.value.code


def script(*argv, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE)}
    return subprocess.Popen(
        [sys.executable, *map(str, argv)],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scores_in(path):
    pairs = {row["VideoId"]: row["LabelConfidencePairs"].split() for row in rows(path)}
    return {
        id: dict(zip(map(int, p[::2]), map(float, p[1::2]), strict=True)) for id, p in pairs.items()
    }


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    data.synthesize(folder, shards=6, videos=13, frames=range(1, 25))
    return folder


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    command("--data", toy, *TINY, "--out", folder)
    return folder


# yt8m.py


@pytest.mark.parametrize("key, release", [("video_id", 2017), ("id", 2018)])
def test_reads_what_another_writer_wrote(key, release):
    context = {"id": None, key: (b"Ab-_", "byte"), "labels": ([9, 2], "int")}
    (read,) = yt8m.read_videos(foreign("a", context, rgb=raw(3, 1024), audio=raw(3, 128)))
    assert (read.id, read.labels, read.release) == ("Ab-_", [9, 2], release)
    assert read.rgb.tolist() == [[1] * 1024, [2] * 1024, [3] * 1024]
    assert read.audio[:, -1].tolist() == [1, 2, 3] and read.size == os.path.getsize("a")
    context |= {"mean_rgb": (np.arange(1024.0), "float"), "mean_audio": ([0.5] * 128, "float")}
    (read,) = yt8m.read_videos(foreign("b", context))
    assert read.rgb.tolist() == [list(range(1024))] and read.audio.tolist() == [[0.5] * 128]


def test_another_reader_reads_what_we_wrote():
    written = video("x", [3, 4], 2)
    (record,) = map(bytes, tfrecord_iterator(str(shard("a", written))))
    example = example_pb2.SequenceExample.FromString(record)
    assert example.context.feature["labels"].int64_list.value == [3, 4]
    frames = example.feature_lists.feature_list["audio"].feature
    assert frames[1].bytes_list.value == [written.audio[1].tobytes()]


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_written_reads_back(seed):
    rng = random.Random(seed)
    release, written = rng.choice([None, 2017, 2018]), []
    for _ in range(4):
        id = "".join(rng.choices("aB0_-" if release else 'aB ,"é漢/\\.', k=rng.randint(1, 200)))
        labels = rng.sample(range(3862), rng.randint(bool(release), 25))
        T = rng.choice([1, 2, 16, 301])
        written.append(video(id, labels, T, release) if seed % 2 else means(id, labels, release))
    for ours, read in zip(written, yt8m.read_videos(shard("a", *written)), strict=True):
        assert (read.id, read.labels, read.release) == (ours.id, ours.labels, release)
        assert np.array_equal(read.rgb, ours.rgb) and np.array_equal(read.audio, ours.audio)


def test_quantisation():
    assert yt8m.dequantize(np.uint8([0, 255])).tolist() == [-1.9921875, 2.0078125]
    every = np.arange(256, dtype=np.uint8)
    assert np.array_equal(yt8m.quantize(yt8m.dequantize(every)), every)
    assert yt8m.quantize(np.array([-9.0, 9.0])).tolist() == [0, 255]


def test_any_damaged_byte_or_cut_is_caught():
    whole = Path(shard("a", video("a", T=1), video("b", T=1))).read_bytes()
    half, rng = len(whole) // 2, random.Random(0)
    for at in range(half, len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ rng.randint(1, 255)]) + whole[at + 1 :]
        for n, damaged in enumerate([flipped, whole[: max(at, half + 1)]]):
            Path(f"b{at}{n}").write_bytes(damaged)
            with pytest.raises(InputError, match=f"b{at}{n}, record 2"):
                list(yt8m.read_videos(f"b{at}{n}"))


TERABYTES = (5 << 40).to_bytes(8, "little")


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda whole: b"", "empty"),
        (lambda whole: whole[:-9], "cut short"),
        (lambda whole: whole + bytes(4096), "record 2: the file is padded with zeros"),
        (lambda whole: TERABYTES + TFRecordWriter.masked_crc(TERABYTES), "past the limit"),
        (lambda whole: b"<!DOCTYPE html><h1>403</h1>", "error page"),
        (lambda whole: b"VideoId,LabelConfidencePairs\n", "CSV"),
        (gzip.compress, "gunzip"),
        (lambda whole: whole[12:-4], "no TFRecord framing"),
        (lambda whole: yt8m.wrap_record(b"\x0a\xff\xff"), "not a YouTube-8M record"),
    ],
)
def test_broken_files(change, cause):
    path = shard(Path("train0.tfrecord"), video())
    path.write_bytes(change(path.read_bytes()))
    assert re.search(f"train0.tfrecord, .*{cause}", refused("--data", ".", *TINY))


@pytest.mark.parametrize(
    "context, lists, cause",
    [
        ({}, {"rgb": ([[0.5] * 1024], "float")}, "floats"),
        ({}, {"RGB/feature/floats": ([[0.5] * 1024], "float")}, "no rgb.*RGB/feature/floats"),
        ({}, {"rgb": raw(2, 1000)}, "1024 bytes wide"),
        ({}, {"rgb": ([bytes(1023), bytes(1025)], "byte")}, "1024 bytes wide"),
        ({}, {"rgb": raw(0, 1024)}, "no frames"),
        ({}, {"audio": raw(2, 128)}, "no rgb"),
        ({}, {"rgb": raw(60, 1024), "audio": raw(20, 128)}, "20 audio frames for 60"),
        ({}, {"rgb": raw(100_001, 1024)}, "past the limit"),
        ({"labels": ([-1], "int")}, {"rgb": raw(1, 1024)}, "label -1"),
        ({"labels": ([3862], "int")}, {"rgb": raw(1, 1024)}, "label 3862"),
        ({"labels": ([b"cat"], "byte")}, {"rgb": raw(1, 1024)}, "not integers"),
        ({"id": None}, {"rgb": raw(1, 1024)}, "id is missing"),
        ({"mean_rgb": ([0.5] * 9, "float")}, {}, "1024 floats wide"),
        ({"mean_rgb": ([math.nan] * 1024, "float")}, {}, "NaN"),
    ],
)
def test_other_contents(context, lists, cause):
    with pytest.raises(InputError, match=f"odd, record 1: .*{cause}"):
        list(yt8m.read_videos(foreign("odd", context, **lists)))


def test_missing_audio_reads_as_zero_bytes():
    (read,) = yt8m.read_videos(foreign("a", rgb=raw(4, 1024)))
    assert read.audio.shape == (4, 128) and not read.audio.any()
    (read,) = yt8m.read_videos(foreign("a", rgb=raw(4, 1024), audio=raw(3, 128)))
    assert read.audio[:, 0].tolist() == [1, 2, 3, 0]


def test_a_refused_write_leaves_the_old_file():
    floats = video()._replace(rgb=np.zeros((6, 1024)))
    shard("a", video("old"))
    with pytest.raises(InputError, match="a, video 2: .*quantize"):
        shard("a", video(), floats)
    with pytest.raises(InputError, match="record 2: its level"):
        shard("a", video(), means())
    assert [v.id for v in yt8m.read_videos("a")] == ["old"] and os.listdir() == ["a"]


def test_finding_shards():
    for name in "d[1]/deep/trainA.tfrecord", "d[1]/testb.tfrecord", "d[1]/plan.json":
        shard(name, video(name))
    assert [p.name for p in yt8m.find_shards("d[1]")] == ["testb.tfrecord", "trainA.tfrecord"]
    assert yt8m.find_shards(["d*/*"]) == yt8m.find_shards("d[1]")


def test_inspection_lists_every_bad_shard(monkeypatch, capsys):
    shard("train0.tfrecord", video("a", [1, 2], 3, 2018), video("b", [5], 4, 2018))
    Path("train1.tfrecord").touch()
    Path("train2.tfrecord").write_text("Not found")
    monkeypatch.setattr(sys, "argv", ["yt8m", "."])
    with pytest.raises(SystemExit) as stop:
        yt8m.main()
    out, err = capsys.readouterr()
    assert stop.value.code and "train1" in err and "train2" in err
    assert "3862 classes" in out and "2 videos, 7 frames, 3 labels" in out and "1 of 3" in out


@pytest.mark.parametrize(
    "text",
    [
        "label_id,label_name\n2,Paris, Texas\n0,Café\n1,\n",
        '\ufeffMy topics\r\n\r\nLABEL_ID; Label_Name\r\n0;Café\r\n;\r\n2;"Paris, Texas"\r\n',
        'Index,Count,Name,Text\n2,5,"Paris, Texas","a,\nb"\n1,5,,\n0,5,Café,c\n',
    ],
)
def test_names(text):
    Path("n.csv").write_bytes(text.encode())
    assert yt8m.read_names("n.csv", 3) == ["Café", "topic 1", "Paris, Texas"]
    with pytest.raises(InputError, match="3 classes, not the model's 4"):
        yt8m.read_names("n.csv", 4)


# gap.py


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
    with pytest.raises(InputError, match="NaN"):
        gap.gap(np.where(np.eye(30), np.nan, 1), np.eye(30))


@pytest.mark.parametrize("classes, density, ties", [(60, 0.05, 0), (60, 0.5, 0), (12, 0.3, 1)])
def test_scores_match_a_plain_loop(classes, density, ties):
    rng = np.random.default_rng(classes)
    labels = rng.random((300, classes)) < density
    scores = (rng.normal(size=labels.shape) + labels).round(0 if ties else 12)
    parts = [slice(0, 7), slice(7, 300)]
    got = gap.join(gap.keep_best(["v"] * len(scores[p]), scores[p], labels[p]) for p in parts)
    expected = plain_scores(scores, labels)
    assert (got.gap(), got.hit_at_one.mean(), got.perr.mean()) == pytest.approx(expected)
    assert gap.gap(scores, labels) == pytest.approx(expected[0])
    if classes < 20:
        assert got.by_class(1)[3] == pytest.approx(plain_scores(scores[:, 3:4], labels[:, 3:4])[0])


def test_submission_keeps_ids_and_float32_scores():
    ids = ["-aB", 'C:/my "best", é.mp4', "-Ab"]
    scores = np.random.default_rng(0).random((3, 50), np.float32) ** 20
    gap.write_submission("s.csv", gap.keep_best(ids, scores, scores < 0))
    for (id, read), wanted, row in zip(scores_in("s.csv").items(), ids, scores, strict=True):
        assert id == wanted and list(read) == np.argsort(-row)[:20].tolist()
        assert np.array_equal(np.float32(list(read.values())), row[list(read)])


def scored(text):
    shard("v", *(video(id, labels, 1, 2018) for id, labels in [("a", [1]), ("A", [2]), ("b", [0])]))
    Path("s.csv").write_bytes(text.encode())
    return gap.score_submission("s.csv", ["v"])


@pytest.mark.parametrize(
    "text",
    [
        "VideoId,LabelConfidencePairs\na,1 0.9 2 0.8\nA,2 0.7\n",
        '\ufeffTry 3\r\nvideoid;"labelconfidencepairs"\r\n\r\nA;2 7e-1\r\n a ; 2 .8  1 .9;\r\n',
    ],
)
def test_a_missing_video_counts_as_missed(text):
    predictions, missing = scored(text)
    assert (predictions.gap(), missing) == (pytest.approx((1 + 2 / 3) / 3), 1)
    assert predictions.perr.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "row, cause",
    [
        ("a,1 0.5", "id 'a' is repeated"),
        ("B,1 0.5", "not in --data"),
        ("b,1 0.5 1 0.4", "label is repeated"),
        ("b,1 0.5 2", "no score"),
        ("b,1 nan", "not finite"),
        ("b,1 0,5", "0,5"),
        ("b,4000 0.5", "outside"),
    ],
)
def test_bad_submissions(row, cause):
    with pytest.raises(InputError, match=f"s.csv, line 3: .*{cause}"):
        scored(f"VideoId,LabelConfidencePairs\na,1 1\n{row}\n")


# data.py


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_gives_each_video_once_with_new_crops(toy, workers, monkeypatch):
    monkeypatch.setattr(data, "BUFFER_BYTES", 50_000)
    files = sorted(toy.glob("train*"))
    videos = {v.id: v for file in files for v in yt8m.read_videos(file)}
    epochs = []
    for seed in 0, 1:
        starts = []
        for batch in data.loader(files, 8, crop=True, workers=workers, seed=seed):
            assert batch.frames.dtype == torch.uint8 and len(batch.ids) <= 8
            for id, frames, length, labels in zip(*batch[:4], strict=True):
                whole = np.hstack([videos[id].rgb, videos[id].audio])
                (start,) = [s for s in range(5) if np.array_equal(whole[s::5], frames[:length])]
                assert length and labels.nonzero()[:, 0].tolist() == sorted(videos[id].labels)
                starts.append((id, start))
        assert sorted(id for id, _ in starts) == sorted(videos)
        epochs.append(dict(starts))
    assert list(epochs[0]) != list(epochs[1]) and epochs[0] != epochs[1]
    assert set(epochs[0].values()) == set(range(5))


def test_the_shuffle_buffer_is_bounded(monkeypatch):
    monkeypatch.setattr(data, "BUFFER_BYTES", 10)
    clips = (data.Clip(str(n), [], np.zeros(1, np.uint8), 1) for n in range(200))
    order = [int(clip.id) for clip in data.shuffled(clips, random.Random(0))]
    assert sorted(order) == list(range(200))
    assert max(n - place for place, n in enumerate(order)) == 10


def test_the_five_crops_cover_each_frame_once():
    for T in range(1, 13):
        cuts = data.random_crops(video(T=T), 5, random.Random(0))
        assert sorted(t for cut in cuts for t in range(T)[cut]) == list(range(T))


def test_an_hour_long_video_is_whole_and_shrinks_its_batch():
    shard("a", video("hour", T=3600), *(video(str(n)) for n in range(40)))
    (batch,) = [b for b in data.loader("a", 32, crop=False) if "hour" in b.ids]
    assert batch.lengths.max() == 3600 and len(batch.ids) <= 3


def test_a_resumed_epoch_keeps_its_order_and_skips_finished_groups(toy):
    files = sorted(Path(shutil.copytree(toy, "d")).glob("train*"))
    now = runs.Progress(taken=[0] * 4, finished=[False] * 4)
    epoch = data.Epoch(files, 100, now.taken, now.finished, 5, crops=1, seed="0")
    whole = list(data.read(epoch, workers=2))
    for batch in whole[:13]:
        now.advance([runs.Report(len(batch.ids), batch.size, batch.group, batch.last, False)])
    gone = [file for group in range(4) if now.finished[group] for file in epoch.shards_of(group)]
    assert gone
    for file in gone:
        file.unlink()
    assert [b.ids for b in data.read(epoch, workers=2)] == [b.ids for b in whole[13:]]


def test_shards_come_in_a_new_order_each_epoch(toy, monkeypatch):
    monkeypatch.setattr(data, "BUFFER_BYTES", 0)
    firsts = {next(data.loader(toy / "train*", seed=seed)).ids[0] for seed in range(9)}
    assert len(firsts) > 2


def test_a_group_that_has_shrunk_still_ends():
    epoch = data.Epoch([Path(shard("a", video()))], 2, taken=[7], finished=[False])
    assert [batch.last for batch in epoch] == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="the worker must inherit the fault")
def test_full_shared_memory_is_an_error_not_a_hang(toy, monkeypatch):
    def full(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(InputError, match="--workers 0"):
        next(data.loader(toy, workers=1))


# models.py


def random_batch(lengths):
    torch.manual_seed(0)  # the padding is random too
    return torch.randint(256, (len(lengths), max(lengths), 1152)).byte(), torch.tensor(lengths)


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


def test_three_points_of_seven_frames():
    frames = models.pooling_frames(torch.tensor([7, 1]), [1, 2, 3]) + 1
    assert frames[0].T.tolist() == [[3, 5, 7], [5, 3, 1]] and (frames[1] == 1).all()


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
                gates = map(norm, gates, layer.gate_gain[d].chunk(4), layer.gate_shift[d].chunk(4))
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
        x = F.normalize(torch.cat(parts, 1))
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
        points = torch.cat(passes, 1)[[math.ceil(k * len(x) / 3) - 1 for k in (1, 2, 3)]]
        weights = torch.tensor([0.0, 0, 1] if s.pooling == "last" else [1 / 3] * 3)
        if s.pooling == "adaptive":
            weights = encoder.attention(points.flatten()).softmax(0)
        descriptor = weights @ points
    experts = (model.head.weight @ descriptor + model.head.bias).sigmoid()
    if s.head == "logistic":
        return experts
    gates = (model.head.gates.weight @ descriptor).view(3, -1).softmax(0)
    return (gates[:2] * experts.view(2, -1)).sum(0)


VARIANTS = [(name, {}) for name in models.MODELS] + [
    ("attention", {"layer_norm": True, "head": "moe"}),
    ("cropped", {"inputs": "audio", "pooling": "three-point", "layers": 3}),
    ("late-fusion", {"pooling": "adaptive"}),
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
    torch.testing.assert_close(model(frames[3:, :7], lengths[3:]).sigmoid(), ours[3:])


def test_late_fusion_has_the_authors_widths():
    with torch.device("meta"):
        stack = models.build("late-fusion", classes=1).encoder
    assert [m.hidden_size for m in stack.modules() if isinstance(m, nn.LSTM)] == [512, 150, 1200]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_stay_finite_in_mixed_precision(dtype):
    torch.manual_seed(0)
    head, x = models.MixtureOfExperts(4, 50), (500 * torch.randn(9, 4)).requires_grad_()
    with torch.autocast("cpu", dtype):
        logits = head(x)
    logits.sum().backward()
    assert logits.abs().max() > 100 and logits.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize("name", ["mlp", "attention"])
def test_zero_audio_bytes_mean_no_audio(name):
    frames, lengths = random_batch([5, 3])
    frames[..., 1024:] = 0
    floats = torch.from_numpy(yt8m.dequantize(frames.numpy()))
    floats[..., 1024:] = 0
    model = models.build(name, classes=6, hidden=8)
    torch.testing.assert_close(model(frames, lengths), model(floats, lengths))


def test_layer_norm_has_finite_gradients_on_silence():
    frames, lengths = random_batch([60, 50])
    frames[..., 1024:] = 0
    model = models.build("late-fusion", classes=6, hidden=64, layer_norm=True)
    model(frames, lengths).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@cuda
@pytest.mark.parametrize("name, changes", VARIANTS)
def test_cuda_computes_what_the_cpu_does(name, changes):
    frames, lengths = random_batch([2, 11, 1, 7])
    model, results = models.build(name, classes=6, hidden=8, **changes), []
    for net, x in (copy.deepcopy(model).cuda(), frames.cuda()), (model, frames):
        logits = net(x, lengths)
        results.append([logits, *torch.autograd.grad(logits.sum(), net.parameters())])
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02, check_device=False)  # TF32


# train.py


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_training_learns(device):
    data.synthesize("d", shards=5, videos=200, frames=range(20, 30))
    small = ["--classes", 100, "--hidden", 48, "--batch-size", 32, "--epochs", 8, "--lr", 0.005]
    command("--data", "d", *small, "--device", device, "--out", "run")
    (batch,) = data.loader("d/validate*", 200, classes=100)
    frequencies = gap.gap(batch.labels.sum(0).expand(200, -1), batch.labels)
    score = gap.score_submission("run/validate.csv", ["d"])[0].gap()
    assert score > 3 * frequencies and score > 0.35
    assert rows("run/log.csv")[-1]["videos"] == "8000" and len(rows("run/test.csv")) == 200
    command("--data", "d", "--predict", "run", "--device", "cpu", "--out", "cpu")
    assert gap.score_submission("cpu/validate.csv", ["d"])[0].gap() == pytest.approx(score, 0.02)


@pytest.mark.parametrize("release, classes", [(2017, 4716), (2018, 3862)])
def test_video_level_shards_choose_the_mlp_and_the_classes(release, classes):
    shard("d/mine.tfrecord", *(means(str(n), [n], release) for n in range(9)))
    for seed in 0, 1:
        command("--data", "d", "--hidden", 4, "--epochs", 1, "--seed", seed)
    first, _ = Path("runs").iterdir()
    assert attrgetter("encoder", "classes")(runs.load_model(first).settings) == ("mlp", classes)
    ids = ['C:/a, "é".mp4', "hour"]
    shard("own", video(ids[0], [9999], T=1), video(ids[1], [], T=3600))
    command("--data", "own", "--predict", first, "--out", "p")
    assert list(scores_in("p/test.csv")) == ids


def test_defaults_follow_the_size_of_the_data():
    recipe, dropout = flags.choose_recipe(flags.parse(["--demo"]), 6000)
    assert (recipe.epochs, dropout) == (40, 0.3) and recipe.weight_decay > 1
    recipe, dropout = flags.choose_recipe(flags.parse(["--demo"]), 4_906_660)
    assert (recipe.epochs, dropout, recipe.weight_decay) == (5, 0, 0)
    authors = flags.Recipe(5, lr=1e-3, weight_decay=0, schedule="staircase")
    assert train.learning_rate(authors, 0.5, 8_000_000) == pytest.approx(1e-3 * 0.95**2)


def test_the_log_has_no_long_gaps():
    steps = [n for n in range(5000) if runs.Progress(step=n, finished=[False]).row_is_due()]
    assert max(np.diff(steps)) == 50 and len(steps) < 250


def test_predict_repeats_what_training_scored(toy, trained, capsys):
    command("--data", toy, "--predict", trained, "--device", "cpu", "--out", "five")
    for name in "validate.csv", "test.csv":
        assert Path("five", name).read_bytes() == (trained / name).read_bytes()
    command("--data", toy, "--predict", trained, "--device", "cpu", "--crops", 1)
    logged = float(rows(trained / "log.csv")[-1]["validation_gap"])
    assert re.findall(r"GAP (\S+)", capsys.readouterr().out)[-1] == f"{logged:.5f}"


def test_the_ensemble_averages_probabilities_over_crops_and_runs(toy, trained, capsys):
    command("--data", toy, *TINY, "--model", "mlp", "--out", "mlp")
    Path("n.csv").write_text("label_id,label_name\n" + "".join(f"{n},T{n}\n" for n in range(100)))
    own = [video("short", T=2), video("long", T=23)]
    options = "--out", "p", "--float32", "--device", "cpu", "--names", "n.csv"
    command("--data", shard("own", *own), toy, "--predict", trained, "mlp", *options)
    lstm, mlp, got = runs.load_model(trained), runs.load_model("mlp"), scores_in("p/test.csv")
    for v in own:
        frames = torch.from_numpy(np.hstack([v.rgb, v.audio]))
        crops = [plain_model(lstm, frames[start::5]) for start in range(min(5, len(frames)))]
        mean = (sum(crops) / len(crops) + plain_model(mlp, frames)) / 2
        assert list(got[v.id].values()) == pytest.approx(mean[list(got[v.id])].tolist(), 1e-4)
    out = capsys.readouterr().out
    assert f"short: T{next(iter(got['short']))} 0." in out and "worst topics" in out


def test_training_on_validation_keeps_a_tenth_out(toy):
    command("--data", toy, *TINY, "--train-on-validation", "--out", "run")
    command("--data", toy, "--predict", "run", "--out", "p")
    assert rows("run/log.csv")[-1]["videos"] == str(2 * 7 * 13)
    command("--data", toy, "--init", "run", "--epochs", 1, "--out", "tuned")
    command("--data", toy, "--predict", "tuned", "--out", "tuned-p")
    for folder in "run", "p", "tuned", "tuned-p":
        assert set(scores_in(f"{folder}/validate.csv")) == {f"validate-1-{n}" for n in range(13)}


def test_train_crops_trains_on_each_crop():
    shard("a", video("long", T=20), video("short", T=2))
    command("--data", "a", *TINY, "--train-crops", 3, "--out", "run")
    assert rows("run/log.csv")[-1]["videos"] == str(2 * (3 + 2))


def test_fine_tuning_keeps_the_encoder(trained):
    shard("a", video("a", [0]), video("b", [2]))
    command("--data", "a", "--init", trained, "--classes", 3, "--epochs", 1, "--out", "run")
    old, new = runs.load_model(trained), runs.load_model("run")
    torch.testing.assert_close(
        new.encoder.state_dict(), old.encoder.state_dict(), atol=2e-3, rtol=0
    )
    assert new.head.out_features == 3
    assert "has hidden 8" in refused("--data", "a", "--init", trained, "--hidden", 9)


def test_mix_ups(toy, trained):
    frames, old = shard("f", video(release=2018)), shard("validate7", means("b", release=2017))
    new = shard("m", means(release=2018))
    command("--data", new, "--hidden", 4, "--epochs", 1, "--out", "2018")
    for argv, cause in [
        ([frames, new], "f is frame-level but m is video-level"),
        ([new, old], "2018 release but validate7 is from the 2017"),
        ([old, "--predict", "2018"], "validate7: its labels are the 2017"),
        ([toy, "--predict", "2018", trained], "3862 classes .* 100 classes"),
        ([new, "--predict", trained], "no frames for an LSTM"),
        ([new, "--model", "bilstm"], "no frames for an LSTM"),
        ([new, "--layer-norm"], "mean nothing"),
        ([new, "--train-crops", 2], "needs a model that crops"),
        ([frames, "--model", "late-fusion", "--inputs", "audio"], "--inputs both"),
        ([shard("train9", video(labels=[]))], "train9: no labels"),
        ([old], "no shards to train on"),
        (["nothing*"], "nothing.*check the path"),
        ([new, Path(new).absolute()], "given twice"),
        ([new, shutil.copy(new, "m (1)")], "given twice"),
        ([toy], "give --classes"),
        ([toy, *TINY, "--classes", 5], r"record \d+: label \d+ is outside 0 to 4"),
        ([toy, "--predict", "."], "no checkpoint"),
    ]:
        assert re.search(cause, refused("--data", *argv)), argv


def test_a_run_folder_is_never_overwritten(toy, trained):
    before = {file: file.read_bytes() for file in trained.iterdir()}
    again = "--data", toy, *TINY, "--out", trained
    assert "--lr was the default, now 0.01" in refused(*again, "--lr", 0.01)
    assert "train shards differ (more)" in refused(*again, "--data", shard("more", video()))
    assert "holds a run" in refused("--data", toy, "--predict", trained, "--out", trained)
    command(*again)
    assert {file: file.read_bytes() for file in trained.iterdir()} == before


def test_corrected_labels_make_another_run():
    again = "--data", shard("a", video("x"), video("y", [3])), *TINY, "--out", "run"
    command(*again)
    shard("a", video("x"), video("y", [5]))
    assert "shards differ (a)" in refused(*again)


def test_more_test_shards_continue_the_same_run():
    labelled, first, second = shard("a", video()), shard("test1", video("b")), "test2"
    command("--data", labelled, first, *TINY)
    command("--data", labelled, first, shard(second, video("c")), *TINY)
    (run,) = Path("runs").iterdir()
    assert list(scores_in(run / "test.csv")) == ["b", "c"]
    assert "test shards differ" in refused("--data", labelled, second, *TINY)


def assert_same_run(folder, other):
    assert Path(folder, "validate.csv").read_bytes() == Path(other, "validate.csv").read_bytes()
    logs = ([row | {"seconds": 0} for row in rows(f"{f}/log.csv")] for f in (folder, other))
    assert next(logs) == next(logs)


def at_step(monkeypatch, step, action):
    usual = train.train_step

    def hooked(run, *rest):
        if run.progress.step == step:
            action(run)
        return usual(run, *rest)

    monkeypatch.setattr(train, "train_step", hooked)


@pytest.mark.parametrize(
    "step, number", [(2, signal.SIGINT), (9, signal.SIGTERM), (13, signal.SIGINT)]
)
def test_a_resumed_run_ends_exactly_as_one_left_alone(toy, trained, monkeypatch, step, number):
    at_step(monkeypatch, step, lambda run: signal.raise_signal(number))
    again = "--data", toy, *TINY, "--out", "run"
    assert refused(*again) == 130 and int(rows("run/log.csv")[-1]["step"]) == step + 1
    command(*again)
    assert_same_run("run", trained)


def test_a_bad_shard_in_a_worker_loses_no_training(toy, monkeypatch):
    monkeypatch.setattr(data, "GROUP_BYTES", 1)
    monkeypatch.setattr(splits, "estimate_videos", lambda shards: 78)
    path = Path(shutil.copytree(toy, "d"), "train0002.tfrecord")
    whole, options = path.read_bytes(), [*TINY, "--workers", 2]
    path.write_bytes(whole[:-5])
    message = refused("--data", "d", *options, "--out", "run")
    assert message == f"error: {path}, record 13: the file is cut short; download it again"
    assert int(rows("run/log.csv")[-1]["videos"]) > 0
    path.write_bytes(whole)
    command("--data", "d", *options, "--out", "run")
    assert rows("run/log.csv")[-1]["videos"] == str(2 * 78)
    path.write_bytes(whole + Path(shard("more", video())).read_bytes())
    assert "differ (train0002.tfrecord)" in refused("--data", "d", *options, "--out", "run")


@pytest.mark.parametrize("fault, cause", [("loss", "not finite"), ("disk", "No space")])
def test_the_last_good_checkpoint_survives(toy, trained, monkeypatch, fault, cause):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        faults = {
            "loss": lambda run: run.model.head.bias.data.fill_(math.inf),
            "disk": lambda run: patch.setattr(os, "fsync", full_disk),
        }
        at_step(patch, 14, faults[fault])
        assert cause in refused("--data", toy, *TINY, "--out", "run")
    assert sorted(os.listdir("run")) == ["checkpoint.pt", "log.csv"]
    assert runs.read_checkpoint(Path("run"))["progress"]["step"] == 10
    command("--data", toy, *TINY, "--out", "run")
    assert_same_run("run", trained)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_bad_checkpoints(toy, trained):
    path, predict = Path("checkpoint.pt"), ("--data", toy, "--predict", ".")
    whole = (trained / path).read_bytes()
    at = len(whole) // 2
    for damaged in b"", whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
        path.write_bytes(damaged)
        assert "damaged" in refused(*predict)
    torch.save({"format": 1, "weights": Trap()}, path)
    assert "not a checkpoint of ours" in refused(*predict) and not Path("ran").exists()
    torch.save(torch.load(trained / path, weights_only=True) | {"format": 2}, path)
    assert "later version" in refused(*predict)


SPAWN = """
import multiprocessing, os, signal, train
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    step = train.train_step
    train.train_step = lambda *args: os.killpg(0, signal.SIGTERM) or step(*args)
    train.main()
"""


def test_spawned_workers_and_a_signal_to_the_whole_group(toy):
    Path("spawn.py").write_text(SPAWN)
    argv = "spawn.py", "--data", toy, *TINY, "--workers", 1, "--out", "run"
    process = script(*argv, start_new_session=True)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err, err
    assert rows("run/log.csv")[-1]["videos"] == "8"


RANK = """
import os, torch, train
seen, step = [], train.train_step
def spy(run, network, batch, *rest):
    seen.extend(batch.ids)
    logits = step(run, network, batch, *rest)
    state = run.model.state_dict(), run.optimizer.state_dict()["state"]
    torch.save((seen, state), f"rank{os.environ['RANK']}")
    return logits
train.train_step = spy
train.main()
"""


def torchrun(*argv):
    Path("rank.py").write_text(RANK)
    local = "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"
    process = script("-m", "torch.distributed.run", *local, "rank.py", *argv)
    _, err = process.communicate(timeout=100)
    return process.returncode, err


@pytest.mark.parametrize("shards, videos", [("t*000[0-2]*", 39), ("t*0000*", 13)])
def test_two_processes_with_uneven_shards(toy, shards, videos):
    code, err = torchrun("--data", toy / shards, toy / "validate*", *TINY, "--out", "run")
    assert code == 0, err
    (ids0, state0), (ids1, state1) = torch.load("rank0"), torch.load("rank1")
    assert len(ids0) != len(ids1) and list(Counter(ids0 + ids1).values()) == [2] * videos
    torch.testing.assert_close(state0, state1, rtol=0, atol=0)
    assert rows("run/log.csv")[-1]["videos"] == str(2 * videos)
    for name, count in ("validate", 26), ("test", 13):
        assert len(rows(f"run/{name}.csv")) == len(scores_in(f"run/{name}.csv")) == count


def test_a_bad_shard_stops_both_processes(toy):
    with Path(shutil.copytree(toy, "d"), "validate0001.tfrecord").open("ab") as file:
        file.write(bytes(99))
    code, err = torchrun("--data", "d", *TINY, "--out", "run")
    assert code and err.count("padded with zeros") == 1
    assert rows("run/log.csv")[-1]["videos"] == "78"


def test_the_docs_name_only_what_exists():
    pages = [HERE / "README.md", *HERE.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    modules = "|".join(path.stem for path in HERE.glob("*.py"))
    names = set(re.findall(rf"`({modules})\.(?!py\b|csv\b)([\w.]+)", text))
    assert len(names) > 20
    for module, name in names:
        attrgetter(name)(importlib.import_module(module))


STORED = HERE / "fixtures" / "format-1"


@pytest.mark.parametrize("name", ["finished", "fusion", "mlp"])
def test_format_1_runs_predict_the_same(name):
    command("--data", STORED / "shards", "--predict", STORED / name, "--float32", "--out", "p")
    then = scores_in(STORED / name / "validate.csv")
    assert scores_in("p/validate.csv") == {id: pytest.approx(p, 1e-4) for id, p in then.items()}


def test_two_steps_match_a_plain_calculation():
    videos = [video("a", [0, 2], 3), video("b", [1], 5), video("c", [2], 1)]
    start = "--data", shard("a", *videos), "--device", "cpu", "--float32", "--batch-size", 4
    command(*start, "--model", "prototype", "--classes", 3, "--hidden", 4, "--out", "start")
    recipe = "--lr", 0.1, "--weight-decay", 0.5, "--head-l2", 0.2, "--clip", 0.1, "--dropout", 0
    command(*start, "--init", "start", "--epochs", 2, *recipe, "--out", "end")

    model = runs.load_model("start")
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
            w.data -= lr * m[n] / (1 - 0.9**t) / ((v[n] / (1 - 0.999**t)).sqrt() + 1e-8)
    ended = list(runs.load_model("end").parameters())
    torch.testing.assert_close(ended, weights, atol=2e-3, rtol=0)


def test_two_processes_get_the_gradient_of_one_with_twice_the_batch():
    for n in 0, 1:
        shard(f"d/{n}.tfrecord", *(video(f"{n}-{k}", [k]) for k in range(4)))
    same = "--data", "d", *TINY, "--model", "prototype", "--float32", "--epochs", 1
    same += "--dropout", 0, "--clip", 1e9
    command(*same, "--batch-size", 8, "--out", "one")
    code, err = torchrun(*same, "--batch-size", 4, "--out", "two")
    assert code == 0, err
    states = [runs.read_checkpoint(Path(run))["optimizer"]["state"] for run in ("one", "two")]
    torch.testing.assert_close(*states)  # after one step, Adam holds a tenth of the gradient
