"""The layout, and calls from Python."""

import ast
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import data
import gap
import models
import plumbing
import train
import yt8m
from plumbing import InputError
from tests.helpers import (
    HERE,
    TINY,
    means,
    report,
    rows,
    script,
    shard,
    video,
)

# The layout.


def test_three_files_work_by_themselves():
    for name in "yt8m.py", "models.py", "gap.py":
        shutil.copy(HERE / name, name)
    program = """
import sys
sys.modules["plumbing"] = sys.modules["data"] = sys.modules["train"] = None
import gap, models, numpy as np, torch, yt8m
frames = np.ones((3, 1152), np.uint8)
yt8m.write_videos("a", [yt8m.Video("x", [0], frames[:, :1024], frames[:, 1024:])])
(video,) = yt8m.read_videos("a")
frames = torch.tensor(np.hstack([video.rgb, video.audio]))[None]
print(gap.gap(models.build("attention", 1, hidden=2)(frames, torch.tensor([3])), [[1]]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1.0\n"


def imports_of(*paths):
    imported = set()
    for path in paths:
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", None) or name.name for name in node.names}
    return imported


def test_imports_run_down():
    ours = {"data", "gap", "models", "train", "yt8m"}
    reading = imports_of(*HERE.glob("plumbing/reading/*.py"), HERE / "data.py")
    assert reading & ours == {"yt8m"} and not any("running" in name for name in reading)
    assert "train" not in imports_of(*HERE.glob("plumbing/running/*.py"))


BEFORE_PYTORCH = """
import os, pathlib, sys
pathlib.Path("load").write_text(f"0 0 0 {sys.argv[1]}/99 7")
for method in "exists", "read_text":
    def redirected(path, *args, usual=getattr(pathlib.Path, method), **options):
        return usual(pathlib.Path("load") if path.name == "loadavg" else path, *args, **options)
    setattr(pathlib.Path, method, redirected)
def note(event, args):
    if event == "import" and args[0] == "torch":
        print(os.getenv("OMP_WAIT_POLICY"), flush=True)
        os._exit(0)
sys.addaudithook(note)
import train
"""


@pytest.mark.parametrize(
    "running, theirs, policy",
    [(1, {}, "None"), (12, {}, "PASSIVE"), (2, {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")],
)
def test_threads_sleep_on_a_busy_machine_unless_the_user_says(monkeypatch, running, theirs, policy):
    for name in plumbing.THREAD_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    assert script("-c", BEFORE_PYTORCH, running).communicate()[0].split() == [policy]


# From Python.


def test_predict_shards_gives_the_commands_scores_in_file_order(toy, trained):
    model = train.load_model(trained)
    found = train.predict_shards(model, toy / "validate*", batch_size=8)
    videos = [one for path in sorted(toy.glob("validate*")) for one in yt8m.read_videos(path)]
    assert found.ids == [one.id for one in videos]
    assert [np.flatnonzero(row).tolist() for row in found.labels] == [
        sorted(one.labels) for one in videos
    ]
    assert gap.gap(found.probabilities, found.labels) == pytest.approx(report(trained)["gap"])

    found = train.predict_shards(model.train(), toy / "validate*", float32=True)
    assert model.training
    frames = torch.from_numpy(np.hstack([videos[0].rgb, videos[0].audio]))
    crops = [frames[start::5] for start in range(min(5, len(frames)))]
    each = [model.eval().describe(crop[None], torch.tensor([len(crop)]))[0] for crop in crops]
    assert found.descriptors[0] == pytest.approx((sum(each) / len(each)).tolist(), abs=1e-5)


def test_predict_shards_refuses_what_cannot_be_right(toy, trained, monkeypatch):
    model = train.load_model(trained)
    invented = shard("own", video(labels=[999]))
    with pytest.raises(InputError, match="label 999 .*labelled=False"):
        train.predict_shards(model, invented)
    assert not train.predict_shards(model, invented, labelled=False).labels.any()
    run = train.fit("--data", shard("new", means(release=2018)), "--hidden", 2, "--epochs", 1)
    with pytest.raises(InputError, match="old: uses the classes of the 2017"):
        train.predict_shards(train.load_model(run), shard("old", means(release=2017)))
    monkeypatch.setattr(os, "sysconf", lambda _: 114)  # 26 videos need 26 × 564 bytes > 114²
    with pytest.raises(InputError, match="26 videos need .* fewer shards"):
        train.predict_shards(model, toy / "validate*")


def test_predict_shards_marks_the_videos_that_were_trained_on(toy, capsys):
    run = train.fit("--data", toy, *TINY, "--train-on-validation")
    found = train.predict_shards(train.load_model(run), toy / "validate*", batch_size=8)
    assert "13 of 26 videos were trained on" in capsys.readouterr().out
    assert found.trained_on.tolist() == [True] * 13 + [False] * 13
    new = ~found.trained_on
    assert gap.gap(found.probabilities[new], found.labels[new]) == pytest.approx(
        report(run)["gap"], 0.01
    )
    assert not train.predict_shards(models.build("mlp", 100), toy / "train*").trained_on.any()


def test_the_calls_take_paths_as_people_give_them(toy, trained, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run = train.fit("--data", sorted(toy.iterdir()), *TINY, "--out", "~/run")
    assert run == tmp_path / "home/run" and report(run) == report(trained)
    model = train.load_model("~/run")
    assert train.predict_shards(model, shard("~/a", video())).ids == ["a"] and os.listdir() == [
        "home"
    ]
    with pytest.raises(InputError, match="not a model; give train.load_model"):
        train.predict_shards(run, toy / "test*")
    with pytest.raises(InputError, match="crops is 0; give a number from 1"):
        train.predict_shards(model, toy / "test*", crops=0)


def state():
    handlers = [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    numbers = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return handlers, numbers


def test_fit_leaves_the_process_as_it_was_and_works_in_a_thread(toy, trained):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    before = state()
    run = train.fit("--data", toy, *TINY)
    train.predict_shards(train.load_model(run), toy / "test*")
    with ThreadPoolExecutor() as pool:
        other = pool.submit(train.fit, "--data", toy, *TINY, "--out", "thread").result()
    assert state() == before and report(run) == report(other) == report(trained)
    assert rows(other / "log.csv")[-1]["epoch"] == "2"


@pytest.mark.parametrize(
    "argv", [[], ["--demo", "--hiden", 3], ["--data", "nowhere"], ["--demo", "--names", "none"]]
)
def test_fit_raises_input_error(argv, monkeypatch, toy):
    monkeypatch.setattr(data, "synthesize", lambda d: shutil.copytree(toy, d, dirs_exist_ok=True))
    with pytest.raises(InputError):
        train.fit(*argv)


def test_a_loader_gives_a_new_epoch_each_time(toy):
    def epochs(batches):
        return [[id for batch in batches for id in batch.ids] for _ in range(2)]

    first, second = epochs(data.loader(toy / "train*", 8, seed=1))
    assert first != second and sorted(first) == sorted(second) and len(first) == 78
    assert epochs(data.loader(toy / "train*", 8, seed=1)) == [first, second]
    with pytest.raises(InputError, match="is a train shard but .* one split at a time"):
        data.loader(toy)


@pytest.mark.parametrize("name", ["mlp", "attention"])
def test_stored_bytes_as_floats_are_refused(toy, name):
    batch, model = next(iter(data.loader(toy / "train*"))), models.build(name, 2, hidden=2)
    for frames in batch.frames.float(), 0.7 * batch.frames + 0.3 * batch.frames.roll(1, 0):
        with pytest.raises(InputError, match="stored bytes.*models.dequantize"):
            model(frames, batch.lengths)
