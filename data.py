"""Videos to batches: the crop, the epoch's order and padding. Also the synthetic dataset."""

import atexit
import math
import os
import random
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

import index
import shards
import splits
import vocabulary
import yt8m
from index import Index
from machine import STOP_SIGNALS
from models import Settings
from plumbing import AnyPath, InputError
from yt8m import AUDIO, RGB, Video

# Section 4.2: keep one frame in `stride`, which is 5. Only the start is random.


def random_crops(T: int, draw: int, stride: int, count: int = 1) -> list[slice]:
    """`count` crops of T frames. The random number `draw` picks the first start; others follow.

    For T = 12 and draw = 3, the crop is frames 3 and 8.
    """
    starts = min(stride, T)  # never past the last frame
    return [slice((draw + k) % starts, T, stride) for k in range(count)]


def fixed_crop(frames: Tensor, lengths: Tensor, start: int, stride: int) -> tuple[Tensor, Tensor]:
    """The same crop of a padded batch, to predict. A length is 0 if it ends before `start`."""
    return frames[:, start::stride], (lengths - start + stride - 1) // stride


# An epoch is a plan: one row for each video, holding its number in the index and its draw.


def plan_epoch(videos: Index, seed: int, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([seed, epoch])
    order = shuffled(videos, rng)
    draws = rng.integers(2**31, size=len(videos))
    return np.column_stack([order, draws])


def plan_in_order(videos: Index) -> np.ndarray:
    """For prediction: the videos as they are stored, and any crop from frame 0."""
    return np.column_stack([np.arange(len(videos)), np.zeros(len(videos), int)])


def shuffled(videos: Index, rng: np.random.Generator) -> np.ndarray:
    """Above 1 GiB, runs of eight neighbours move together, so that a disk seldom has to seek."""
    together = 8 if videos.rows["size"].sum() > 1 << 30 else 1
    runs = (np.arange(len(videos)) + rng.integers(together)) // together  # each video's run
    places = rng.permutation(runs[-1] + 1)  # each run's place in the epoch
    return np.argsort(places[runs], kind="stable")


class Batch(NamedTuple):
    ids: list[str]
    frames: Tensor  # (B, T, 1152) as stored: visual, then audio, padded with zeros
    lengths: Tensor  # (B,)
    labels: Tensor  # (B, classes) bool


@dataclass
class Videos(Dataset[Batch | InputError]):
    """Some rows of a plan -> their batch."""

    index: Index
    classes: int
    stride: int = 1  # 1 keeps every frame
    crops: int = 1  # of each video
    labelled: bool = True  # False ignores the labels, which the extractor makes users invent

    def __getitem__(self, plan: np.ndarray) -> Batch | InputError:
        try:
            return self.batch(numbers=plan[:, 0], draws=plan[:, 1].tolist())
        except InputError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def batch(self, numbers: np.ndarray, draws: list[int]) -> Batch:
        # The index knows each video's length, so the batch can be laid out before any is read.
        whole = self.index.rows["frames"][numbers].tolist()
        crops = [
            random_crops(T, draw, self.stride, self.crops)
            for T, draw in zip(whole, draws, strict=True)
        ]
        lengths = [len(range(crop.start, crop.stop, crop.step)) for crop in chain(*crops)]
        padded = zero_frames(len(lengths), max(lengths), self.index.shards[0].level)
        frames = padded.numpy()  # the same memory
        labels = np.zeros((len(lengths), self.classes), bool)
        ids: list[str] = []
        for video, its_crops in zip(self.index.read(numbers), crops, strict=True):
            for crop in its_crops:
                row = len(ids)
                frames[row, : lengths[row], :RGB] = video.rgb[crop]
                frames[row, : lengths[row], RGB:] = video.audio[crop]
                for label in video.labels if self.labelled else []:
                    labels[row, label] = True
                ids.append(video.id)
        return Batch(ids, padded, torch.tensor(lengths), torch.from_numpy(labels))


USUAL_FRAMES = 400  # above the 300 of the dataset's longest videos


class Loader:
    """Cuts a plan into steps, and reads this process's slice of each."""

    def __init__(
        self,
        videos: Videos,
        batch_size: int,  # for each process
        workers: int = 0,
        pin_memory: bool = False,
        rank: int = 0,  # this process, of `world` under torchrun
        world: int = 1,
    ) -> None:
        self.videos, self.rank, self.world = videos, rank, world
        self.step_size = math.ceil(batch_size / videos.crops) * world
        self.slices: list[np.ndarray] = []  # refilled for each plan, so that the workers live on
        self.batches = DataLoader(
            videos,
            batch_size=None,
            sampler=self.slices,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
            collate_fn=hand_over,
            worker_init_fn=start_worker,
        )

    def read(self, plan: np.ndarray) -> Iterator[tuple[int, Batch]]:
        """For each step: how many videos all the processes take, and our batch."""
        steps = list(self.steps(plan))
        self.slices[:] = [self.our_slice(step) for step in steps]
        for step, batch in zip(steps, self.batches, strict=True):
            if isinstance(batch, InputError):
                raise batch
            yield len(step), batch

    def steps(self, plan: np.ndarray) -> Iterator[np.ndarray]:
        """`step_size` videos each, or fewer if a very long one would pad them out of memory."""
        lengths = self.videos.index.rows["frames"][plan[:, 0]] // self.videos.stride
        start = 0
        while start < len(plan):
            longest = np.maximum.accumulate(lengths[start : start + self.step_size])
            padded = longest * np.arange(1, len(longest) + 1)  # frames, after each further video
            count = max(self.world, int((padded <= USUAL_FRAMES * self.step_size).sum()))
            yield plan[start : start + count]
            start += count

    def our_slice(self, step: np.ndarray) -> np.ndarray:
        """Every process must step: if an epoch's end leaves one no video, it repeats the first."""
        ours = np.array_split(step, self.world)[self.rank]
        return ours if len(ours) else step[:1]


def loader(
    files: shards.Paths,
    batch_size: int = 128,
    crop: bool = True,
    workers: int = 0,
    classes: int | None = None,
    seed: int | None = None,
    stride: int = Settings.stride,
) -> Iterator[Batch]:
    """For use from Python: one shuffled pass over some shards. Without a seed, each is new."""
    found = index.build(list(shards.find(files)))
    splits.check_alike(found.shards)
    release = next((shard.release for shard in found.shards if shard.release), 2017)
    classes = classes or yt8m.CLASSES[release]
    vocabulary.check_range(found, classes)
    videos = Videos(found, classes, stride if crop else 1)
    plan = plan_epoch(found, random.getrandbits(31) if seed is None else seed, 0)
    return (batch for _, batch in Loader(videos, batch_size, workers).read(plan))


# The synthetic dataset, for the demo and the tests.

SYNTHETIC_CLASSES = 100


def synthetic_video(id: str, frames: range, topics: np.ndarray, seed: list[int]) -> Video:
    """Noise, a backdrop, and up to four topics that each show for a stretch of their own."""
    rng = np.random.default_rng(seed)
    T = rng.choice(frames)
    features = 0.8 * rng.standard_normal((T, RGB + AUDIO), np.float32)
    features += 0.5 * rng.standard_normal(RGB + AUDIO, np.float32)
    odds = 1 / np.arange(2, len(topics) + 2)  # as in the dataset, most topics are rare
    labels = rng.choice(len(topics), rng.integers(1, 5), replace=False, p=odds / odds.sum())
    for label in labels:
        length = math.ceil(T * rng.uniform(0.2, 0.7))
        start = rng.integers(T - length + 1)
        features[start : start + length] += topics[label]
    stored = yt8m.quantize(features)
    return Video(id, labels.tolist(), stored[:, :RGB], stored[:, RGB:])


def synthesize(
    folder: AnyPath, shards: int = 10, videos: int = 250, frames: range = range(30, 91)
) -> None:
    """Write `shards` training shards, a fifth as many for validation, and one without labels."""
    topics = np.random.default_rng(0).standard_normal((SYNTHETIC_CLASSES, RGB + AUDIO), np.float32)
    topics[:, :RGB] *= 0.3  # there are eight times as many visual features
    topics[:, RGB:] *= 0.3 * 8**0.5
    topics[1::4, RGB:] = topics[3::4, :RGB] = 0  # a quarter are only seen, a quarter only heard
    counts = {"train": shards, "validate": math.ceil(shards / 5), "test": 1}
    for s, (split, count) in enumerate(counts.items()):
        for n in range(count):
            ids = enumerate(f"{split}-{n}-{v}" for v in range(videos))
            made = (synthetic_video(id, frames, topics, [1 + s, n, v]) for v, id in ids)
            hidden = (video._replace(labels=[]) if split == "test" else video for video in made)
            yt8m.write_videos(Path(folder, f"{split}{n:04}.tfrecord"), hidden)


# Looking after the worker processes.


def zero_frames(B: int, T: int, level: str) -> Tensor:
    """In a worker, `default_collate` makes them in shared memory, which spares a copy."""
    one = torch.zeros(
        T, RGB + AUDIO, dtype=torch.uint8 if level == "frame-level" else torch.float32
    )
    try:
        return default_collate([one] * B)
    except RuntimeError as error:
        raise out_of_memory(error) from None


def hand_over(batch: Any) -> Any:
    """The rest goes to shared memory here: left to the queue, a failure would hang the run."""
    if get_worker_info() and isinstance(batch, Batch):
        try:
            batch.lengths.share_memory_()
            batch.labels.share_memory_()
        except RuntimeError as error:
            return out_of_memory(error)
    return batch


def out_of_memory(error: RuntimeError) -> InputError:
    fix = "enlarge /dev/shm (docker --shm-size), or use --workers 0"
    return InputError(f"{error}; {fix if get_worker_info() else 'lower --batch-size'}")


def start_worker(_number: int) -> None:
    """A worker killed by a signal would make PyTorch raise in the middle of a training step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    atexit.register(finish_sending)


def finish_sending() -> None:
    """A spawned worker aborts if it exits while its queue's thread is still handling a tensor."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(timeout=2)
