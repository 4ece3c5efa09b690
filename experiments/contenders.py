"""Us and our peers, for benchmark.py. Each runs in its own process and times one round at a time.

Imports are local because TensorFlow and the tfrecord package cannot share a process.
"""

import heapq
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

BATCH, BUFFER, CLASSES = 128, 1024, 3862
Round = Callable[[], int]  # does some work, and returns the number of videos


# Shards to shuffled, cropped, padded uint8 batches, on one core.


def our_reader(files: list[str]) -> Round:
    import data

    return lambda: sum(len(batch.ids) for batch in data.loader(files, BATCH, classes=CLASSES))


def tf_data_reader(files: list[str]) -> Round:
    """Crops before it decodes, and pads and builds labels a batch at a time."""
    import tensorflow as tf

    context = {"id": tf.io.FixedLenFeature([], tf.string), "labels": tf.io.VarLenFeature(tf.int64)}
    lists = {name: tf.io.FixedLenSequenceFeature([], tf.string) for name in ("rgb", "audio")}

    def crop(record: Any) -> Any:
        about, frames = tf.io.parse_single_sequence_example(record, context, lists)
        start = tf.random.uniform([], 0, 5, tf.int32)
        kept = tf.concat([tf.io.decode_raw(frames[name][start::5], tf.uint8) for name in lists], 1)
        return about["id"], kept, tf.shape(kept)[0], about["labels"].values + 1  # 0 will be padding

    def multi_hot(ids: Any, frames: Any, lengths: Any, labels: Any) -> Any:
        marks = tf.math.bincount(labels, minlength=CLASSES + 1, axis=-1, binary_output=True)
        return ids, frames, lengths, marks[:, 1:]

    clips = tf.data.TFRecordDataset(files).map(crop).shuffle(BUFFER)
    batches = clips.padded_batch(BATCH, ([], [None, 1152], [], [None])).map(multi_hot)
    return lambda: sum(len(batch[0]) for batch in batches)


def tfrecord_batches(files: list[str], workers: int = 0, pin: bool = False) -> Any:
    """The tfrecord package's dataset, which checks no CRC. Each worker gets its own shards."""
    import torch
    from tfrecord.iterator_utils import shuffle_iterator
    from tfrecord.torch.dataset import TFRecordDataset

    def crop(record: Any) -> Any:
        (about, lists), start = record, random.randrange(5)
        parts = [
            np.frombuffer(b"".join(lists[name][start::5]), np.uint8).reshape(-1, width)
            for name, width in (("rgb", 1024), ("audio", 128))
        ]
        return torch.from_numpy(np.concatenate(parts, 1)), about["labels"]

    def collate(clips: list[Any]) -> Any:
        frames, labels = [clip[0] for clip in clips], np.zeros((len(clips), CLASSES), bool)
        for row, clip in enumerate(clips):
            labels[row, clip[1]] = True
        padded = torch.nn.utils.rnn.pad_sequence(frames, batch_first=True)
        return padded, torch.tensor([len(f) for f in frames]), torch.from_numpy(labels)

    class Shards(torch.utils.data.IterableDataset[Any]):
        def __iter__(self) -> Iterator[Any]:
            info = torch.utils.data.get_worker_info()
            keys = {"description": ["id", "labels"], "sequence_description": ["rgb", "audio"]}
            ours = files[info.id :: info.num_workers] if info else files
            shards = (TFRecordDataset(file, None, transform=crop, **keys) for file in ours)
            return shuffle_iterator((clip for shard in shards for clip in shard), BUFFER)

    options: dict[str, Any] = {"num_workers": workers, "collate_fn": collate, "pin_memory": pin}
    return torch.utils.data.DataLoader(Shards(), BATCH, **options)


def tfrecord_reader(files: list[str]) -> Round:
    return lambda: sum(len(batch[0]) for batch in tfrecord_batches(files))


# The model at full size, forward and backward.


def stock_model(packed: bool) -> Any:
    """nn.LSTM with its final states for a descriptor, which costs less than three points."""
    import torch
    from torch import nn

    class Stock(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lstm = nn.LSTM(1152, 1024, 2, batch_first=True, bidirectional=True)
            self.head = nn.Linear(2048, CLASSES)

        def forward(self, frames: Any, lengths: Any) -> Any:
            x: Any = nn.functional.normalize(frames * (4 / 255) + (4 / 512 - 2), dim=2)
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            if packed:
                x = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
            return self.head(torch.cat(list(self.lstm(x)[1][0][-2:]), 1)).float()

    return Stock()


def matrix_products(lengths: Any, here: Any) -> Callable[[], None]:
    """Only the products that a 2 x 1024 BiLSTM needs, without padding, into ready memory."""
    import torch

    sizes, N = [int((lengths > t).sum()) for t in range(lengths.max())], int(lengths.sum())
    new = partial(torch.randn, dtype=here.dtype, device=here.device)
    gates, h, U, products = new(N, 4096), new(N, 1024), new(4096, 1024), []
    for width in 1152, 2048:
        x, W = new(N, width), new(4096, width)
        products += [(x, W.T), (gates.T, x), (gates.T, h)] + [(gates, W)] * (width == 2048)
        products += [pair for n in sizes for pair in ((h[:n], U.T), (gates[:n], U))]
    outputs = [a @ b for a, b in products]

    def multiply() -> None:
        for (a, b), out in 2 * list(zip(products, outputs, strict=True)):  # both directions
            torch.mm(a, b, out=out)

    return multiply


def step(name: str, float32: bool, files: list[str]) -> Round:
    import torch

    import data
    import models
    from machine import Machine

    here, batches = Machine(float32=float32), data.loader(files, BATCH, classes=CLASSES, seed=0)
    batch = next(batches)
    frames, labels = batch.frames.to(here.device), batch.labels.to(here.device).float()

    def forward_and_backward() -> None:
        with here.autocast():
            logits = model(frames, batch.lengths)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        model.zero_grad()

    work: Callable[[], None] = forward_and_backward
    if name == "products":
        work = matrix_products(batch.lengths, here)
    elif name in models.MODELS:
        model = models.build(name, CLASSES).to(here.device)
    else:
        model = stock_model(name == "packed").to(here.device)

    def steps() -> int:
        repeats = 20 if here.cuda else 1
        for _ in range(repeats):
            work()
        if here.cuda:
            torch.cuda.synchronize()
        return repeats * BATCH

    return steps


# GAP over 100,000 videos and 4716 classes.


def heap_gap(scores: np.ndarray, labels: np.ndarray) -> float:
    """The starter code's method: each video's top 20 go onto a heap, which is then walked."""
    heap: list[tuple[float, bool]] = []
    for row, truth in zip(scores, labels, strict=True):
        for label in np.argpartition(row, -20)[-20:]:
            heapq.heappush(heap, (row[label], truth[label]))
    total, right = 0.0, 0
    for seen, (_, hit) in enumerate(sorted(heap, key=lambda pair: -pair[0]), 1):
        if hit:
            right += 1
            total += right / seen
    return total / np.count_nonzero(labels)


def scorer(ours: bool, _files: list[str]) -> Round:
    import gap

    rng, N = np.random.default_rng(0), 100_000
    scores, labels = rng.random((N, 4716), np.float32), np.zeros((N, 4716), bool)
    true = np.arange(N)[:, None], rng.integers(4716, size=(N, 3))
    labels[true], scores[true] = True, rng.uniform(0.99, 1.01, (N, 3))
    return lambda: N * ((gap.gap if ours else heap_gap)(scores, labels) > 0)


# Whole training jobs, from building the model to saving it.

EPOCHS = 3


def our_job(files: list[str]) -> Round:
    import runs
    import train

    def job() -> int:
        with tempfile.TemporaryDirectory() as out:
            train.main(
                ["--data", *files, f"--classes={CLASSES}", f"--epochs={EPOCHS}", "--out", out]
            )
            return int(runs.read_checkpoint(Path(out))["progress"]["videos"])

    return job


def plain_job(files: list[str]) -> Round:
    import torch

    from machine import Machine

    def job() -> int:
        here, videos = Machine(), 0
        model = stock_model(packed=True).to(here.device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(enabled=here.cuda)
        for _ in range(EPOCHS):
            for frames, lengths, labels in tfrecord_batches(files, here.workers, here.cuda):
                with here.autocast():
                    logits = model(frames.to(here.device, non_blocking=True), lengths)
                truth = labels.to(here.device, non_blocking=True).float()
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth)
                scaler.scale(loss * CLASSES).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                videos += len(frames)
            with tempfile.TemporaryFile() as file:
                torch.save([model.state_dict(), optimizer.state_dict()], file)
        return videos

    return job


CONTENDERS: dict[str, Callable[[list[str]], Round]] = {
    "read ours": our_reader,
    "read tf.data": tf_data_reader,
    "read tfrecord": tfrecord_reader,
    "gap ours": partial(scorer, True),
    "gap heap": partial(scorer, False),
    "job ours": our_job,
    "job plain": plain_job,
}
CONTENDERS |= {
    f"{precision} {name}": partial(step, name, precision == "float32")
    for precision in ("mixed", "float32")
    for name in ("attention", "layernorm", "packed", "padded", "products")
}

if __name__ == "__main__":
    name, *files = sys.argv[1:]
    if name.startswith("read"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    answers, sys.stdout = sys.stdout, sys.stderr
    one_round = CONTENDERS[name](files)
    for _ in sys.stdin:  # a line asks for a round
        began = time.perf_counter()
        print(one_round() / (time.perf_counter() - began), file=answers, flush=True)
