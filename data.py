"""Videos to batches: crop, shuffle, pad and share out. Also the synthetic dataset."""

import atexit
import math
import os
import random
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import splits
import yt8m
from plumbing import AnyPath, InputError
from yt8m import AUDIO, RGB

STRIDE = 5  # Section 4.2: keep one frame in five
BUFFER_BYTES = 256 << 20  # a worker's shuffle buffer: 5,000 cropped videos, about five shards
GROUP_BYTES = 8 << 30  # shards are shuffled in groups; a resumed run rereads only the open ones
USUAL_FRAMES = 400  # longer videos get smaller batches, so that one of them cannot exhaust memory


class Clip(NamedTuple):
    id: str
    labels: Sequence[int]
    frames: np.ndarray  # (T, 1152)
    size: float  # the bytes of its shard that it accounts for


class Batch(NamedTuple):
    ids: list[str]
    frames: Tensor  # (B, T, 1152) as stored, padded with zeros
    lengths: Tensor  # (B,)
    labels: Tensor  # (B, classes) bool
    size: float = 0  # bytes of shards: how far it takes us through an epoch
    group: int = 0  # the group of shards that it came from
    last: bool = False  # whether it ends that group


def random_crops(video: yt8m.Video, count: int, rng: random.Random) -> list[slice]:
    """Section 4.2: one frame in five. Only the start is random, and it is never past the end."""
    starts = range(min(STRIDE, len(video.rgb)))
    return [slice(start, None, STRIDE) for start in rng.sample(starts, min(count, len(starts)))]


def fixed_crop(frames: Tensor, lengths: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """One crop of a padded batch, for prediction. A video that ends before it gets length 0."""
    return frames[:, start::STRIDE], (lengths - start + STRIDE - 1) // STRIDE


def shuffled(clips: Iterable[Clip], rng: random.Random) -> Iterator[Clip]:
    """Fill a buffer; from then on, let out clips at random to make room for each new one."""
    buffer, held = [], 0
    for clip in clips:
        buffer.append(clip)
        held += clip.frames.nbytes
        while held > BUFFER_BYTES:
            chosen = rng.randrange(len(buffer))
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            held -= buffer[-1].frames.nbytes
            yield buffer.pop()
    rng.shuffle(buffer)
    while buffer:
        yield buffer.pop()


def batched(clips: Iterable[Clip], batch_size: int) -> Iterator[tuple[list[Clip], bool]]:
    """Lists of clips, each with whether it is the last."""
    batch: list[Clip] = []
    longest = 0
    for clip in clips:
        longest = max(longest, len(clip.frames))
        if batch and (len(batch) + 1) * max(longest, USUAL_FRAMES) > batch_size * USUAL_FRAMES:
            yield batch, False
            batch, longest = [], len(clip.frames)
        batch.append(clip)
    yield batch, True


def pad(clips: list[Clip], classes: int) -> Batch:
    lengths = [len(clip.frames) for clip in clips]
    frames = np.empty((len(clips), max(lengths), RGB + AUDIO), clips[0].frames.dtype)
    labels = np.zeros((len(clips), classes), bool)
    for row, (clip, length) in enumerate(zip(clips, lengths, strict=True)):
        frames[row, :length], frames[row, length:] = clip.frames, 0
        for label in clip.labels:
            labels[row, label] = True
    ids, size = [clip.id for clip in clips], sum(clip.size for clip in clips)
    return Batch(
        ids, torch.from_numpy(frames), torch.tensor(lengths), torch.from_numpy(labels), size
    )


def nothing(classes: int) -> Batch:
    """A batch of no videos that a model can still be run on."""
    return pad([Clip("", [], np.zeros((1, RGB + AUDIO), np.uint8), 0)], classes)._replace(ids=[])


def new_epoch(files: Sequence[Path], readers: int) -> tuple[list[int], list[bool]]:
    """For each group of shards: no batches taken, and not finished. Readers get equally many."""
    rounds = math.ceil(sum(map(os.path.getsize, files)) / GROUP_BYTES / readers)
    groups = min(len(files), max(1, rounds) * readers)
    return [0] * groups, [False] * groups


@dataclass
class Epoch(IterableDataset[Batch | InputError]):
    """One pass over the shards. The seed fixes every group's batches, whoever reads the group."""

    files: list[Path]
    classes: int
    taken: list[int]  # batches of each group to skip, when resuming
    finished: list[bool]  # groups to skip unread
    batch_size: int = 128
    crops: int = 0  # of each video; 0 keeps all frames
    seed: str = ""  # without one, the videos keep their order
    labelled: bool = True  # False ignores the labels, which the extractor makes users invent
    rank: int = 0  # this process, of `world` under torchrun
    world: int = 1

    def __iter__(self) -> Iterator[Batch | InputError]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        readers = self.world * workers
        # DataLoader asks its workers in turn, from worker 0. So that a resumed run keeps the
        # order, worker 0 stands in for the reader whose turn it was: the one furthest behind.
        ours = range(self.rank, readers, self.world)
        reader = sorted(ours, key=lambda reader: sum(self.taken[reader::readers]))[worker]
        try:
            for group in range(reader, len(self.taken), readers):
                if not self.finished[group]:
                    yield from self.batches(group)
        except InputError as error:
            yield error  # raised in a worker, it would reach the user wrapped in a traceback

    def batches(self, group: int) -> Iterator[Batch]:
        rng = random.Random(f"{self.seed} {group}")
        clips = self.clips(self.shards_of(group), rng)
        lists = batched(shuffled(clips, rng) if self.seed else clips, self.batch_size)
        for number, (batch, last) in enumerate(lists):
            if number >= self.taken[group] or last:  # it ends even if a shard came back shorter
                yield pad(batch, self.classes)._replace(group=group, last=last)

    def shards_of(self, group: int) -> list[Path]:
        """Shuffle the shards, then deal them out to the groups."""
        files = self.files.copy()
        if self.seed:
            random.Random(self.seed).shuffle(files)
        return files[group :: len(self.taken)]

    def clips(self, files: list[Path], rng: random.Random) -> Iterator[Clip]:
        for file in files:
            for video in yt8m.read_videos(file, self.classes if self.labelled else None):
                cuts = random_crops(video, self.crops, rng) if self.crops else [slice(None)]
                for cut in cuts:  # only these frames are ever copied out of the record
                    frames = np.concatenate([video.rgb[cut], video.audio[cut]], 1)
                    labels = video.labels if self.labelled else []
                    yield Clip(video.id, labels, frames, video.size / len(cuts))


def read(
    epoch: Epoch, workers: int, pin: bool = False, shield: bool = False
) -> Generator[Batch, None, None]:
    """Run an epoch in `workers` processes. With `shield` they outlive Ctrl-C, until closed."""
    init = partial(start_worker, shield)
    options: dict[str, Any] = {"pin_memory": pin, "collate_fn": hand_over, "worker_init_fn": init}
    batches: Any = iter(DataLoader(epoch, batch_size=None, num_workers=workers, **options))
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    finally:
        if workers:
            batches._shutdown_workers()  # now, not whenever the iterator is collected


def hand_over(batch: Any) -> Any:
    """A worker's batch goes to shared memory. Left to its queue, a failure would hang the run."""
    if get_worker_info() and isinstance(batch, Batch):
        try:
            for tensor in batch.frames, batch.lengths, batch.labels:
                tensor.share_memory_()
        except RuntimeError as error:
            return InputError(f"{error}; enlarge /dev/shm (docker --shm-size), or use --workers 0")
    return batch


def start_worker(shield: bool, _worker: int) -> None:
    if shield:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    atexit.register(finish_sending)


def finish_sending() -> None:
    """A spawned worker aborts if it exits while its queue's thread is still handling a tensor."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(timeout=2)


def loader(
    files: AnyPath | Iterable[AnyPath],
    batch_size: int = 128,
    crop: bool = True,
    workers: int = 0,
    classes: int | None = None,
    seed: int | None = None,
) -> Iterator[Batch]:
    """One shuffled pass over some shards. Without a seed, each call has new crops and order."""
    shards = splits.survey(files)
    classes = classes or yt8m.CLASSES[splits.release_of(shards) or 2017]
    paths = [shard.path for shard in shards]
    order = str(random.random() if seed is None else seed)
    epoch = Epoch(paths, classes, *new_epoch(paths, max(1, workers)), batch_size, crop, order)
    return read(epoch, workers)


SYNTHETIC_CLASSES = 100


def synthetic_video(id: str, frames: range, topics: np.ndarray, seed: list[int]) -> yt8m.Video:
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
    return yt8m.Video(id, labels.tolist(), stored[:, :RGB], stored[:, RGB:])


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
