"""Whole commands: held-out scores, classes, run folders, stopping, processes and old runs."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest
import torch

import gap
import train
from plumbing import InputError
from plumbing.reading import index
from plumbing.running import checkpoints, folders, job, runs, scoring
from plumbing.running.flags import Options
from plumbing.running.machine import Machine
from tests.helpers import (
    HERE,
    TINY,
    assert_same_run,
    assert_same_scores,
    at_step,
    command,
    foreign,
    googles,
    interrupt,
    means,
    raw,
    refused,
    report,
    rows,
    scored,
    scores_in,
    script,
    shard,
    torchrun,
    video,
)

QUICK = "--hidden", 4, "--epochs", 1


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
    summary = scoring.SUMMARY.format(**report("run"))
    assert summary in out and report("run")["videos"] == 5
    assert f"{summary}\n5 videos, 0 missing" in scored("run/validate.csv", "--data", "d")
    command("--train", shard("e", *new[:2]), "--init", "run", "--epochs", 1, "--out", "child")
    assert "no GAP will come" in capsys.readouterr().out
    command("--data", "d", "--predict", "child", "--out", "p")
    assert [row["VideoId"] for row in rows("p/validate.csv")] == ["b2", "b3", "c"]
    again = "--validate", shard("copy", *seen[::-1])
    assert "every validation video" in refused(*again, "--predict", "child")
    assert "every validation video" in refused(*again, "--train", "e", "--init", "run")


def test_a_copy_under_an_id_of_googles_form_is_not_scored():
    googles("d/train.tfrecord", means("Gf7u"), means("kd2u"))
    googles("d/validate.tfrecord", means("Gf7u")._replace(id="Zz9z"), means("dy5u"))
    assert list(scores_in(train.fit("--data", "d", *QUICK) / "validate.csv")) == ["dy5u"]


def test_different_segments_under_one_google_id_are_refused():
    googles("a", *(means(str(n))._replace(id="Gf7u") for n in range(5)))
    assert "a, record 2: another video has its id, 'Gf7u'" in refused("--data", "a")


@pytest.mark.parametrize("release", [None, 2018])
def test_ones_own_id_stands_for_one_video_in_every_split_and_run(release):
    first, other = means("clip0", release=release), means("x", release=release)._replace(id="clip0")
    shard("a", first), shard("b", other, means("clip1", release=release))
    shard("c", means("clip2", release=release))
    small = *QUICK, "--classes", 3862
    run, clash = train.fit("--train", "a", *small), "b, record 1: another video has its id, 'clip0'"
    for flag in "--validate", "--test":
        assert clash in refused("--train", "a", flag, "b", *small)
        assert clash in refused(flag, "b", "--predict", run)
    assert clash in refused("--train", "c", "--validate", "a", "--test", "b", *small)
    assert clash in refused("--train", "b", "--init", run)
    assert clash in refused("s.csv", "--train", "a", "--validate", "b", by=scored)
    with pytest.raises(InputError, match=clash):
        train.predict_shards(train.load_model(run), "b")


def test_a_releases_id_stands_for_both_its_frames_and_its_mean():
    run = train.fit("--train", googles("means", means("Gf7u"), means("kd2u")), *QUICK)
    frames = shard("frames", video("Gf7u", release=2018), video("dy5u", release=2018))
    assert report(train.fit("--validate", frames, "--predict", run))["videos"] == 1


def test_a_shard_of_negatives_is_trained_on():
    both = shard("a", *many("a", 2018)), shard("b", *many("b", labels=[]))
    assert rows(train.fit("--data", *both, *QUICK) / "log.csv")[-1]["videos"] == "8"


def test_a_run_that_saw_all_the_validation_videos_still_writes_its_submission(toy, capsys):
    run = train.fit("--train", toy / "validate*", *TINY)
    folder = train.fit("--data", toy, "--predict", run)
    assert "is trained on, so there is no GAP" in capsys.readouterr().out
    assert {file.name for file in folder.glob("[!.]*")} == {"test.csv", "settings.json"}


def test_each_epoch_watches_a_part_of_a_large_validation_set(toy, monkeypatch):
    monkeypatch.setattr(job, "SAMPLE", 10)
    run = train.fit("--data", toy, *TINY)
    found = train.predict_shards(train.load_model(run), toy / "validate*", crops=1)
    watched = gap.gap(found.probabilities[::3], found.labels[::3])
    assert float(rows(run / "log.csv")[-1]["validation_gap"]) == pytest.approx(watched, 0.02)
    assert report(run)["videos"] == 26


def test_an_epoch_prints_its_mean_loss(toy, capsys):
    run = train.fit("--train", toy / "train000[01]*", *TINY, "--batch-size", 13)
    losses = [float(row["loss"]) for row in rows(run / "log.csv")]
    assert f"epoch 2/2  mean loss {sum(losses[2:]) / 2:.2f}" in capsys.readouterr().out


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
    assert attrgetter("encoder", "classes")(train.load_model(first).settings) == ("mlp", classes)
    ids = ['C:/a, "é".mp4', "hour"]
    shard("own", video(ids[0], [9999], T=1), video(ids[1], [], T=3600))
    command("--data", "own", "--predict", first, "--out", "p")
    assert list(scores_in("p/test.csv")) == ids


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    """Shards of several lists of classes, and two runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("lists"))
        for name, release in ("old", 2017), ("new", 2018), ("own", None):
            shard(name, *many(name, release))
            shard(f"other-{name}", *many(f"other-{name}", release))
        googles("hidden", means("100273987", []), means("100039877", []), key="video_id")
        googles("counted", means("0001"), means("0002"))
        command("--train", "new", *QUICK, "--classes", 4716, "--out", "wide-run")
        command("--train", "own", *QUICK, "--classes", 3862, "--out", "own-run")
    return folder


@pytest.mark.parametrize(
    "argv, cause",
    [
        ("--validate old --predict wide-run", "old: uses the classes of the 2017"),
        ("--validate old --predict wide-run --classes 4716", "old: uses the classes of the 2017"),
        ("--test hidden --predict wide-run", "hidden: uses the classes of the 2017"),
        ("--train new --test hidden", "hidden: uses the classes of the 2017"),
        ("--validate new --predict own-run", "2018 release, not .* your own"),
        ("--validate own --predict wide-run", "your own, not .* 2018 release"),
        ("--validate counted --predict wide-run", "your own, not .* 2018 release"),
        ("--train new old", "old: uses the classes of the 2017 release, not .* 2018"),
        ("--train new own", "own: uses the classes of your own"),
        ("--train new own --classes 3862", "own: uses the classes of your own"),
        ("--train new own --init wide-run", "own: uses the classes of your own"),
        ("--train new --init own-run", "--classes for a new head"),
        ("--train counted", "of no release; give --classes"),
        ("--test own --predict own-run wide-run", "3862 classes .* 4716 classes"),
    ],
)
def test_a_run_is_used_only_on_its_own_classes(lists, monkeypatch, argv, cause):
    monkeypatch.chdir(lists)
    assert re.search(cause, refused(*argv.split()))


def test_a_run_keeps_the_lists_that_it_was_given(lists, monkeypatch):
    monkeypatch.chdir(lists)
    tuned = train.fit("--train", "own", "--init", "wide-run", "--epochs", 1)
    assert report(train.fit("--validate", "other-own", "--predict", tuned))["videos"] == 4
    told = train.fit("--validate", "counted", "--predict", "wide-run", "--classes", 4716)
    assert report(told)["videos"] == 2
    assert train.fit("--test", "hidden", "--predict", "wide-run", "--classes", 4716).exists()
    five = train.fit("--train", "new", *QUICK, "--classes", 5)
    assert report(train.fit("--validate", "other-new", "--predict", five))["videos"] == 4
    assert json.loads((five / "settings.json").read_text())["release"] is None


@pytest.mark.parametrize("classes", [5, 5000])
def test_classes_makes_every_labelled_shard_ones_own(lists, monkeypatch, classes):
    monkeypatch.chdir(lists)
    run = train.fit("--train", "new", "old", "own", *QUICK, "--classes", classes)
    assert json.loads((run / "settings.json").read_text())["release"] is None
    again = (
        "--validate",
        "other-new",
        "--predict",
        train.fit("--train", "own", *QUICK, "--classes", classes),
    )
    assert f"say so with --classes {classes}" in refused(*again)
    assert report(train.fit(*again, "--classes", classes))["videos"] == 4


def test_fine_tuning_keeps_the_encoder(trained):
    shard("a", video("a", [0]), video("b", [2]))
    gently = "--epochs", 1, "--lr", 0.001
    command("--data", "a", "--init", trained, "--classes", 3, *gently, "--out", "run")
    old, new = train.load_model(trained), train.load_model("run")
    torch.testing.assert_close(
        new.encoder.state_dict(), old.encoder.state_dict(), atol=2e-3, rtol=0
    )
    assert new.head.out_features == 3
    assert "has hidden 8" in refused("--data", "a", "--init", trained, "--hidden", 9)


@pytest.fixture
def mixed(toy, trained):
    os.symlink(toy, "toy")
    os.symlink(trained, "lstm")
    shard("frames", video(release=2018))
    shard("means", means(release=2018))
    shard("validate7", means("b"))
    shard("train9", video(labels=[]))
    shard("same", video("a"), video("b")._replace(id="a"))
    shard("twice", video("a", [1]), video("a", [2]))
    foreign("mute", rgb=raw(2, 1024))


@pytest.mark.parametrize(
    "argv, cause",
    [
        ("nothing*", "nothing.*check the path"),
        ("gs://bucket/train*", "only local files"),
        ("a*,b*", "not commas"),
        ("toy frames", "frames: its name and folders say no split.*--train"),
        ("validate7", "no shards to train on"),
        ("train9 --predict lstm", "train shards are not predicted"),
        ("train9", "train9: no labels"),
        ("twice", "a record with other labels has its id, 'a'"),
        ("same", "another video has its id"),
        ("frames means", "frames is frame-level but means is video-level"),
        ("toy", "give --classes"),
        ("train9 validate7 --train-on-validation", "needs two validation shards"),
        ("toy --classes 5", r"record \d+: label \d+ is outside 0 to 4"),
    ],
)
def test_shards_that_do_not_fit_together(mixed, argv, cause):
    assert re.search(cause, refused("--data", *argv.split()))


@pytest.mark.parametrize(
    "argv, cause",
    [
        ("means --predict lstm", "no frames for an LSTM"),
        ("means --model bilstm", "no frames for an LSTM"),
        ("means --layer-norm", "mean nothing"),
        ("means --train-crops 2", "needs a model that crops"),
        ("frames --model prototype --stride 2", "needs a model that crops"),
        ("frames --model late-fusion --inputs audio", "both picture and sound"),
        ("mute --inputs audio", "only visual features"),
        ("frames --inputs audio --test mute", "mute: .*only visual features"),
        ("frames --batch-size 0", "--batch-size is 0; give a number from 1"),
        ("frames --lr nan", "--lr is nan"),
        ("frames --encoder gru", "no --encoder gru"),
        ("frames --no-tuned-start", "unrecognized arguments"),
        ("toy --predict frames", "not a checkpoint of ours; restore"),
        ("toy --predict lstm --inputs audio", "cannot change a run's inputs"),
        ("toy --predict .", "no checkpoint"),
    ],
)
def test_models_that_do_not_fit(mixed, argv, cause):
    assert re.search(cause, refused("--data", *argv.split()))


def test_encoder_mlp_is_the_model_mlp(toy):
    command("--data", toy, *TINY, "--encoder", "mlp")
    command("--data", toy, *TINY, "--model", "mlp")
    assert_same_run("runs/mlp-1", "runs/mlp-2")


# The run folder.


def test_a_run_folder_is_never_overwritten(toy, trained, capsys):
    before = {file: file.read_bytes() for file in trained.iterdir()}
    again = "--data", toy, *TINY, "--out", trained
    assert "--clip was 1.0, now 2.0" in refused(*again, "--clip", 2)
    assert "train shards differ (more)" in refused(*again, "--train", shard("more", video()))
    assert "holds a run" in refused("--data", toy, "--predict", trained, "--out", trained)
    assert {*trained.iterdir()} == {*before}
    command(*again)
    assert f"trains nothing; to train further, use --init {trained}" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in trained.iterdir()} == before


def test_corrected_labels_make_another_run_with_other_children():
    for name, label in ("old", 3), ("new", 5):
        shard("a", video("x"), video("y", [label]))
        command("--data", "a", *TINY, "--out", name)
    assert "shards differ (a)" in refused("--data", "a", *TINY, "--out", "old")
    child = "--data", shard("b", video("z")), "--epochs", 1, "--out", "child"
    command(*child, "--init", "old")
    assert "started from other weights" in refused(*child, "--init", "new")


def test_more_test_shards_continue_the_same_run():
    labelled, first, second = shard("a", video()), shard("test1", video("b")), "test2"
    run = train.fit("--data", labelled, first, *TINY)
    command("--data", labelled, first, shard(second, video("c")), *TINY, "--out", run)
    assert list(scores_in(run / "test.csv")) == ["b", "c"]
    command("--data", labelled, second, *TINY, "--out", run)
    assert list(scores_in(run / "test.csv")) == ["c"]
    assert list(scores_in(max(run.glob("test.?.csv")))) == ["b", "c"]


def test_a_folders_results_come_from_one_command(toy, trained):
    command("--data", toy, "--predict", trained, "--out", "p")
    before = {file.name: file.read_bytes() for file in Path("p").glob("[!.]*")}
    Path("p/scores.1.json").write_text("mine")
    command("--data", toy / "test*", "--predict", trained, "--crops", 1, "--out", "p")
    assert {file.name for file in Path("p").glob("[!.]*") if file.name.count(".") == 1} == {
        "test.csv",
        "settings.json",
    }
    assert {f.name.replace(".2.", "."): f.read_bytes() for f in Path("p").glob("*.2.*")} == before


def test_the_log_is_not_rewritten_after_each_short_epoch(monkeypatch):
    monkeypatch.setattr(folders, "writing", writes := Mock(wraps=folders.writing))
    monkeypatch.setattr(runs, "LOG_SECONDS", 1000)
    run = train.fit("--data", shard("a", means()), *TINY, "--epochs", 50)
    assert len(rows(run / "log.csv")) == 50 and writes.call_count < 5


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_message_that_cannot_be_printed_does_not_end_training(toy):
    with open("/dev/full", "w") as full:
        argv = [sys.executable, HERE / "train.py", "--data", toy, *map(str, TINY)]
        subprocess.run(argv, stdout=full, check=True)
    assert report("runs/attention-1")["videos"] == 26


def test_a_users_files_move_aside(toy, trained):
    names = "validate.csv", "test.csv", "log.csv", "settings.json", "scores.json"
    for name in *names, "test.1.csv":
        Path(name).write_text(f"my {name}")
    command("--data", toy, *TINY, "--out", ".")
    assert_same_run(".", trained)
    for name in *names, "test.1.csv":
        assert sum(file.read_bytes() == f"my {name}".encode() for file in Path().iterdir()) == 1


def test_a_copied_run_with_a_spreadsheets_log_continues(toy, trained, monkeypatch):
    at_step(monkeypatch, 4, lambda run: signal.raise_signal(signal.SIGINT))
    refused("--data", toy, *TINY, "--out", "run")
    os.mkdir("copy")
    shutil.copy("run/checkpoint.pt", "copy")
    theirs = b"\xef\xbb\xbf" + Path("run/log.csv").read_bytes().replace(b",", b";")
    Path("copy/log.csv").write_bytes(theirs)
    command("--data", toy, *TINY, "--out", "copy")
    assert_same_run("copy", trained)
    assert [file.read_bytes() for file in Path("copy").glob("*.?.*")] == [theirs]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(toy, trained, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert_same_run(train.fit("--data", toy, *TINY), trained)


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
    assert "whole, but not a checkpoint of ours" in refused(*predict) and not Path("ran").exists()
    torch.save(
        torch.load(trained / path, weights_only=True) | {"format": checkpoints.FORMAT + 1}, path
    )
    assert "later version" in refused(*predict)


@pytest.mark.parametrize("fault", [MemoryError(), RuntimeError("DefaultCPUAllocator: no room")])
def test_a_checkpoint_too_large_for_memory_is_not_damaged(trained, monkeypatch, fault):
    monkeypatch.setattr(torch, "load", Mock(side_effect=fault))
    with pytest.raises(InputError, match="out of memory"):
        train.load_model(trained)


# A run is never mistaken for another.


def test_without_out_a_finished_run_is_never_reused(toy):
    os.makedirs("runs/attention-12345678")  # as earlier versions named them
    for _ in range(2):
        command("--data", toy, *TINY)
        command("--data", toy, "--predict", "runs/attention-1")
    shutil.rmtree("runs/attention-1")
    assert train.fit("--data", toy, *TINY) == Path("runs/attention-3")
    told = [
        json.loads(Path(f"runs/{n}/settings.json").read_text())
        for n in ("attention-2", "predict-2")
    ]
    assert told[0]["command"] == f"python train.py --data {toy} {' '.join(map(str, TINY))}"
    assert told[1]["command"].endswith("--predict runs/attention-1")


def test_the_command_finds_its_unfinished_run_without_opening_the_others(toy, trained, monkeypatch):
    for n in range(1, 9):
        shutil.copytree(trained, f"runs/attention-{n}")
    for seed in 0, 1:
        interrupt(command, "--data", toy, *TINY, "--seed", seed)
    monkeypatch.setattr(checkpoints, "read", reads := Mock(wraps=checkpoints.read))
    command("--data", toy, *TINY)
    assert reads.call_args_list == [call(Path("runs/attention-9"))]
    assert_same_run("runs/attention-9", trained)


def test_a_run_is_unfinished_until_its_results_are_written(toy, trained, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(gap, "write_submission", Mock(side_effect=KeyboardInterrupt))
        assert refused("--data", toy, *TINY) == 130
    command("--data", toy, *TINY)
    assert "trains nothing" in capsys.readouterr().out
    assert_same_run("runs/attention-1", trained)


def test_fit_continues_only_with_out_and_the_command_never_takes_its_run(toy, trained):
    argv = "--data", toy, *TINY
    assert "add --out runs/attention-1" in str(interrupt(train.fit, *argv))
    assert train.fit(*argv) == Path("runs/attention-2")
    interrupt(command, *argv)
    assert train.fit(*argv) == Path("runs/attention-4")
    assert not Path("runs/attention-1/scores.json").exists()
    assert_same_run(train.fit(*argv, "--out", "runs/attention-1"), trained)


def test_a_second_command_leaves_a_running_one_alone(toy):
    interrupt(command, "--data", toy, *TINY)
    with folders.locked(Path("runs/attention-1")):
        command("--data", toy, *TINY)
    assert [*Path().glob("runs/*/scores.json")] == [Path("runs/attention-2/scores.json")]


# Stopping and continuing.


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
    assert not list(Path("run").glob("*.1.*"))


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


def test_a_shard_that_is_damaged_and_downloaded_again_loses_no_training(monkeypatch):
    path = shard(Path("a"), *(video(f"v{n:03}", T=20, release=2018) for n in range(40)))
    whole = path.read_bytes()
    again = "--data", "a", *TINY, "--batch-size", 1, "--workers", 2, "--out", "run"
    at_step(monkeypatch, 39, lambda run: path.write_bytes(whole[:-9000] + bytes(9000)))
    assert refused(*again).startswith("error: a, record")
    assert 40 <= checkpoints.read(Path("run"))["progress"]["videos"] < 80
    assert refused(*again).startswith("error: a, record 40: the data is damaged")
    path.write_bytes(whole)
    command(*again)
    assert rows("run/log.csv")[-1]["videos"] == "80"


def full_disk(_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("fault, cause", [("loss", "not finite"), ("disk", "No space")])
def test_the_last_good_checkpoint_survives(toy, trained, monkeypatch, fault, cause):
    with monkeypatch.context() as patch:
        faults = {
            "loss": lambda run: run.model.head.bias.data.fill_(math.inf),
            "disk": lambda run: patch.setattr(os, "fsync", full_disk),
        }
        patch.setattr(runs, "SAVE_SECONDS", 0)
        patch.setattr(runs, "SAVE_SHARE", math.inf)
        at_step(patch, 14, faults[fault])
        assert cause in refused("--data", toy, *TINY, "--out", "run")
    assert not list(Path("run").glob("*partial"))
    assert checkpoints.read(Path("run"))["progress"]["step"] == 14
    command("--data", toy, *TINY, "--out", "run")
    assert_same_run("run", trained)


def test_a_failed_periodic_save_is_tried_again(toy, trained, monkeypatch, capsys):
    monkeypatch.setattr(runs, "SAVE_SECONDS", 0)
    monkeypatch.setattr(runs, "SAVE_SHARE", math.inf)
    at_step(monkeypatch, 3, lambda run: monkeypatch.setattr(os, "fsync", full_disk))
    at_step(monkeypatch, 5, lambda run, usual=os.fsync: monkeypatch.setattr(os, "fsync", usual))
    assert_same_run(train.fit("--data", toy, *TINY), trained)
    assert capsys.readouterr().out.count("the next save will try again") == 2


def test_slow_saves_come_less_often(toy, monkeypatch):
    now, saves = [0.0], []

    def slow_save(*args, usual=torch.save):
        saves.append(now[0])
        now[0] += 10
        usual(*args)

    def slow_step(*args, usual=train.train_step):
        now[0] += 100
        usual(*args)

    monkeypatch.setattr(runs, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(torch, "save", slow_save)
    monkeypatch.setattr(train, "train_step", slow_step)
    command("--data", toy, *TINY)
    assert saves[0] == 200 and 10 / (saves[1] - saves[0]) < 0.02 and len(saves) > 2


STUCK = """
import signal, sys, time, train
def stuck(*args):
    print("stuck", flush=True)
    sys.stdin.read()
    signal.raise_signal(signal.SIGINT)  # from outside, two signals could merge into one
    print("still here")
    signal.raise_signal(signal.SIGINT)
    time.sleep(100)
train.train_step = stuck
train.main()
"""


def test_a_second_command_is_refused_and_a_second_ctrl_c_leaves_no_lock(toy):
    again = "--data", toy, *TINY, "--out", "run"
    process = script("-c", STUCK, *again, stdin=subprocess.PIPE)
    assert "stuck\n" in process.stdout
    assert "in use by another command" in refused(*again)
    assert process.communicate(timeout=60)[0] == "still here\n"
    assert process.returncode == 130 and not Path("run/checkpoint.pt").exists()
    command(*again)


SPAWN = """
import os, signal, train, plumbing.reading.workers
if __name__ == "__main__":
    plumbing.reading.workers.START = "spawn"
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


def test_two_processes_with_uneven_shares(toy):
    some = "--data", toy / "t*0000*", toy / "validate*"
    code, err = torchrun(*some, *TINY, "--batch-size", 6, "--float32", "--out", "run")
    assert code == 0, err
    assert [rows("run/log.csv")[-1][column] for column in ("videos", "step")] == ["26", "4"]
    command("--data", toy, "--predict", "run", "--device", "cpu", "--float32", "--out", "one")
    for name in "validate.csv", "test.csv":
        assert_same_scores("run", "one", name)


DAMAGE = """
import pathlib, train
step = train.train_step
path = pathlib.Path("validate")
whole = path.read_bytes()
train.train_step = lambda *args: path.write_bytes(whole[:-9] + bytes(9)) and step(*args)
train.main()
"""


def test_a_bad_shard_stops_both_processes():
    path = shard("validate", *(video(f"v{n:03}", T=20, release=2018) for n in range(4)))
    Path("damage.py").write_text(DAMAGE)
    argv = "--data", path, shard("train", video()), *TINY, "--out", "run"
    code, err = torchrun(*argv, program="damage.py")
    assert code and err.count("error: validate, record") == 1
    assert rows("run/log.csv")[-1]["videos"] == "1"


def test_two_processes_fit_twice(toy):
    twice = "for seed in 0, 1: train.fit(*sys.argv[1:], '--seed', seed)"
    Path("twice.py").write_text(f"import sys, train\n{twice}")
    code, err = torchrun("--data", toy, *TINY, program="twice.py")
    assert code == 0 and len(list(Path("runs").glob("*/scores.json"))) == 2, err


@pytest.mark.parametrize(
    "variables, alone",
    [
        ("RANK= WORLD_SIZE= LOCAL_RANK=", True),
        ("RANK=0", True),
        ("WORLD_SIZE=1 LOCAL_RANK=3", True),
        ("RANK=2", False),
        ("WORLD_SIZE=4", False),
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR= MASTER_PORT=", False),
        ("RANK=x WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=1", False),
    ],
)
def test_a_schedulers_variables(monkeypatch, variables, alone):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    if alone:
        assert attrgetter("rank", "world", "local_rank")(Machine(Options(device="cpu"))) == (
            0,
            1,
            0,
        )
    else:
        assert "start them with torchrun" in refused("--demo")
