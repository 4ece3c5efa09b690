"""Changing the code."""

import glob
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import data
import models
import train
from experiments import compare
from plumbing import InputError
from plumbing.reading import workers
from plumbing.running import code
from tests.helpers import (
    HERE,
    TINY,
    assert_same_run,
    audioset,
    command,
    interrupt,
    refused,
    report,
    rows,
    scores_in,
    script,
    video,
)


@pytest.fixture
def edit(monkeypatch, tmp_path):
    """Copies a module with some text replaced, and runs that copy in its place."""

    def apply(module, old, new):
        source = Path(module.__file__).read_text("utf-8")
        assert source.count(old) == 1, old
        copy = tmp_path / f"edited_{module.__name__}.py"
        saved_earlier(copy, source.replace(old, new))
        for name, value in list(vars(module).items()):
            monkeypatch.setattr(module, name, value)  # so that it is put back
        module.__file__ = str(copy)
        monkeypatch.setattr(module.__spec__, "origin", str(copy))
        exec(compile(copy.read_text("utf-8"), copy, "exec"), vars(module))

    return apply


def saved_earlier(path, text):
    """As if before Python started."""
    Path(path).write_text(text, "utf-8")
    os.utime(path, (0, 0))


OTHER_LOSS = train, 'reduction="sum"', 'reduction="mean"'
OTHER_CROP = data, "(draw + k) % starts", "k % starts"
OTHER_POOLING = models, "return picked.mean(1)", "return outputs.nanmean(1)"


@pytest.mark.parametrize("change", [OTHER_LOSS, OTHER_CROP, OTHER_POOLING])
def test_an_edit_trains_anew(toy, edit, change):
    first = train.fit("--data", toy, *TINY)
    edit(*change)
    second = train.fit("--data", toy, *TINY)
    assert scores_in(second / "test.csv") != scores_in(first / "test.csv")
    assert "trained by other code" in refused("--data", toy, *TINY, "--out", first)


def test_comments_docstrings_and_layout_are_no_edit(toy, edit):
    first = train.fit("--data", toy, *TINY)
    edit(models, "return picked.mean(1)", "return (picked  # mine\n.mean( 1 ))")
    edit(models, "One LSTM step.", "My notes.")
    edit(train, "def main(argv: list[str] | None = None) -> None:", MAIN_WITH_DOCSTRING)
    assert train.fit("--data", toy, *TINY, "--out", first) == first


MAIN_WITH_DOCSTRING = "def main(\n argv: list[str] | None = None,\n) -> None:\n    'Mine.'"


def test_an_unfinished_run_continues_under_new_code_only_when_asked(toy, edit, capsys):
    interrupt(command, "--data", toy, *TINY)
    (first,) = Path("runs").iterdir()
    edit(*OTHER_LOSS)
    command("--data", toy, *TINY, "--seed", 1)
    assert "--out" not in capsys.readouterr().out
    command("--data", toy, *TINY)
    assert f"to continue that run, add --out {first}" in capsys.readouterr().out
    command("--data", toy, *TINY, "--out", first)
    assert re.search("code has changed.*continuing after 32", capsys.readouterr().out, re.S)
    command("--data", toy, *TINY, "--out", first)
    assert "trains nothing" in capsys.readouterr().out


@pytest.mark.parametrize(
    "old, new",
    [
        OTHER_POOLING[1:],
        ("torch.ceil(k * T / points)", "torch.floor(k * T / points).clamp(min=1)"),
        ("o.sigmoid() * c.tanh()", "o.sigmoid() * c"),
        ("self.head(descriptors.to(self.gain.dtype))", "self.head(descriptors.float()) / 1.1"),
        ("self.dropout = nn.Drop", "self.more = nn.Linear(2, 2); self.dropout = nn.Drop"),
    ],
)
def test_weights_are_refused_by_a_model_that_computes_something_else(toy, trained, edit, old, new):
    interrupt(command, "--data", toy, *TINY, "--out", "stopped")
    edit(models, old, new)
    for argv in ["--predict", trained], ["--init", trained], [*TINY, "--out", "stopped"]:
        assert "undo the change to models.py" in refused("--data", toy, *argv)
    with pytest.raises(InputError, match="undo the change"):
        train.load_model(trained)


def test_a_refactoring_and_another_precision_keep_the_weights(trained, edit):
    before = train.predict_video(train.load_model(trained), video())
    edit(models, "return picked.mean(1)", "return (picked / self.points).bfloat16().float().sum(1)")
    with torch.autocast("cpu", torch.bfloat16):
        model = train.load_model(trained)
    assert train.predict_video(model, video()) == pytest.approx(before, 0.01)


def test_a_run_continues_exactly_when_the_optimisers_groups_are_reordered(toy, trained, edit):
    interrupt(command, "--data", toy, *TINY, "--out", "run")
    edit(train, "AdamW(groups,", "AdamW(groups[::-1],")
    assert report(train.fit("--data", toy, *TINY, "--out", "run")) == report(trained)


def test_an_edit_to_the_mlps_pooling_takes_effect(toy, edit):
    first = train.fit("--data", toy, *TINY, "--model", "mlp")
    edit(models, "return weighted_sum(", "return dequantize(frames).amax(1)  # (")
    assert report(train.fit("--data", toy, *TINY, "--model", "mlp")) != report(first)


def test_a_new_field_is_a_flag_and_earlier_runs_still_work(toy, trained, edit, capsys):
    interrupt(command, "--data", toy, *TINY, "--out", "stopped")
    edit(models, "    stride: int =", "    clusters: int = 8\n    stride: int =")
    edit(models, "    layers: int =", "    limit: float | None = None\n    layers: int =")
    field = '    smoothing: float = setting(0.0, "of 100% of the labels", 0, 1)\n'
    edit(train, "    seed: int =", field + "    seed: int =")
    new = train.fit("--data", toy, *TINY, "--clusters", 3, "--smoothing", 0.1, "--limit", 0.5)
    assert train.load_model(new).settings.clusters == 3
    assert train.load_model(trained).settings.clusters == 8
    assert "from 0 to 1" in refused("--data", toy, "--smoothing", 2)
    assert refused("--help") == 0 and "100% of the labels (0.0)" in capsys.readouterr().out
    command("--data", toy, *TINY, "--out", "stopped")
    assert report("stopped") == report(trained)
    assert report(train.fit("--data", toy, "--predict", trained, new))["videos"] == 26


@pytest.mark.parametrize("values, works", [("ones_like", True), ("rand_like", False)])
def test_a_buffer_that_is_not_saved(toy, edit, values, works):
    buffer = f"self.more = nn.Buffer(torch.{values}(self.gain), persistent=False)"
    edit(models, "self.dropout = nn.Drop", f"{buffer}; self.dropout = nn.Drop")
    edit(models, "x *= self.gain", "x *= self.gain * self.more")
    if works:
        run = train.fit("--data", toy, *TINY)
        assert report(train.fit("--data", toy, "--predict", run, "--device", "cpu")) == report(run)
    else:
        assert "saved buffers" in refused("--data", toy, *TINY)


def test_a_run_still_loads_if_training_changed_what_is_not_saved(toy, edit):
    edit(models, "x *= self.gain", "x *= self.gain * getattr(self, 'warmth', 1)")
    edit(train, "            model.train()", "            model.train().warmth = 3")
    run = train.fit("--data", toy, *TINY)
    assert report(train.fit("--data", toy, "--predict", run, "--device", "cpu")) == report(run)


def test_every_weight_is_trained():
    model = models.build("mlp", classes=2, hidden=2)
    model.extra, model.scale = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.tensor(1.0))
    groups = train.adam(model, train.Recipe(1, 1, 1, 1, 0)).param_groups
    assert {weight for group in groups for weight in group["params"]} == set(model.parameters())


MINE = {
    "mylosses.py": "from mine import scale",
    "mine/__init__.py": "from .deep import scale",
    "mine/deep.py": "scale = 1",
}


def test_the_users_own_modules_count_as_code(toy, edit, monkeypatch, tmp_path):
    os.mkdir("mine")
    for name, text in MINE.items():
        saved_earlier(name, text)
    monkeypatch.syspath_prepend(tmp_path)
    edit(train, "    if not recipe.head_l2:", "    import mylosses\n    if not recipe.head_l2:")
    interrupt(command, "--data", toy, *TINY)
    saved_earlier("mine/deep.py", "scale = 2")
    command("--data", toy, *TINY)
    saved_earlier("mine/deep.py", "scale = 1  # again")
    saved_earlier("notes.py", "never_imported = 1")
    command("--data", toy, *TINY)
    assert sorted(os.listdir("runs")) == ["attention-1", "attention-2"]
    assert_same_run("runs/attention-1", "runs/attention-2")


def test_a_file_saved_after_python_started_is_not_vouched_for():
    saved_earlier("script.py", "a = 1")
    before = code.digest_of("script.py")
    Path("script.py").touch()
    assert code.digest_of("script.py") != before


def test_a_copy_of_the_project_continues_in_another_process(toy, trained):
    for name in "train.py", "data.py", "gap.py", "models.py", "yt8m.py":
        shutil.copy2(HERE / name, name)
    saved_earlier("train.py", Path("train.py").read_text("utf-8"))
    interrupt(command, "--data", toy, *TINY)
    out, _ = script("train.py", "--data", toy, *TINY).communicate(timeout=100)
    assert re.search("runs/attention-1: .*continuing after 32", out)


# The page of edits.

PAGE = (HERE / "docs" / "edits.md").read_text("utf-8")
*OF_THE_LOOP, NETVLAD = re.findall(r"```diff\n(.*?)```", PAGE, re.S)


def patch(edit, module, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        edit(module, old, new)


def change(old, new):
    return f"-{old}\n+{new}\n"


SCHEDULE = re.search(r"-(    schedule = .*)", PAGE)[1]
OTHERS = [
    change(SCHEDULE, f"    schedule = torch.optim.lr_scheduler.{one}")
    for one in ("OneCycleLR(optimizer, 0.01, job.steps)", "MultiStepLR(optimizer, [3, 15])")
] + [
    "-                schedule.step()\n@@\n"  # once an epoch, before the validation
    "+            schedule.step()\n             run.end_epoch(validate(model, job))\n",
    "             run.end_epoch(validate(model, job))\n+            break\n",
]


@pytest.mark.parametrize("diff", OF_THE_LOOP + OTHERS, ids=range(len(OF_THE_LOOP + OTHERS)))
def test_an_ordinary_edit_takes_effect_and_survives_interruptions(toy, trained, edit, diff):
    patch(edit, train, diff)
    argv = "--data", toy, *TINY
    alone = train.fit(*argv, "--out", "alone")
    assert scores_in(alone / "test.csv") != scores_in(trained / "test.csv")
    for step in (4,) if diff == OTHERS[-1] else (4, 9, 13):  # 9 is the first epoch's last
        interrupt(command, *argv, step=step)
    command(*argv)
    assert_same_run("runs/attention-1", alone)
    for again in ["--predict", alone, "--device", "cpu"], [*TINY, "--out", alone]:
        assert report(train.fit("--data", toy, *again)) == report("runs/attention-1")


def test_augmentation_in_data_py_is_the_same_with_any_workers(toy, trained, edit):
    noise = "rgb = rgb // np.random.randint(1, 3) if self.training else rgb"
    line = "                frames[row, : len(rgb), :RGB] = rgb"
    edit(data, line, f"                {noise}\n{line}")
    alone = train.fit("--data", toy, *TINY, "--out", "alone")
    interrupt(command, "--data", toy, *TINY)
    if workers.START == "fork":  # only then do workers see the edit
        interrupt(command, "--data", toy, *TINY, "--workers", 2, step=12)
    command("--data", toy, *TINY)
    assert_same_run("runs/attention-1", alone)
    assert report(alone) != report(trained)
    assert report(train.fit("--data", toy, "--predict", trained, "--device", "cpu")) == report(
        trained
    )


def test_an_encoder_that_mixes_up_the_videos_is_refused(toy, edit):
    edit(models, "return self.pool(outputs, packing.lengths)", "return x[: len(outputs)]")
    assert "its place in the batch" in refused("--data", toy, *TINY)


def test_a_stock_transformer_layer_predicts(toy, edit):
    layer = "nn.TransformerEncoderLayer(width, 2, 8, batch_first=True)"
    edit(
        models, "        self.attention = None", f"        self.attention, self.mix = None, {layer}"
    )
    edit(models, "return picked.mean(1)", "return self.mix(picked).mean(1)")
    assert report(train.fit("--data", toy, *TINY))["videos"] == 26


def test_the_page_compares_an_edit_over_three_seeds(edit, monkeypatch, capsys):
    loop, _, comparison = re.search(r"```sh\n(.*?)\n```", PAGE, re.S)[1].splitlines()
    flags = re.search(r"train.py (.*) \$seed", loop)[1].split()
    audioset()
    for _ in range(2):
        for seed in range(3):
            command(*flags, seed)
        edit(train, "def fit(", "EDITED = True\ndef fit(")
    argv = [path for word in comparison.split()[2:] for path in sorted(glob.glob(word)) or [word]]
    monkeypatch.setattr(sys, "argv", argv)
    compare.main()
    *_, before, after = capsys.readouterr().out.splitlines()
    assert "(attention-1, attention-2, attention-3)" in before and "--seed" not in before
    assert re.search(r"attention-4, .* \+0.0000 ± .*no effect shown", after)


def test_a_scheduler_sets_the_rate(toy, edit):
    patch(edit, train, OF_THE_LOOP[1])
    log = rows(train.fit("--data", toy, *TINY, "--lr", 0.01) / "log.csv")
    expected = [0.01] * 6 + [0.001] * 6 + [1e-4] * 6 + [1e-5] * 2
    assert [float(row["lr"]) for row in log] == pytest.approx(expected)


def test_averaged_weights_are_the_mean_of_the_epochs(toy, edit, monkeypatch):
    patch(edit, train, OF_THE_LOOP[3])
    biases = []
    monkeypatch.setattr(train, "validate", lambda model, _: biases.append(model.head.bias.clone()))
    saved = train.load_model(train.fit("--data", toy, *TINY))
    torch.testing.assert_close(saved.head.bias, (biases[0] + biases[1]) / 2)


KEEPER = "type('Mine', (), {'state_dict': lambda _: {'f': len}, 'load_state_dict': print})()"


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("schedule, scaler) as", f"schedule, scaler, {KEEPER}) as", "Mine holds a builtin"),
        ("schedule, scaler) as", "schedule, scaler, 3) as", "cannot keep a int"),
        ("    model.to(device)", "    model.more = nn.Linear(1, 1)", "Model.__init__"),
        ("Model(job.settings,", "Model(replace(job.settings, points=2),", "from job.settings"),
        ("recipe.seed, epoch)", "recipe.seed, epoch)[:9]", "inside data.plan_epoch"),
    ],
)
def test_an_edit_that_could_not_be_saved_is_refused_before_a_step(toy, edit, old, new, cause):
    edit(train, old, new)
    assert cause in refused("--data", toy, *TINY)
    assert not list(Path().glob("runs/*/log.csv"))


def test_netvlad(toy, edit):
    patch(edit, models, NETVLAD)
    run = train.fit("--data", toy, *TINY, "--model", "netvlad", "--clusters", 3, "--float32")
    model, one = train.load_model(run), video(T=4)
    assert report(train.fit("--data", toy, "--predict", run, "--float32")) == report(run)

    frames = torch.from_numpy(np.hstack([one.rgb, one.audio]))
    x, vlad = model.normalize(models.dequantize(frames)) * model.gain, model.encoder
    shares = vlad.assign(x).softmax(1)
    sums = [sum(shares[t, k] * (x[t] - vlad.centres[k]) for t in range(4)) for k in range(3)]
    plain = vlad.output(torch.cat([total / total.norm() for total in sums]))
    padded = torch.cat([frames, frames.flip(0)])[None]
    torch.testing.assert_close(model.describe(padded, torch.tensor([4]))[0], plain)
