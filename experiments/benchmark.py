"""Time us and our peers side by side, and print the tables of docs/performance.md. For Linux.

python -m experiments.benchmark [--data PATH] [--only SECTION...]
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

import data
import gap
import yt8m
from machine import Machine

RAISED = {"MALLOC_MMAP_THRESHOLD_": str(4 << 30), "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def race(work: str, names: dict[str, str], files: list[str], rounds: int) -> None:
    """The processes take turns, so that a busy minute slows them all. The first one is ours."""
    rates: dict[str, list[float]] = {title: [] for title in names}
    with ExitStack() as stack:
        processes = {}
        for title, name in names.items():
            argv = [sys.executable, "-m", "experiments.contenders", name, *files]
            env = os.environ | (RAISED if "thresholds" in title else {})
            process = subprocess.Popen(
                argv, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
            )
            processes[title] = stack.enter_context(process)
        for _ in range(1 + rounds):  # the first round warms up
            for title, process in processes.items():
                assert process.stdin and process.stdout
                process.stdin.write(b"\n")
                rates[title].append(float(process.stdout.readline()))
    ours = statistics.median(next(iter(rates.values()))[1:])
    for title, (_, *timed) in rates.items():
        rate, digits = statistics.median(timed), int(max(timed) < 200)
        spread = f"{min(timed):,.{digits}f} to {max(timed):,.{digits}f}"
        print_row(work, title, f"{rate:,.{digits}f}", spread, f"{ours / rate:.2f}")
        work = ""


def race_steps(precision: str, files: list[str], rounds: int) -> None:
    names = {
        "our `attention`": "attention",
        "packed `nn.LSTM`": "packed",
        "packed `nn.LSTM`, malloc thresholds raised": "packed",
        "padded `nn.LSTM` (wrong going backward)": "padded",
        "its matrix products alone": "products",
        "our `layernorm`": "layernorm",
    }
    here = Machine(float32=precision == "float32")
    work = f"model step, {here.device.type}, {str(here.dtype).removeprefix('torch.')}"
    race(work, {title: f"{precision} {name}" for title, name in names.items()}, files, rounds)


MODEL_SHARE = """
import time
began, inside = time.perf_counter(), []
import train
def timed(function):
    def call(*args):
        start = time.perf_counter()
        result = function(*args)
        result.sum().item()  # wait for a GPU
        inside.append(time.perf_counter() - start)
        return result
    return call
train.train_step, train.average_crops = timed(train.train_step), timed(train.average_crops)
train.main()
print(f"{sum(inside) / (time.perf_counter() - began):.0%} in the model")
"""


def command(title: str, videos: int, *argv: object) -> None:
    """One table row for one Python process, start-up included."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, argv)], stdout=subprocess.PIPE, text=True)
    last = "".join(list(process.stdout or [])[-1:]).strip()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"{title} failed")
    title += f" ({last})" * last.endswith("in the model")
    amount, rate = (f"{videos:,}", f"{videos / seconds:,.0f}") if videos else ("", "")
    print_row(title, amount, f"{seconds:.1f}", rate, f"{usage.ru_maxrss >> 10:,}")


def count(files: list[str]) -> int:
    return sum(1 for file in files for _ in yt8m.read_records(file))


def write_means(folder: Path, shards: int) -> Iterator[str]:
    """Video-level shards of 200 videos, all one record under new ids. Yields the ids."""
    mean = np.random.default_rng(0).standard_normal((1, 1152), np.float32)
    template = yt8m.Video("#" * 7, [1, 2, 3], mean[:, :1024], mean[:, 1024:], release=2018)
    payload = yt8m.serialize_video(template)
    folder.mkdir()
    for shard in range(shards):
        ids = [f"{shard:04}{n:03}" for n in range(200)]
        records = (yt8m.wrap_record(payload.replace(b"#" * 7, id.encode())) for id in ids)
        (folder / f"{shard:04}.tfrecord").write_bytes(b"".join(records))
        yield from ids


def time_frame_commands(files: list[str], paths: list[Path], scratch: Path) -> None:
    fit = "-c", MODEL_SHARE, "--classes=3862", "--epochs=1", "--data"
    run, one = scratch / "attention", files[:1]
    command(
        "`attention`, one epoch, validation and CSV files", count(files), *fit, *paths, "--out", run
    )
    scored = [str(path) for path in paths if yt8m.split_of(path) in ("validate", "test")]
    predict = "--data", *scored, "--predict", run, "--out", scratch / "predicted"
    command("`--predict`, five crops", count(scored), "-c", MODEL_SHARE, *predict)
    prototype = *one, "--model=prototype", "--out", scratch / "prototype"
    command("`prototype`, one epoch", count(one), *fit, *prototype)
    mlp = *files, "--model=mlp", "--out", scratch / "mlp"
    command("`mlp` on frames, one epoch", count(files), *fit, *mlp)
    command("`yt8m.py` on frames", count(files), "-m", "yt8m", *files)


def time_video_commands(scratch: Path) -> None:
    command("`train.py --help`", 0, "-m", "train", "--help")
    for shards in 1, 350, 3500:
        folder, file = scratch / f"means{shards}", scratch / "submission.csv"
        ids = list(write_means(folder, shards))
        pairs = " ".join(f"{n} {p:.9g}" for n, p in enumerate(np.random.default_rng(0).random(20)))
        with file.open("w") as rows:
            rows.write(",".join(gap.HEADER) + "\n")
            rows.writelines(f"{id},{pairs}\n" for id in ids)
        command(f"`yt8m.py`, video-level shards: {shards:,}", len(ids), "-m", "yt8m", folder)
        command("`gap.py` on their submission", len(ids), "-m", "gap", file, "--data", folder)
        load = f"import data; all(data.loader({str(folder)!r}, crop=False))"
        command("`data.loader` on them, imported", len(ids), "-c", load)
        variants = {"`mlp --hidden 16 --batch-size 512`": ["--hidden=16", "--batch-size=512"]}
        if shards == 350:
            variants |= {"`mlp`": [], "`mlp --head moe`": ["--head=moe"]}
        for n, (title, extra) in enumerate(variants.items()):
            argv = "--data", folder, "--epochs=1", *extra, "--out", scratch / f"run{shards}-{n}"
            command(f"{title}, one epoch", len(ids), "-c", MODEL_SHARE, *argv)


def main() -> None:
    sections = ["read", "mixed", "float32", "gap", "job", "frames", "videos"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", help="frame-level 2018 shards; default: synthetic")
    parser.add_argument("--only", nargs="+", choices=sections)
    args, cuda = parser.parse_args(), torch.cuda.is_available()
    only = args.only or [section for section in sections if section != "job" or cuda]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if not args.data:  # as long as real videos
            data.synthesize(scratch / "frames", 200 if cuda else 10, 256, range(160, 301))
        paths = yt8m.find_shards(args.data or scratch / "frames")
        files = [str(path) for path in paths if yt8m.split_of(path) == "train"]

        print("| work | who | videos/s | range | ours ÷ this |\n|---|---|--:|--:|--:|")
        if "read" in only:
            readers = {"our loader": "read ours", "the `tfrecord` package": "read tfrecord"}
            if importlib.util.find_spec("tensorflow"):
                readers["`tf.data`"] = "read tf.data"
            race("shards to batches, one core", readers, files[:20], rounds=5)
        if "mixed" in only and Machine().dtype != torch.float32:
            race_steps("mixed", files[:1], rounds=5)
        if "float32" in only:
            race_steps("float32", files[:1], rounds=3)
        if "gap" in only:
            scorers = {"our `gap.gap`": "gap ours", "top 20s into a heap": "gap heap"}
            race("GAP, 100,000 × 4716", scorers, [], rounds=3)
        if "job" in only:
            jobs = {"our `train.py`": "job ours", "`tfrecord` + packed `nn.LSTM`": "job plain"}
            race("three epochs", jobs, files, rounds=1)

        if "frames" in only or "videos" in only:
            print("\n| command | videos | seconds | videos/s | peak MB |\n|---|--:|--:|--:|--:|")
        if "frames" in only:
            time_frame_commands(files, paths, scratch)
        if "videos" in only:
            time_video_commands(scratch)


if __name__ == "__main__":
    main()
