"""What the tests share. All their data is synthetic."""

import csv
import io
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import plumbing  # noqa: F401  before PyTorch, as in train.py

# isort: split
import numpy as np
import pytest
from tfrecord import TFRecordWriter, example_pb2

import data
import gap
import train
import yt8m
from plumbing.reading import index, shards
from plumbing.running import runs
from yt8m import Video

HERE = Path(__file__).parent.parent  # the project
STORED = HERE / "tests" / "stored"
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


def googles(path, *videos, key="id"):
    """As Google writes them: nothing but the ids tells whose they are."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = TFRecordWriter(str(path))
    for one in videos:
        context = {key: (one.id.encode(), "byte"), "labels": (list(one.labels), "int")}
        context |= {"mean_rgb": (one.rgb[0], "float"), "mean_audio": (one.audio[0], "float")}
        writer.write(context)
    writer.close()
    return path


def raw(T, width):
    return [bytes([t % 255 + 1]) * width for t in range(T)], "byte"


def mediapipe(path, sound=4):
    record = example_pb2.SequenceExample()
    record.context.feature["clip/data_path"].bytes_list.value.append(b"/videos/a.mp4")
    for name, T, width in ("RGB", 3, 1024), ("AUDIO", sound, 128):
        frames = record.feature_lists.feature_list[f"{name}/feature/floats"].feature
        for t in range(T):
            frames.add().float_list.value.extend([t - 1.0] * (width - 1) + [23.0])
    Path(path).write_bytes(record.SerializeToString())
    return path


def audioset(folder="audioset", clips=12):
    """A made-up AudioSet: two shards for each split, and the names."""
    for split in "bal_train", "eval":
        for s in 0, 1:
            made = [video(f"{split}-{s}-{n}", [n % 3, 9 + n], 10, "AudioSet") for n in range(clips)]
            shard(f"{folder}/{split}/{s}.tfrecord", *(clip._replace(rgb=None) for clip in made))
    names = "".join(f'{n},/m/0,"Sound, {n}"\n' for n in range(527))
    Path(folder, "class_labels_indices.csv").write_text(f"index,mid,display_name\n{names}")
    return folder


def indexed(*paths):
    return index.build([found.path for found in shards.find(paths).values()])


def command(*argv):
    train.main([str(word) for word in argv])


def scored(*argv):
    """What gap.py prints."""
    with redirect_stdout(io.StringIO()) as printed:
        gap.main([str(word) for word in argv])
    return printed.getvalue()


def report(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def refused(*argv, by=command):
    with pytest.raises(SystemExit) as stop:
        by(*argv)
    return stop.value.code


def script(*argv, code=HERE, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(code)}
    return subprocess.Popen(
        [sys.executable, *map(str, argv)],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        **options,
    )


def torchrun(*argv, program=HERE / "train.py"):
    local = "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"
    process = script("-m", "torch.distributed.run", *local, program, *argv)
    _, err = process.communicate(timeout=200)
    return process.returncode, err


def at_step(monkeypatch, step, action):
    def hooked(run, usual=runs.Run.begin_step):
        usual(run)
        if run.progress.step == step:
            action(run)

    monkeypatch.setattr(runs.Run, "begin_step", hooked)


def interrupt(call, *argv, step=3):
    """Ctrl-C during that step. Returns what the call raised."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BaseException) as stop:
        at_step(patch, step, lambda run: signal.raise_signal(signal.SIGINT))
        call(*argv)
    assert stop.type is KeyboardInterrupt or stop.value.code == 130
    return stop.value


def assert_same_run(folder, other):
    assert Path(folder, "validate.csv").read_bytes() == Path(other, "validate.csv").read_bytes()
    logs = ([row | {"seconds": 0} for row in rows(f"{f}/log.csv")] for f in (folder, other))
    assert next(logs) == next(logs)


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scores_in(path):
    pairs = {row["VideoId"]: row["LabelConfidencePairs"].split() for row in rows(path)}
    return {
        id: dict(zip(map(int, p[::2]), map(float, p[1::2]), strict=True)) for id, p in pairs.items()
    }


def assert_same_scores(folder, other, name="validate.csv"):
    """To rounding, which may swap the last label: so one that is left out scores as the last."""
    ours, theirs = scores_in(Path(folder, name)), scores_in(Path(other, name))
    assert list(ours) == list(theirs)
    for a, b in zip(ours.values(), theirs.values(), strict=True):
        assert len(a) == len(b)
        for label in a | b:
            expected = pytest.approx(b.get(label, min(b.values())), 1e-4)
            assert a.get(label, min(a.values())) == expected


@pytest.fixture(autouse=True, scope="session")
def cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    data.synthesize(folder, shards=6, videos=13, frames=range(1, 25))
    return folder


@pytest.fixture(scope="session")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    command("--data", toy, *TINY, "--out", folder)
    return folder
