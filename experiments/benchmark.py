"""Time us and our peers side by side, and print the tables of docs/performance.md. For Linux.

python -m experiments.benchmark [--only SECTION...] [--data PATH] [--means PATH] [--audioset PATH]
"""

import argparse
import itertools
import os
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import data
import gap
import yt8m
from experiments.race import Contender, race
from experiments.trials import print_row
from plumbing.reading import shards

ON_CPU = not torch.cuda.is_available()  # a GPU has room for one contender at a time
QUICK = "--model bilstm --hidden 256 --layers 1 --epochs 6 --batch-size 256 --lr 0.006"
SCALES = 1200, 12_000  # shards
RAISED = {"MALLOC_MMAP_THRESHOLD_": str(4 << 30), "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
RATES = "| task | implementation | videos/s | range | ratio |\n|---|---|--:|--:|--:|"
TIMES = "| command | seconds | peak MB | GAP |\n|---|--:|--:|--:|"


def ids() -> Iterator[str]:
    """Four characters each, as in the 2018 release."""
    return map("".join, itertools.product(string.ascii_letters, repeat=4))


def write_copies(folder: Path, videos: list[yt8m.Video], count: int) -> list[str]:
    """`count` shards, each with these videos under new ids."""
    payloads = [yt8m.serialize_video(v._replace(id="####", release=2018)) for v in videos]
    folder.mkdir()
    names = ids()
    for shard in range(count):
        records = (payload.replace(b"####", next(names).encode(), 1) for payload in payloads)
        (folder / f"{shard:05}.tfrecord").write_bytes(b"".join(map(yt8m.wrap_record, records)))
    return [str(path) for path in shards.of_one_split(folder)]


def frame_shards(args: argparse.Namespace, scratch: Path, count: int) -> list[str]:
    """Some of --data, or synthetic shards of 256 videos as long as real ones."""
    if args.data:
        return [str(path) for path, _ in shards.find(args.data).values()][:count]
    data.synthesize(scratch, shards=1, videos=256, frames=range(160, 301))
    videos = list(yt8m.read_videos(scratch / "train0000.tfrecord"))
    return write_copies(scratch / "copies", videos, count)


def read(args: argparse.Namespace, scratch: Path) -> None:
    files = frame_shards(args, scratch, 20)
    ours = Contender("our loader", "contenders.our_reader")
    package = Contender("the `tfrecord` package", "contenders.package_reader")
    tf_data = Contender("`tf.data`", "tf_data.reader", python=args.tensorflow)
    peers = [tf_data, package] if args.tensorflow else [package]
    indexing = Contender("building our index", "contenders.our_index")
    print(RATES)
    race("cropped, one core", [ours, *peers, indexing], 5, cores=1, files=files)
    for kind, stride in ("cropped", 5), ("whole", 1):
        race(f"{kind}, `--workers 2`", [ours, package], 2, files=files, workers=2, stride=stride)


def step(args: argparse.Namespace, scratch: Path) -> None:
    files = frame_shards(args, scratch, 1)
    packed = Contender("packed `nn.LSTM`", "contenders.stock_passes", {"packed": True})
    lstms = [
        Contender("our `attention`", "contenders.our_passes", {"name": "attention"}),
        packed,
        packed._replace(title="packed, keeping freed memory", environment=RAISED),
        packed._replace(title="padded `nn.LSTM` (reads the padding)", options={"packed": False}),
        Contender("our `layernorm`", "contenders.our_passes", {"name": "layernorm"}),
    ]
    mlps = [
        Contender("given mean frames", "contenders.mlp_steps", {"on_means": True}),
        Contender("averaging the frames itself", "contenders.mlp_steps", {"on_means": False}),
    ]
    print(RATES)
    race(f"BiLSTM, 2 × {args.hidden}", lstms, 2, ON_CPU, files=files, hidden=args.hidden)
    race("a step of `mlp`", mlps, 5, ON_CPU, files=files)


def job(args: argparse.Namespace, scratch: Path) -> None:
    count, epochs = (2, 1) if ON_CPU else (48, 8)
    shared = {"files": frame_shards(args, scratch, count), "hidden": args.hidden, "epochs": epochs}
    ours = Contender("our `train.py`", "contenders.our_job")
    plain = Contender("`tfrecord` + packed `nn.LSTM`", "contenders.plain_job")
    raised = plain._replace(title="the same, keeping freed memory", environment=RAISED)
    print(RATES)
    race(f"training, 2 × {args.hidden}", [ours, plain, raised], 1, ON_CPU, **shared)


def command(title: str, *argv: object) -> None:
    """A row for one Python process, start-up included."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, argv)], stdout=subprocess.PIPE, text=True)
    scores = re.findall(r"GAP (\d\S+)", "".join(process.stdout or []))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed")
    seconds, megabytes = time.perf_counter() - began, usage.ru_maxrss >> 10
    print_row(title, f"{seconds:.1f}", f"{megabytes:,}", "".join(scores[-1:]))


def result(args: argparse.Namespace, scratch: Path) -> None:
    """From the command to a GAP, on real videos."""
    print(TIMES)
    for path, peer, quick in (args.means, "starter", "--epochs 3"), (args.audioset, "kong", QUICK):
        if not path:
            continue
        common = "--data", path, *["--float32"] * args.float32
        trials = quick, ""
        runs = [("train", *flags.split(), "--out", scratch / f"{peer} {flags}") for flags in trials]
        titles = [f"`train.py {flags}`" for flags in trials] + [f"`experiments.baselines {peer}`"]
        for title, argv in zip(titles, [*runs, ("experiments.baselines", peer)], strict=True):
            shutil.rmtree(scratch / "yt8m", ignore_errors=True)  # each pays for its own index
            command(title, "-m", *argv, *common)


def paper(args: argparse.Namespace, scratch: Path) -> None:
    """The paper's model on real clips."""
    if args.audioset:
        print(TIMES)
        argv = "--data", args.audioset, "--hidden", args.hidden, "--out", scratch / "run"
        command(f"`attention --hidden {args.hidden}` on AudioSet", "-m", "train", *argv)


def scale(_args: argparse.Namespace, scratch: Path) -> None:
    """Each interface on few and on many video-level shards."""
    mean = np.random.default_rng(0).standard_normal((1, 1152), np.float32)
    videos = 60 * [yt8m.Video("", [1, 2, 3], mean[:, :1024], mean[:, 1024:])]
    pairs = " ".join(f"{n} {p:.9g}" for n, p in enumerate(np.random.default_rng(0).random(20)))
    print(TIMES)
    command("`train.py --help`", "-m", "train", "--help")
    for count in SCALES:
        folder, file = scratch / str(count), scratch / "submission.csv"
        write_copies(folder, videos, count)
        rows = (f"{id},{pairs}\n" for id in itertools.islice(ids(), 60 * count))
        with file.open("w") as submission:  # row by row: a child's peak memory starts at ours
            submission.write(",".join(gap.SUBMISSION) + "\n")
            submission.writelines(rows)
        load = f"import data; batches = data.loader({str(folder)!r}); "
        small = "--classes=500", "--hidden=16", "--batch-size=512", "--epochs=1"
        training = "-m", "train", "--data", folder, *small, "--out", scratch / f"run{count}"
        command(f"**{count:,} shards, {60 * count:,} videos:** indexing", "-c", load)
        command("`data.loader`, one pass", "-c", load + "all(batches)")
        command("`train.py --classes 500 --hidden 16 --batch-size 512 --epochs 1`", *training)
        command("the same again, which only starts", *training)
        run = f"train.load_model({str(scratch / f'run{count}')!r})"
        predict = f"import train; train.predict_shards({run}, {str(folder)!r})"
        command("`train.predict_shards`", "-c", predict)
        command("`yt8m.py`", "-m", "yt8m", folder)
        command("`gap.py`", "-m", "gap", file, "--data", folder)


SECTIONS = {f.__name__: f for f in (read, step, job, result, paper, scale)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--data", nargs="+", help="frame-level 2018 shards; default: synthetic")
    parser.add_argument("--means", help="real video-level shards, for `result`")
    parser.add_argument("--audioset", help="AudioSet's folder, for `result` and `paper`")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="one that has it, for `read`")
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--float32", action="store_true", help="no mixed precision, for anyone")
    args = parser.parse_args()
    if args.float32:
        os.environ["FLOAT32"] = "1"
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch  # an index of its own, which starts empty
            SECTIONS[name](args, Path(scratch))
            print()


if __name__ == "__main__":
    main()
