"""Runs that released versions wrote: they predict the same, continue, and know their videos."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import train
import yt8m
from plumbing.running import checkpoints
from tests.helpers import (
    STORED,
    assert_same_scores,
    command,
    googles,
    refused,
    report,
    rows,
    shard,
    video,
)

COMMON = "--batch-size", 4, "--epochs", 2, "--device", "cpu", "--float32"
OWN = "--classes", 5, "--hidden", 2, "--inputs", "audio"
TWO, THREE, FOUR = STORED / "format-2", STORED / "format-3", STORED / "format-4"


@pytest.mark.parametrize(
    "run, shards",
    [
        ("format-1/finished", "format-1/shards"),
        ("format-1/fusion", "format-1/shards"),
        ("format-1/mlp", "format-1/shards"),
        ("format-2/finished", "format-2/shards"),
        ("format-2/tuned", "format-2/tuning"),
        ("format-2/release", "format-2/google"),
        ("format-3/finished", "format-2/shards"),
        ("format-3/mlp", "format-2/shards"),
        ("format-3/tuned", "format-2/tuning"),
        ("format-4/finished", "format-2/shards"),
        ("format-4/tuned", "format-2/tuning"),
    ],
)
def test_stored_runs_predict_the_same(run, shards):
    folder = train.fit("--data", STORED / shards, "--predict", STORED / run, "--float32")
    assert_same_scores(folder, STORED / run)


@pytest.mark.parametrize("name, steps", [("finished", "6"), ("stopped", "7")])
def test_format_1_runs_continue(name, steps):
    shutil.copytree(STORED / "format-1" / name, "run")
    again = "--data", STORED / "format-1/shards", *OWN, *COMMON, "--out", "run"
    assert "--epochs was 2, now 3" in refused(*again, "--epochs", 3)
    assert "shards differ (more)" in refused(*again, "--train", shard("more", video()))
    for _ in range(2):
        command(*again)
        assert rows("run/log.csv")[-1]["step"] == steps
    state = checkpoints.read(Path("run"))["kept"]["AdamW"]["state"]
    assert state["head.bias"]["step"] == int(steps)


@pytest.mark.parametrize(
    "name, flags, ends_as",
    [
        ("finished", ["--data", TWO / "shards", *OWN, "--dropout", 0.1], "finished"),
        ("stopped", ["--data", TWO / "shards", *OWN, "--dropout", 0.1], "finished"),
        ("tuned", ["--data", TWO / "tuning", "--init", TWO / "finished", "--classes", 3], "tuned"),
        ("release", ["--data", TWO / "google", "--hidden", 1, "--inputs", "audio"], "release"),
    ],
)
def test_format_2_runs_continue_to_the_same_end(name, flags, ends_as):
    shutil.copytree(TWO / name, "run")
    again = *flags, *COMMON, "--out", "run"
    assert "--seed was 0, now 1" in refused(*again, "--seed", 1)
    for _ in range(2):
        command(*again)
        assert_same_scores("run", TWO / ends_as)
    assert len(rows("run/log.csv")) == len(rows(TWO / ends_as / "log.csv"))


MLP = "--model", "mlp", "--dropout", 0.3, "--weight-decay", 0.1, "--batch-size", 5


@pytest.mark.parametrize(
    "run, flags, ends_as",
    [
        (THREE / "stopped", [], THREE / "finished"),
        (THREE / "mlp-stopped", MLP, THREE / "mlp"),
        (FOUR / "stopped", ["--dropout", 0.1, "--weight-decay", 0.1], FOUR / "finished"),
    ],
)
def test_later_runs_continue_to_the_same_end(run, flags, ends_as):
    shutil.copytree(run, "run")
    command(*COMMON, "--data", TWO / "shards", *OWN, *flags, "--out", "run")
    assert_same_scores("run", ends_as)
    rates = ([float(row["lr"]) for row in rows(f / "log.csv")] for f in (Path("run"), ends_as))
    assert next(rates) == pytest.approx(next(rates))


@pytest.mark.parametrize("version", [THREE, FOUR])
def test_a_fine_tuned_run_knows_its_parent(version):
    shutil.copytree(version / "tuned", "run")
    again = "--data", TWO / "tuning", "--classes", 3, *COMMON, "--out", "run"
    assert "started from other weights" in refused(*again, "--init", TWO / "finished")
    parents = "--validate", TWO / "shards/train0.tfrecord", "--classes", 3
    assert "every validation video" in refused(*parents, "--predict", "run")


@pytest.mark.parametrize("run", sorted(STORED.glob("*/*/checkpoint.pt")))
def test_each_weight_keeps_its_own_moments(run):
    state, model = checkpoints.read(run)["kept"]["AdamW"]["state"], train.load_model(run)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    assert {name: moments["exp_avg"].shape for name, moments in state.items()} == shapes


def test_a_format_3_run_with_numpys_numbers_in_its_log_opens():
    saved = torch.load(THREE / "stopped/checkpoint.pt")
    saved["progress"]["log"][0]["lr"] = np.cos(1.0)
    Path("run").mkdir()
    torch.save(saved, "run/checkpoint.pt")
    command("--data", TWO / "shards", *OWN, *COMMON, "--out", "run")
    assert torch.load("run/checkpoint.pt")["progress"]["log"][0]["lr"] == np.cos(1.0)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_stored_runs_fine_tune_and_know_their_shards(version):
    parent = STORED / version / "finished"
    child = train.fit("--data", shard("a", video()), "--init", parent, "--epochs", 1)
    shutil.copy(STORED / version / "shards/train0.tfrecord", "validate9")
    for run in parent, child:
        assert "every validation video" in refused("--data", "validate9", "--predict", run)


def test_format_2_runs_know_their_videos():
    first = next(yt8m.read_videos(TWO / "shards/train0.tfrecord"))  # its parent trained on this
    shard("renamed", first._replace(id="other"), video("new"))
    assert report(train.fit("--validate", "renamed", "--predict", TWO / "tuned"))["videos"] == 1
    googles("copy", *yt8m.read_videos(TWO / "google/train0.tfrecord"))
    both = "--validate", "copy", TWO / "google/validate0.tfrecord"
    assert report(train.fit(*both, "--predict", TWO / "release"))["videos"] == 2
