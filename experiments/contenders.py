"""Us and our peers in PyTorch, for benchmark.py."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tfrecord.iterator_utils import shuffle_iterator
from tfrecord.torch.dataset import TFRecordDataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import data
import models
import train
from experiments.race import Round
from plumbing.reading import index
from plumbing.reading.workers import START, Workers
from plumbing.running.flags import Options
from plumbing.running.machine import Machine

BATCH, CLASSES = 128, 3862


def our_machine() -> Machine:
    """benchmark.py passes its --float32 on through the environment."""
    return Machine(Options(float32="FLOAT32" in os.environ))


def scaler_for(model: nn.Module, machine: Machine) -> torch.amp.GradScaler:
    enabled = machine.precision(model) == torch.float16
    return torch.amp.GradScaler(machine.device.type, init_scale=1024, enabled=enabled)


# Shards to shuffled, padded batches of bytes.


def our_reader(files: list[str], workers: int = 0, stride: int = 5) -> Round:
    """As in training: the index is made once, and the workers live on."""
    videos = index.build(list(map(Path, files)))
    cropped = data.Videos(videos, CLASSES, stride)
    readers = Workers(cropped.batch, workers)

    def epoch() -> int:
        plan = data.plan_epoch(videos, seed=random.getrandbits(31), epoch=0)
        return sum(len(batch.ids) for batch in readers.map(cropped.steps(plan, BATCH)))

    return epoch


def our_index(files: list[str]) -> Round:
    def build() -> int:
        with tempfile.TemporaryDirectory() as empty:
            os.environ["XDG_CACHE_HOME"] = empty
            return len(index.build(list(map(Path, files))))

    return build


class PackageShards(IterableDataset[Any]):
    """The tfrecord package's dataset, which checks no CRC. Each worker gets its own shards."""

    def __init__(self, files: list[str], stride: int) -> None:
        self.files, self.stride = files, stride

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        keys = {"description": ["id", "labels"], "sequence_description": ["rgb", "audio"]}
        ours = self.files[info.id :: info.num_workers] if info else self.files
        shards = (TFRecordDataset(file, None, transform=self.crop, **keys) for file in ours)
        return shuffle_iterator((clip for shard in shards for clip in shard), 512)

    def crop(self, record: Any) -> tuple[Tensor, np.ndarray]:
        about, lists = record
        kept = slice(random.randrange(self.stride), None, self.stride)
        rgb = np.frombuffer(b"".join(lists["rgb"][kept]), np.uint8).reshape(-1, 1024)
        audio = np.frombuffer(b"".join(lists["audio"][kept]), np.uint8).reshape(-1, 128)
        return torch.from_numpy(np.hstack([rgb, audio])), about["labels"]


def collate(clips: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    frames, labels = [clip[0] for clip in clips], np.zeros((len(clips), CLASSES), bool)
    for row, clip in enumerate(clips):
        labels[row, clip[1]] = True
    padded = nn.utils.rnn.pad_sequence(frames, batch_first=True)
    return padded, torch.tensor([len(f) for f in frames]), torch.from_numpy(labels)


def package_batches(files: list[str], workers: int, stride: int = 5, pin: bool = False) -> Any:
    return DataLoader(
        PackageShards(files, stride),
        BATCH,
        num_workers=workers,
        multiprocessing_context=START if workers else None,
        persistent_workers=workers > 0,
        pin_memory=pin,
        collate_fn=collate,
    )


def package_reader(files: list[str], workers: int = 0, stride: int = 5) -> Round:
    batches = package_batches(files, workers, stride)
    return lambda: sum(len(batch[0]) for batch in batches)


# The model, forward and backward, with training's own loss.


class Stock(nn.Module):
    """nn.LSTM with its final states for a descriptor, which costs less than three points."""

    def __init__(self, hidden: int, packed: bool) -> None:
        super().__init__()
        self.packed = packed
        self.lstm = nn.LSTM(1152, hidden, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, CLASSES)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        x: Any = nn.functional.normalize(frames * (4 / 255) + (4 / 512 - 2), dim=2)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.packed:
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        _, (final, _) = self.lstm(x)
        return self.head(torch.cat([final[-2], final[-1]], 1)).float()


def first_batch(files: list[str], crop: bool = True) -> data.Batch:
    return next(iter(data.loader(files, BATCH, crop, classes=CLASSES, seed=0)))


def repeated(work: Callable[[], None], machine: Machine, on_a_cpu: int = 1) -> Round:
    def steps() -> int:
        repeats = 20 if machine.cuda else on_a_cpu
        for _ in range(repeats):
            work()
        if machine.cuda:
            torch.cuda.synchronize()
        return repeats * BATCH

    return steps


def passes(model: nn.Module, files: list[str]) -> Round:
    machine, batch = our_machine(), first_batch(files)
    frames, labels = batch.frames.to(machine.device), batch.labels.to(machine.device)
    model.to(machine.device)

    def forward_and_backward() -> None:
        with machine.autocast(model):
            logits = model(frames, batch.lengths)
        (train.cross_entropy(logits, labels) / BATCH).backward()
        model.zero_grad()

    return repeated(forward_and_backward, machine)


def our_passes(files: list[str], hidden: int, name: str) -> Round:
    return passes(models.build(name, CLASSES, hidden=hidden), files)


def stock_passes(files: list[str], hidden: int, packed: bool) -> Round:
    return passes(Stock(hidden, packed), files)


def mlp_steps(files: list[str], on_means: bool) -> Round:
    """Whole training steps, Adam included."""
    machine, batch = our_machine(), first_batch(files, crop=False)
    frames, labels = batch.frames.to(machine.device), batch.labels.to(machine.device)
    lengths = batch.lengths
    if on_means:
        frames, lengths = models.mean_frame(frames, lengths)[:, None], torch.ones_like(lengths)
    model = models.build("mlp", CLASSES).to(machine.device)
    optimizer = train.adam(model, train.Recipe(1, BATCH, lr=1e-5, head_rate=1, weight_decay=0))
    scaler = scaler_for(model, machine)

    def step() -> None:
        with machine.autocast(model):
            logits = model(frames, lengths)
        loss = train.cross_entropy(logits, labels) / BATCH
        train.train_step(loss, model, optimizer, scaler, clip=1)

    return repeated(step, machine, on_a_cpu=10)


# Whole training jobs, from building the model to saving it.


def our_job(files: list[str], hidden: int, epochs: int) -> Round:
    videos = len(index.build(list(map(Path, files))))
    flags = [f"--classes={CLASSES}", f"--hidden={hidden}", f"--epochs={epochs}"]
    flags += [f"--batch-size={BATCH}", *["--float32"] * our_machine().options.float32]

    def job() -> int:
        with tempfile.TemporaryDirectory() as out:
            train.fit("--train", *files, *flags, "--out", out)
        return epochs * videos

    return job


def plain_job(files: list[str], hidden: int, epochs: int) -> Round:
    def job() -> int:
        machine, videos = our_machine(), 0
        model = Stock(hidden, packed=True).to(machine.device)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = scaler_for(model, machine)
        batches = package_batches(files, machine.workers, pin=machine.cuda)
        for _ in range(epochs):
            for frames, lengths, labels in batches:
                with machine.autocast(model):
                    logits = model(models.send(frames, machine.device), lengths)
                loss = train.cross_entropy(logits, models.send(labels, machine.device)) / BATCH
                train.train_step(loss, model, optimizer, scaler, clip=1)
                videos += len(frames)
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        return videos

    return job
