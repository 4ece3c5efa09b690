"""Whole commands: held-out scores, classes, run folders, stopping, processes and old runs."""

import errno
import json
import math
import os
import re
import shutil
import signal
import time
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import checkpoints
import gap
import index
import runs
from conftest import (
    HERE,
    TINY,
    command,
    foreign,
    means,
    raw,
    refused,
    rows,
    scores_in,
    script,
    shard,
    torchrun,
    video,
)

QUICK = "--hidden", 4, "--epochs", 1
STORED = HERE / "fixtures" / "format-1"


def many(prefix, release=None, labels=(1,)):
    return [means(f"{prefix}{n}", labels, release) for n in range(4)]


# A printed GAP is held-out.


@pytest.mark.parametrize("release", [None, 2018])
def test_no_video_that_was_trained_on_is_scored(release, capsys):
    seen, new = many("a", release), many("b", release)
    shard("d/train.tfrecord", *seen)
    shard(
        "d/validate.tfrecord",
        seen[0],
        seen[1]._replace(id="renamed"),
        *new,
        new[0],
        means("c", [], release),
    )
    command("--data", "d", "--classes", 2, *QUICK, "--out", "run")
    out = capsys.readouterr().out
    assert (
        "leaving out 2 videos" in out and "1 repeated" in out and "1 videos have no labels" in out
    )
    predictions, missing = gap.score_submission("run/validate.csv", ["d"])
    assert predictions.summary() in out and not missing
    command("--train", shard("e", *new[:2]), "--init", "run", "--epochs", 1, "--out", "child")
    assert "no GAP will come" in capsys.readouterr().out
    command("--data", "d", "--predict", "child", "--out", "p")
    assert [row["VideoId"] for row in rows("p/validate.csv")] == ["b2", "b3", "c"]
    again = "--validate", shard("copy", *seen[::-1])
    assert "every validation video" in refused(*again, "--predict", "child")
    assert "every validation video" in refused(*again, "--train", "e", "--init", "run")


def test_training_on_validation_keeps_a_tenth_out(toy):
    command("--data", toy, *TINY, "--train-on-validation", "--out", "run")
    command("--data", toy, "--predict", "run", "--out", "p")
    assert rows("run/log.csv")[-1]["videos"] == str(2 * 7 * 13)
    command("--data", toy, "--init", "run", "--epochs", 1, "--out", "tuned")
    command("--data", toy, "--predict", "tuned", "--out", "tuned-p")
    for folder in "run", "p", "tuned", "tuned-p":
        assert set(scores_in(f"{folder}/validate.csv")) == {f"validate-1-{n}" for n in range(13)}


def test_predict_repeats_what_training_scored(toy, trained, capsys):
    command("--data", toy, "--predict", trained, "--device", "cpu", "--out", "five")
    for name in "validate.csv", "test.csv":
        assert Path("five", name).read_bytes() == (trained / name).read_bytes()
    command("--data", toy, "--predict", trained, "--device", "cpu", "--crops", 1)
    logged = float(rows(trained / "log.csv")[-1]["validation_gap"])
    assert re.findall(r"GAP (\S+)", capsys.readouterr().out)[-1] == f"{logged:.5f}"


# Class numbers keep their meaning.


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


def test_a_run_is_used_only_on_its_own_classes():
    old, new, own = (shard(str(r), *many(r, r)) for r in (2017, 2018, None))
    other = {r: shard(f"other{r}", *many(f"other{r}", r)) for r in (2018, None)}
    command("--train", new, *QUICK, "--classes", 4716, "--out", "wide")
    command("--train", own, *QUICK, "--classes", 3862, "--out", "own")
    for argv, cause in [
        (["--validate", old, "--predict", "wide"], "2017: uses the classes of the 2017"),
        (["--test", shard("t", *many("t", 2017, [])), "--predict", "wide"], "t: uses the classes"),
        (["--validate", new, "--predict", "own"], "2018 release, not .* your own"),
        (["--validate", own, "--predict", "wide"], "your own, not .* 2018 release"),
        (["--train", new, own], "None: uses the classes of your own"),
        (["--train", new, own, "--init", "wide"], "None: uses the classes of your own"),
        (["--train", shard("g", *many("g", 2018, [70])), own, "--classes", 99], "None: uses the"),
        (["--train", new, "--init", "own"], "--classes for a new head"),
    ]:
        assert re.search(cause, refused(*argv)), argv
    command("--train", own, "--init", "wide", "--epochs", 1, "--out", "tuned")
    command("--validate", other[None], "--predict", "tuned")
    command("--train", new, *QUICK, "--classes", 5, "--out", "five")
    command("--validate", other[2018], "--predict", "five")
    assert json.loads(Path("five/settings.json").read_text())["release"] is None


def test_fine_tuning_keeps_the_encoder(trained):
    shard("a", video("a", [0]), video("b", [2]))
    command(
        "--data",
        "a",
        "--init",
        trained,
        "--classes",
        3,
        "--epochs",
        1,
        "--lr",
        0.001,
        "--out",
        "run",
    )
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
        ([old, "--predict", "2018"], "validate7: uses the classes of the 2017"),
        ([toy / "test*", "--predict", "2018", trained], "3862 classes .* 100 classes"),
        ([new, "--predict", trained], "no frames for an LSTM"),
        ([new, "--model", "bilstm"], "no frames for an LSTM"),
        ([new, "--layer-norm"], "mean nothing"),
        ([new, "--train-crops", 2], "needs a model that crops"),
        ([frames, "--model", "late-fusion", "--inputs", "audio"], "both picture and sound"),
        ([shard("train9", video(labels=[]))], "train9: no labels"),
        ([old], "no shards to train on"),
        (["nothing*"], "nothing.*check the path"),
        (["gs://bucket/train*"], "only local files"),
        (["a*,b*"], "not commas"),
        ([toy, frames], "f: its name gives no split.*--train"),
        ([shard("same", video("a"), video("b")._replace(id="a"))], "another video has its id"),
        ([foreign("mute", rgb=raw(2, 1024)), "--inputs", "audio"], "only visual features"),
        ([frames, "--inputs", "audio", "--test", "mute"], "mute: .*only visual features"),
        ([frames, "--model", "prototype", "--stride", 2], "needs a model that crops"),
        ([toy, "--predict", frames], "not a checkpoint of ours; restore"),
        ([toy], "give --classes"),
        ([toy, *TINY, "--classes", 5], r"record \d+: label \d+ is outside 0 to 4"),
        ([toy, "--predict", "."], "no checkpoint"),
    ]:
        assert re.search(cause, refused("--data", *argv)), argv


def test_encoder_mlp_is_the_model_mlp(toy):
    command("--data", toy, *TINY, "--encoder", "mlp")
    command("--data", toy, *TINY, "--model", "mlp")
    assert len(os.listdir("runs")) == 1


# The run folder.


def test_a_run_folder_is_never_overwritten(toy, trained, capsys):
    before = {file: file.read_bytes() for file in trained.iterdir()}
    again = "--data", toy, *TINY, "--out", trained
    assert "--clip was 1.0, now 2.0" in refused(*again, "--clip", 2)
    assert "train shards differ (more)" in refused(*again, "--train", shard("more", video()))
    assert "holds a run" in refused("--data", toy, "--predict", trained, "--out", trained)
    command(*again)
    assert f"trains nothing; to train further, use --init {trained}" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in trained.iterdir()} == before


def test_corrected_labels_make_another_run_with_other_children():
    for name, label in ("old", 3), ("new", 5):
        shard("a", video("x"), video("y", [label]))
        command("--data", "a", *TINY, "--out", name)
    assert "shards differ (a)" in refused("--data", "a", *TINY, "--out", "old")
    for name in "old", "new":
        command("--data", shard("b", video("z")), "--init", name, "--epochs", 1)
        command("--data", "b", "--predict", name)
    assert len(os.listdir("runs")) == 4


def test_more_test_shards_continue_the_same_run():
    labelled, first, second = shard("a", video()), shard("test1", video("b")), "test2"
    command("--data", labelled, first, *TINY)
    command("--data", labelled, first, shard(second, video("c")), *TINY)
    (run,) = Path("runs").iterdir()
    assert list(scores_in(run / "test.csv")) == ["b", "c"]
    assert "test.csv: holds other videos'" in refused("--data", labelled, second, *TINY)
    shard(second, video("new frames")._replace(id="c"))
    assert "test.csv: holds other videos'" in refused("--data", labelled, first, second, *TINY)


@pytest.mark.parametrize("name", ["validate.csv", "test.csv", "log.csv", "settings.json"])
def test_a_users_file_is_never_replaced(toy, name):
    Path(name).write_text("mine")
    assert f"{name}: we did not write this" in refused("--data", toy, *TINY, "--out", ".")
    assert Path(name).read_text() == "mine" and not Path("checkpoint.pt").exists()


def test_an_unwritable_folder_is_found_first(toy):
    assert "cannot write here" in refused(
        "--data", toy, *TINY, "--out", shard("a", video()) + "/run"
    )


def test_a_log_that_is_held_open_does_not_stop_training(toy, trained, monkeypatch, capsys):
    def replace(path, target, usual=Path.replace):
        if target.name == "log.csv":
            raise PermissionError(errno.EACCES, "Permission denied")
        return usual(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        command("--data", toy, *TINY, "--out", "run")
    assert capsys.readouterr().out.count("holds it open") == 1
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
    torch.save(torch.load(trained / path, weights_only=True) | {"format": 3}, path)
    assert "later version" in refused(*predict)


# Stopping and continuing.


def assert_same_run(folder, other):
    assert Path(folder, "validate.csv").read_bytes() == Path(other, "validate.csv").read_bytes()
    logs = ([row | {"seconds": 0} for row in rows(f"{f}/log.csv")] for f in (folder, other))
    assert next(logs) == next(logs)


def at_step(monkeypatch, step, action):
    def hooked(run, usual=runs.Run.begin_step):
        usual(run)
        if run.progress.step == step:
            action(run)

    monkeypatch.setattr(runs.Run, "begin_step", hooked)


@pytest.mark.parametrize(
    "step, name, workers", [(2, "SIGINT", 2), (9, "SIGTERM", 0), (13, "SIGHUP", 1)]
)
def test_a_resumed_run_ends_exactly_as_one_left_alone(
    toy, trained, monkeypatch, step, name, workers
):
    at_step(monkeypatch, step, lambda run: signal.raise_signal(signal.Signals[name]))
    again = "--data", toy, *TINY, "--out", "run"
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    assert refused(*again) == 130 and int(rows("run/log.csv")[-1]["step"]) == step + 1
    signal.signal(signal.SIGHUP, usual)
    command(*again, "--workers", workers)
    assert_same_run("run", trained)


def test_continuing_rereads_nothing(toy, monkeypatch):
    read, usual = [], index.Index.read
    monkeypatch.setattr(
        index.Index, "read", lambda self, numbers: read.extend(numbers) or usual(self, numbers)
    )
    again = "--data", toy / "train*", *TINY, "--epochs", 1, "--out", "run"
    at_step(monkeypatch, 6, lambda run: signal.raise_signal(signal.SIGTERM))
    refused(*again)
    read.clear()
    command(*again)
    assert len(read) == 78 - 7 * 8


def test_a_bad_shard_in_a_worker_loses_no_training():
    path = shard(Path("a"), *(video(f"v{n:03}", T=20, release=2018) for n in range(40)))
    whole, again = (
        path.read_bytes(),
        ("--data", "a", *TINY, "--batch-size", 1, "--workers", 2, "--out", "run"),
    )
    path.write_bytes(whole[:-9000] + bytes(9) + whole[-8991:])
    assert refused(*again).startswith("error: a, record 40: the data is damaged")
    assert 0 < checkpoints.read(Path("run"))["progress"]["videos"] < 40
    path.write_bytes(whole)
    command(*again)
    assert rows("run/log.csv")[-1]["videos"] == "80"


@pytest.mark.parametrize("fault, cause", [("loss", "not finite"), ("disk", "No space")])
def test_the_last_good_checkpoint_survives(toy, trained, monkeypatch, fault, cause):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        faults = {
            "loss": lambda run: run.model.head.bias.data.fill_(math.inf),
            "disk": lambda run: patch.setattr(os, "fsync", full_disk),
        }
        patch.setattr(runs, "SAVE_SECONDS", 0)
        at_step(patch, 14, faults[fault])
        assert cause in refused("--data", toy, *TINY, "--out", "run")
    assert not list(Path("run").glob("*.partial"))
    assert checkpoints.read(Path("run"))["progress"]["step"] == 14
    command("--data", toy, *TINY, "--out", "run")
    assert_same_run("run", trained)


STUCK = """
import time, train
train.train_step = lambda *args: print("stuck", flush=True) or time.sleep(100)
train.main()
"""


def test_a_second_command_is_refused_and_a_second_ctrl_c_leaves_no_lock(toy):
    again = "--data", toy, *TINY, "--out", "run"
    process = script("-c", STUCK, *again)
    assert "stuck\n" in process.stdout
    assert "in use by another command" in refused(*again)
    for _ in range(100):
        process.send_signal(signal.SIGINT)
        time.sleep(0.1)
        if process.poll() is not None:
            break
    assert process.wait(1) == -signal.SIGINT
    command(*again)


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
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130 and "Traceback" not in err, err
    assert rows("run/log.csv")[-1]["videos"] == "8"


# Several processes.


def test_two_processes_when_the_last_step_has_one_video(toy):
    code, err = torchrun(
        "--data", toy / "t*0000*", toy / "validate*", *TINY, "--batch-size", 6, "--out", "run"
    )
    assert code == 0, err
    assert [rows("run/log.csv")[-1][column] for column in ("videos", "step")] == ["26", "4"]
    command("--data", toy, "--predict", "run", "--device", "cpu", "--out", "one")
    for name in "validate.csv", "test.csv":
        alone = scores_in(f"one/{name}")
        assert scores_in(f"run/{name}") == {id: pytest.approx(p, 0.02) for id, p in alone.items()}


def test_a_bad_shard_stops_both_processes():
    path = shard(Path("validate"), *(video(f"v{n:03}", T=20, release=2018) for n in range(4)))
    path.write_bytes(path.read_bytes()[:-9000] + bytes(9) + path.read_bytes()[-8991:])
    code, err = torchrun("--data", path, shard("train", video()), *TINY, "--out", "run")
    assert code and err.count("wrong CRC") == 1
    assert rows("run/log.csv")[-1]["videos"] == "1"


# Runs of format 1.


@pytest.mark.parametrize("name", ["finished", "fusion", "mlp"])
def test_format_1_runs_predict_the_same(name):
    command("--data", STORED / "shards", "--predict", STORED / name, "--float32", "--out", "p")
    then = scores_in(STORED / name / "validate.csv")
    assert scores_in("p/validate.csv") == {id: pytest.approx(p, 1e-4) for id, p in then.items()}


@pytest.mark.parametrize("name, steps", [("finished", "6"), ("stopped", "7")])
def test_format_1_runs_continue(name, steps):
    shutil.copytree(STORED / name, "run")
    again = (
        "--data",
        STORED / "shards",
        "--classes",
        5,
        "--hidden",
        2,
        "--batch-size",
        4,
        "--epochs",
        2,
    )
    again += "--device", "cpu", "--float32", "--inputs", "audio", "--out", "run"
    assert "--epochs was 2, now 3" in refused(*again, "--epochs", 3)
    assert "shards differ (more)" in refused(*again, "--train", shard("more", video()))
    for _ in range(2):
        command(*again)
        assert rows("run/log.csv")[-1]["step"] == steps
    Path("run/log.csv").write_text(Path("run/log.csv").read_text() + "my note")
    assert "we did not write this" in refused(*again)
    state = checkpoints.read(Path("run"))["optimizer"]["state"]
    assert state[0]["step"] == int(steps)


def test_format_1_runs_fine_tune_and_know_their_shards():
    command(
        "--data", shard("a", video()), "--init", STORED / "finished", "--epochs", 1, "--out", "run"
    )
    shutil.copy(STORED / "shards" / "train0.tfrecord", "validate9")
    for run in STORED / "finished", "run":
        assert "every validation video" in refused("--data", "validate9", "--predict", run)
