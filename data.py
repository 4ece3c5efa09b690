"""Videos to batches: the crop, the epoch's order and padding. Also the synthetic dataset."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import yt8m
from plumbing.reading import splits
from plumbing.reading.classes import for_reading
from plumbing.reading.index import Index
from plumbing.reading.shards import Paths
from plumbing.reading.workers import Workers, empty
from yt8m import AUDIO, RGB, AnyPath, Video, check_range

# Section 4.2: keep one frame in `stride`, which is 5. Only the start is random.


def random_crops(T: int, draw: int, stride: int, count: int = 1) -> list[slice]:
    """`count` crops of T frames. The first starts at draw % stride, the next a frame later.

    `draw` is any random number. For T = 12 and draw = 73, the crop is frames 3 and 8.
    """
    starts = min(stride, T)  # never past the last frame
    return [slice((draw + k) % starts, T, stride) for k in range(count)]


# An `Index` lists the videos of a split: where each lies on the disk, and its number of frames.
# An epoch is a plan: one row for each video, holding its number in the index and its draw.


def plan_epoch(videos: Index, seed: int, epoch: int) -> np.ndarray:
    rng = np.random.default_rng([seed, epoch])
    order = shuffled(videos, rng)
    draws = rng.integers(2**31, size=len(videos))
    return np.column_stack([order, draws])


def plan_in_order(videos: Index) -> np.ndarray:
    """For prediction: the videos in the order in which they are stored, each with a draw of 0."""
    return np.column_stack([np.arange(len(videos)), np.zeros(len(videos), int)])


def shuffled(videos: Index, rng: np.random.Generator) -> np.ndarray:
    """Above 1 GiB, runs of eight neighbours move together, so that a disk seldom has to seek."""
    together = 8 if videos.rows["size"].sum() > 1 << 30 else 1
    runs = (np.arange(len(videos)) + rng.integers(together)) // together  # each video's run
    places = rng.permutation(runs[-1] + 1)  # each run's place in the epoch
    return np.argsort(places[runs], kind="stable")


USUAL_FRAMES = 400  # above the 300 of the dataset's longest videos


class Batch(NamedTuple):
    ids: list[str]
    frames: Tensor  # (B, T, 1152) as stored: visual, then audio, padded with zeros
    lengths: Tensor  # (B,)
    labels: Tensor  # (B, classes) bool


@dataclass
class Videos:
    """Some videos, and how to make batches of them."""

    index: Index
    classes: int
    stride: int = 1  # 1 keeps every frame
    crops: int = 1  # of each video
    training: bool = False  # prediction reads through `batch` too, so augment only if this is on
    labelled: bool = True  # False ignores the labels, which the extractor makes users invent

    def batch(self, plan: np.ndarray) -> Batch:
        """Read the videos in some rows of a plan. Each crop becomes a row of the batch."""
        numbers, draws = plan.T
        B = len(plan) * self.crops
        T = math.ceil(self.index.rows["frames"][numbers].max() / self.stride)
        dtype = torch.uint8 if self.index.shards[0].level == "frame-level" else torch.float32
        padded = empty(B, T, RGB + AUDIO, dtype=dtype)
        frames, labels = padded.numpy(), np.zeros((B, self.classes), bool)  # numpy is quicker here
        ids, lengths = list[str](), list[int]()
        for video, draw in zip(self.index.read(numbers), draws.tolist(), strict=True):
            for crop in random_crops(len(video.rgb), draw, self.stride, self.crops):
                row, rgb, audio = len(ids), video.rgb[crop], video.audio[crop]
                frames[row, : len(rgb), :RGB] = rgb
                frames[row, : len(rgb), RGB:] = audio
                frames[row, len(rgb) :] = 0
                for label in video.labels if self.labelled else []:
                    labels[row, label] = True
                ids.append(video.id)
                lengths.append(len(rgb))
        return Batch(ids, padded, torch.tensor(lengths), torch.from_numpy(labels))

    def steps(self, plan: np.ndarray, size: int, at_least: int = 1) -> Iterator[np.ndarray]:
        """Cut a plan into even steps of up to `size` videos, so that no tiny batch is left over."""
        lengths = self.index.rows["frames"][plan[:, 0]] // self.stride
        start = 0
        while left := len(plan[start:]):
            count = math.ceil(left / math.ceil(left / size))
            # A very long video would pad the others out of memory, so it gets fewer companions.
            padded = np.maximum.accumulate(lengths[start : start + count]) * np.arange(1, count + 1)
            count = max(at_least, int((padded <= USUAL_FRAMES * size).sum()))
            yield plan[start : start + count]
            start += count


# For a training loop of your own.


@dataclass
class loader:
    """Shuffled batches of one split's shards. Each `for` loop over them is a new epoch."""

    files: Paths
    batch_size: int = 128
    crop: bool = True
    workers: int = 0
    classes: int | None = None
    seed: int | None = None
    stride: int = 5

    def __post_init__(self) -> None:
        check_range("batch_size", self.batch_size, 1)
        check_range("stride", self.stride, 1)
        index = splits.one_split(self.files, self.workers)
        classes = for_reading(index, self.classes, otherwise=yt8m.CLASSES[2017])
        self.videos = Videos(index, classes, self.stride if self.crop else 1, training=True)
        self.own_seed = secrets.randbits(31) if self.seed is None else self.seed
        self.epoch = 0

    def __iter__(self) -> Iterator[Batch]:
        plan = plan_epoch(self.videos.index, self.own_seed, self.epoch)
        self.epoch += 1
        steps = self.videos.steps(plan, self.batch_size)
        return Workers(self.videos.batch, self.workers).map(steps)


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
