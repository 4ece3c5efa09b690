"""A run: how far it has come, its log, and saving it."""

import csv
import math
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import data
import gap
from models import Model
from plumbing.reading.workers import Workers
from plumbing.running import checkpoints, folders, states, weights
from plumbing.running.machine import Machine, seed_cpu
from plumbing.terminal import Meter, say
from yt8m import InputError, replacing

SAVE_SECONDS, LOG_SECONDS = 120, 1  # between two writes, or more where writing would take over...
SAVE_SHARE = 0.015  # ...this share of the time
COLUMNS = ["videos", "epoch", "step", "seconds", "lr", "loss", "batch_gap", "validation_gap"]


@dataclass
class Progress:
    epoch: int = 0  # finished epochs
    position: int = 0  # videos taken from this epoch's plan
    step: int = 0
    videos: int = 0  # trained on in all, by all processes, counting each crop
    seconds: float = 0.0
    loss: Any = 0.0  # of the first process's videos in this epoch; on a GPU, so that we never wait
    counted: int = 0  # how many those are
    log: list[dict[str, float]] = field(default_factory=list)


class Timeline:
    """The run's steps, counted exactly."""

    def __init__(self, videos: data.Videos, recipe: dict[str, Any], now: Progress, world: int):
        size = math.ceil(recipe["batch_size"] / videos.crops) * world
        self.cut = partial(videos.steps, size=size, at_least=world)
        self.crops, self.plan_sizes = videos.crops, []
        past, future = list[int](), list[int]()
        for epoch in range(recipe["epochs"]):
            plan = data.plan_epoch(videos.index, recipe["seed"], epoch)
            done = len(plan) if epoch < now.epoch else now.position if epoch == now.epoch else 0
            past += map(len, self.cut(plan[:done]))
            future += map(len, self.cut(plan[done:]))
            self.plan_sizes.append(len(plan))
        self.taken = np.cumsum([0.0, *past, *future])  # videos before each step, and after the last
        self.steps = now.step + len(future)  # another number of processes may have taken the past's
        self.numbers = np.arange(now.step - len(past), self.steps + 1.0)

    def at(self, step: int) -> tuple[float, int]:
        before, midway = np.interp([step, step + 0.5], self.numbers, self.taken)
        return float(midway / self.taken[-1]), int(before) * self.crops


class Run:
    """Keeps the books for the loop in train.py. Training does not change what is `about` it."""

    def __init__(self, path: Path, about: dict, saved: dict, videos: data.Videos, machine: Machine):
        self.path, self.about, self.saved = path, states.plain(about, "a setting"), saved
        self.videos, self.machine, self.recipe = videos, machine, about["recipe"]
        self.progress = now = Progress(**saved.get("progress", {}))
        self.model: Model | None = None  # and the others, once the loop hands them over
        self.kept: dict[str, Any] = {}
        self.logged: tuple[Tensor, Tensor, Tensor, dict[str, Any]] | None = None
        self.scores, self.say_once = "", cache(say)
        if len(set(machine.share((checkpoints.digest_of_run(about), about["code"], now.step)))) > 1:
            raise InputError(f"{path}: the machines see different files; use a shared drive")
        if machine.rank == 0 and not (saved and (path / "settings.json").exists()):
            readable = {key: self.about[key] for key in ("command", "code", "settings", "recipe")}
            release = checkpoints.vocabulary_of(about).release
            folders.write_json(path / "settings.json", readable | {"release": release})
        self.write_log()

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.videos, self.recipe, self.progress, self.machine.world)

    # The loop.

    @contextmanager
    def keeping(self, wrapped: nn.Module, others: Iterable[Any]) -> Iterator[Run]:
        model, self.kept = weights.unwrap(wrapped), states.by_name(others)
        if self.saved:
            states.load_all(self.saved, model, self.kept)
            self.saved.clear()
        # Find out now, not after training, whether a save will load and compute the same.
        weights.check_saves(model, self.checkpoint(model))
        self.model = model
        self.announce(model)
        read = partial(seeded_batch, self.videos)
        self.workers = Workers(read, self.machine.workers, self.machine.cuda)
        self.meter = Meter(self.step / self.timeline.steps)
        self.began = time.monotonic() - self.progress.seconds
        self.next_save = time.monotonic() + SAVE_SECONDS
        with self.machine.deferring_signals():
            yield self

    @property
    def step(self) -> int:
        """The batches so far, over all epochs."""
        return self.progress.step

    def epochs(self) -> Iterator[int]:
        """Those that are still to do."""
        now = self.progress
        while now.epoch < self.recipe["epochs"]:
            yield now.epoch
            now.epoch, now.position, now.loss, now.counted = now.epoch + 1, 0, 0.0, 0

    def batches(self, plan: np.ndarray) -> Iterator[data.Batch]:
        """Those that are still to do. A run stops, and saves as it goes, only between two."""
        now, machine = self.progress, self.machine
        if len(plan) != self.timeline.plan_sizes[now.epoch]:
            fix = "change it inside data.plan_epoch, so that the schedule knows the run's length"
            raise InputError(f"the epoch's plan has {len(plan):,} videos; {fix}")
        steps = list(self.timeline.cut(plan[now.position :]))
        # Every process must step: one that gets no video repeats the first.
        batches = self.workers.map(max(machine.ours(step), step[:1], key=len) for step in steps)
        for step in steps:
            self.begin_step()
            asked = time.monotonic()
            batch = next(batches)
            self.meter.waited += time.monotonic() - asked
            machine.seed(self.recipe["seed"], now.step)  # so that chance can resume
            lr = next((float(o.param_groups[0]["lr"]) for o in self.all_kept(Optimizer)), math.nan)
            yield batch
            self.end_step(len(step), lr, last=step is steps[-1])

    def log(self, loss: Tensor, logits: Tensor, labels: Tensor, **more: Tensor | float) -> None:
        """This step's. Each of `more` is a single number, and gets a column in log.csv."""
        summed = loss.detach().double() * self.recipe["batch_size"]  # the loop divided by it
        self.logged = summed, logits.detach(), labels, more

    def end_epoch(self, validation_gap: float | None) -> None:
        scores = self.mean_loss()
        if validation_gap is not None:
            for row in self.progress.log[-1:]:
                row["validation_gap"] = float(validation_gap)
            note = " (one crop)" if self.about["settings"]["crop"] else ""
            scores += f"  validation GAP {validation_gap:.5f}{note}"
        self.show(scores, always=True)
        self.scores = ""
        if time.monotonic() > self.next_log:
            self.write_log()

    def finish(self, returned: nn.Module) -> Model:
        with self.machine.deferring_signals():
            self.check_scaler(ended=True)
            saved = self.checkpoint(weights.unwrap(returned)) | {"finished": True}
            if self.machine.rank == 0:
                self.write(saved)
            self.model, self.kept = None, {}  # nothing may replace it, and a GPU needs the room
        self.machine.stop_if_asked()
        return weights.restore(saved).to(self.machine.device)

    # A step's books.

    def begin_step(self) -> None:
        if (started := time.monotonic()) > self.next_save:
            self.save(needed=False)
            self.next_save = due(started, SAVE_SECONDS)
        self.machine.agree_to_go_on()

    def end_step(self, taken: int, lr: float, last: bool) -> None:
        now = self.progress
        now.step += 1
        now.position += taken
        now.videos += taken * self.videos.crops
        now.seconds = round(time.monotonic() - self.began, 3)
        self.meter.videos += taken * self.videos.crops
        if self.logged:
            (loss, logits, labels, more), self.logged = self.logged, None
            now.loss += loss
            now.counted += len(labels)
            every = 1 if now.step < 20 else 10 if now.step < 1000 else 50  # the log thins out
            if now.step % every == 0 or last:
                self.check_scaler()
                mean = self.mean_loss()
                each, score = loss.item() / len(labels), gap.gap(logits, labels > 0.5)
                row = now.videos, now.epoch + 1, now.step, now.seconds, lr, each, score
                extra = {name: torch.as_tensor(value).item() for name, value in more.items()}
                now.log.append(dict(zip(COLUMNS, row, strict=False)) | extra)
                self.scores = f"{mean}  batch GAP {score:.3f}"
        self.show(self.scores)

    def show(self, scores: str, always: bool = False) -> None:
        epoch = f"epoch {self.progress.epoch + 1}/{self.recipe['epochs']}"
        self.meter.show(epoch + scores, self.step / self.timeline.steps, always)

    def all_kept(self, kind: type) -> list[Any]:
        return [thing for thing in self.kept.values() if isinstance(thing, kind)]

    def announce(self, model: Model) -> None:
        parameters = sum(weight.numel() for weight in model.parameters())
        precision = str(self.machine.precision(model)).removeprefix("torch.")
        say(
            f"{self.path}: {model.settings.hidden} units, {parameters:,} parameters, "
            f"{model.settings.classes} classes, {self.recipe['epochs']} epochs "
            f"on {self.machine.device} in {precision}"
            + (f", continuing after {self.progress.videos:,} videos" if self.step else "")
        )

    def mean_loss(self) -> str:
        now = self.progress
        now.loss = float(now.loss)
        if not math.isfinite(now.loss):
            raise InputError(f"{self.path}: by step {now.step}, the loss {weights.NOT_FINITE}")
        return f"  mean loss {now.loss / now.counted:.2f}" if now.counted else ""

    def check_scaler(self, ended: bool = False) -> None:
        """On an overflow, the scaler skips the step and halves its scale."""
        for scaler in filter(torch.GradScaler.is_enabled, self.all_kept(torch.GradScaler)):
            moments = [*optimizer.state.values() for optimizer in self.all_kept(Optimizer)]
            untrained = ended and moments and not moments[0].get("step", 1)
            if scaler.get_scale() < 1 or untrained:
                raise InputError(
                    f"{self.path}: the gradients overflow float16, so the steps are skipped and "
                    "nothing is learnt; train a new run with --float32, or with a lower --lr"
                )

    # Saving.

    @contextmanager
    def saving_on_faults(self, by_command: bool) -> Iterator[None]:
        try:
            yield
        except BaseException as fault:
            if type(fault) is not KeyboardInterrupt:  # that one, unlike Stop, may have cut a step
                with self.machine.deferring_signals():
                    self.save()
            if isinstance(fault, KeyboardInterrupt):
                again = "run the same command again" if by_command else f"add --out {self.path}"
                raise KeyboardInterrupt(f"interrupted; to continue, {again}") from None
            raise

    def checkpoint(self, model: Model) -> dict[str, Any]:
        self.mean_loss()
        changing = {"progress": states.plain(vars(self.progress), "the log"), "finished": False}
        kept = states.of_all(self.model or model, self.kept)
        return self.about | changing | kept | weights.snapshot(model, self.about["settings"])

    def save(self, needed: bool = True) -> None:
        if self.model and self.step and self.machine.rank == 0:
            self.write(self.checkpoint(self.model), needed)

    def write(self, saved: dict[str, Any], needed: bool = True) -> None:
        try:
            with replacing(self.path / checkpoints.NAME, "wb") as file:
                torch.save(saved, file)
            self.write_log()
        except InputError as error:
            if needed:
                raise
            say(f"{error}. Training goes on, and the next save will try again")

    def write_log(self) -> None:
        """The checkpoint holds the log too, so training goes on if this fails."""
        started, rows = time.monotonic(), self.progress.log
        try:
            if rows and self.machine.rank == 0:
                with folders.writing(self.path / "log.csv") as file:
                    columns = dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])
                    writer = csv.DictWriter(file, columns, lineterminator="\n")
                    writer.writeheader()
                    writer.writerows(rows)
        except InputError as error:
            self.say_once(f"{error}. Training goes on; add --out {self.path} later to write it")
        self.next_log = due(started, LOG_SECONDS)


def due(started: float, at_least: float) -> float:
    return started + max(at_least, (time.monotonic() - started) / SAVE_SHARE)


def seeded_batch(videos: data.Videos, plan: np.ndarray) -> data.Batch:
    """An edit's random numbers then depend on the plan, whichever worker reads it."""
    seed_cpu(zlib.crc32(plan.tobytes()))
    return videos.batch(plan)
