"""A run: how far it has come, its log, and saving it."""

import csv
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import data
import gap
from models import Model
from plumbing.reading.workers import Loader
from plumbing.running import checkpoints, folders, states, weights
from plumbing.running.checkpoints import NAME, Saved
from plumbing.running.machine import Machine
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
    loss: float = 0.0  # summed over the first process's videos of this epoch...
    counted: int = 0  # ...which are this many
    log: list[dict[str, float]] = field(default_factory=list)


class Timeline:
    """The run's steps, counted exactly."""

    def __init__(self, loader: Loader, recipe: dict[str, Any], now: Progress) -> None:
        self.crops, self.plan_sizes = loader.videos.crops, []
        past, future = list[int](), list[int]()
        for epoch in range(recipe["epochs"]):
            plan = data.plan_epoch(loader.videos.index, recipe["seed"], epoch)
            cut = len(plan) if epoch < now.epoch else now.position if epoch == now.epoch else 0
            past += map(len, loader.steps(plan[:cut]))
            future += map(len, loader.steps(plan[cut:]))
            self.plan_sizes.append(len(plan))
        self.taken = np.cumsum([0.0, *past, *future])  # videos before each step, and after the last
        self.steps = now.step + len(future)  # another number of processes may have taken the past's
        self.numbers = np.arange(now.step - len(past), self.steps + 1.0)

    def at(self, step: int) -> tuple[float, int]:
        before, midway = np.interp([step, step + 0.5], self.numbers, self.taken)
        return float(midway / self.taken[-1]), int(before) * self.crops


class Run:
    """Keeps the books for the loop in train.py."""

    def __init__(
        self,
        path: Path,
        about: Saved,  # the part of the checkpoint that training does not change
        saved: Saved,  # the checkpoint to continue from; empty for a new run
        loader: Loader,
        machine: Machine,
    ) -> None:
        self.path, self.about, self.saved = path, states.plain(about, "a setting"), saved
        self.loader, self.machine, self.recipe = loader, machine, about["recipe"]
        self.progress = now = Progress(**saved.get("progress", {}))
        self.saved_as = now.epoch, now.step, False
        self.model: Model | None = None  # and the others, once the loop hands them over
        self.kept: dict[str, Any] = {}
        self.logged: tuple[Tensor, Tensor, Tensor, dict[str, Any]] | None = None
        self.losses: list[Tensor] = []  # still on the device: reading one would make us wait
        self.scores = self.log_fault = ""
        self.meter = Meter()
        self.began = self.next_save = self.next_log = 0.0

        if len(set(machine.share((checkpoints.digest_of_run(about), about["code"], now.step)))) > 1:
            raise InputError(f"{path}: the machines see different files; use a shared drive")
        if machine.rank == 0 and not (saved and (path / "settings.json").exists()):
            readable = {key: self.about[key] for key in ("command", "code", "settings", "recipe")}
            release = checkpoints.vocabulary_of(about).release
            folders.write_json(path / "settings.json", readable | {"release": release})
        self.write_log()

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.loader, self.recipe, self.progress)

    # The loop.

    @contextmanager
    def keeping(self, wrapped: nn.Module, others: Iterable[Any]) -> Iterator["Run"]:
        model, self.kept = weights.unwrap(wrapped), states.by_name(others)
        if self.saved:
            model.load_state_dict(self.saved["weights"])
            for name, weight in model.named_parameters():
                if name in self.saved["gradients"]:
                    weight.grad = self.saved["gradients"][name].to(weight.device)
            for name, thing in sorted(self.kept.items(), key=optimizers_first):
                if name in self.saved["kept"]:
                    states.load(thing, self.saved["kept"][name], model)
                else:
                    say(f"{self.path}: this run had no {name}, which starts afresh")
            self.saved.clear()
        # Find out now, not after training, whether a save will load and compute the same.
        for thing in model, *self.kept.values():
            states.state_of(thing, model)
        weights.check_agreement(weights.probe(weights.saved_copy(model)), model)
        self.model = model
        self.announce(model)
        self.meter = Meter(self.share_done())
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
        now = self.progress
        if len(plan) != self.timeline.plan_sizes[now.epoch]:
            fix = "change it inside data.plan_epoch, so that the schedule knows the run's length"
            raise InputError(f"the epoch's plan has {len(plan):,} videos; {fix}")
        steps = self.loader.read(plan[now.position :])
        while now.position < len(plan):
            self.begin_step()
            asked = time.monotonic()
            taken, batch = next(steps)
            self.meter.waited += time.monotonic() - asked
            self.machine.seed(self.recipe["seed"], now.step)  # so that chance can resume
            lr = next((float(o.param_groups[0]["lr"]) for o in self.all_kept(Optimizer)), math.nan)
            yield batch
            self.end_step(taken, lr, last=now.position + taken == len(plan))

    def log(self, loss: Tensor, logits: Tensor, labels: Tensor, **more: Tensor | float) -> None:
        """This step's. Each of `more` is a single number, and gets a column in log.csv."""
        self.logged = loss.detach(), logits.detach(), labels, more

    def end_epoch(self, validation_gap: float | None) -> None:
        now = self.progress
        line = f"epoch {now.epoch + 1}/{self.recipe['epochs']}"
        self.add_up_losses()
        if now.counted:  # format 2 kept no count
            line += f"  mean loss {now.loss / now.counted:.2f}"
        if validation_gap is not None:
            for row in now.log[-1:]:
                row["validation_gap"] = float(validation_gap)
            note = " (one crop)" if self.about["settings"]["crop"] else ""
            line += f"  validation GAP {validation_gap:.5f}{note}"
        self.meter.show(line, self.share_done(), always=True)
        self.scores = ""
        if time.monotonic() > self.next_log:
            self.write_log()

    def finish(self, model: Model) -> Model:
        """Save this as the run's model, and return the saved copy."""
        with self.machine.deferring_signals():
            self.check_scaler(ended=True)
            copy = weights.saved_copy(model)
            self.save(final=copy)
            self.model, self.kept = None, {}  # nothing may replace it, and a GPU needs the room
        self.machine.stop_if_asked()
        return copy

    # A step's books.

    def begin_step(self) -> None:
        if time.monotonic() > self.next_save:
            try:
                self.save()
            except NotWritten as error:
                say(f"{error}. Training goes on, and the next save will try again")
        self.machine.agree_to_go_on()

    def end_step(self, taken: int, lr: float, last: bool) -> None:
        now, crops = self.progress, taken * self.loader.videos.crops
        now.step += 1
        now.position += taken
        now.videos += crops
        self.meter.videos += crops
        if self.logged:
            (loss, logits, labels, more), self.logged = self.logged, None
            self.losses.append(loss)
            now.counted += len(labels)
            every = 1 if now.step < 20 else 10 if now.step < 1000 else 50  # the log thins out
            if now.step % every == 0 or last:
                self.add_up_losses()
                self.check_scaler()
                seconds = round(time.monotonic() - self.began, 3)
                each = loss.item() * self.recipe["batch_size"] / len(labels)  # for each video
                score = gap.gap(logits, labels > 0.5)
                row = now.videos, now.epoch + 1, now.step, seconds, lr, each, score
                extra = {name: torch.as_tensor(value).item() for name, value in more.items()}
                now.log.append(dict(zip(COLUMNS, row, strict=False)) | extra)
                self.scores = f"  mean loss {now.loss / now.counted:.2f}  batch GAP {score:.3f}"
        text = f"epoch {now.epoch + 1}/{self.recipe['epochs']}{self.scores}"
        self.meter.show(text, self.share_done())

    def share_done(self) -> float:
        return self.progress.step / self.timeline.steps

    def all_kept(self, kind: type) -> list[Any]:
        return [thing for thing in self.kept.values() if isinstance(thing, kind)]

    def announce(self, model: Model) -> None:
        parameters = sum(weight.numel() for weight in model.parameters())
        precision = str(self.machine.precision(model)).removeprefix("torch.")
        videos = self.progress.videos
        say(
            f"{self.path}: {model.settings.hidden} units, {parameters:,} parameters, "
            f"{model.settings.classes} classes, {self.recipe['epochs']} epochs "
            f"on {self.machine.device} in {precision}"
            + (f", continuing after {videos:,} videos" if videos else "")
        )

    def add_up_losses(self) -> None:
        total = self.check_finite(self.losses)
        self.progress.loss += total * self.recipe["batch_size"]  # the loop divided by it
        self.losses = []

    def check_finite(self, numbers: list[Tensor]) -> float:
        if not math.isfinite(total := float(torch.stack(numbers).sum()) if numbers else 0.0):
            raise InputError(
                f"{self.path}: the loss is not finite by step {self.progress.step}; any earlier "
                "checkpoint is kept. Lower --lr or, if you changed the model, "
                "see that it reads no padding"
            )
        return total

    def check_scaler(self, ended: bool = False) -> None:
        """On an overflow, the scaler skips the step and halves its scale."""
        for scaler in filter(GradScaler.is_enabled, self.all_kept(GradScaler)):
            moments = [state for o in self.all_kept(Optimizer) for state in o.state.values()]
            untrained = ended and moments and not moments[0].get("step", 1)
            if scaler.get_scale() < 1 or untrained:
                raise InputError(
                    f"{self.path}: the gradients overflow float16, so the steps are skipped and "
                    "nothing is learnt; train a new run with --float32, or with a lower --lr"
                )

    # Saving.

    def save(self, final: Model | None = None) -> None:
        """Write the checkpoint if there is anything new, then the log that goes with it."""
        now, started, model = self.progress, time.monotonic(), self.model
        self.next_save = started + SAVE_SECONDS
        if self.machine.rank or not model or self.saved_as == (now.epoch, now.step, bool(final)):
            return
        self.add_up_losses()
        copy = final or weights.saved_copy(model)
        self.check_finite([weight.detach().sum().float() for weight in copy.parameters()])
        now.seconds = started - self.began
        pending = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
        changing = {
            "progress": states.plain(vars(now), "the log"),
            "finished": bool(final),
            "weights": states.state_of(copy, copy),
            "gradients": states.plain(pending, "the model"),
            "kept": {name: states.state_of(thing, model) for name, thing in self.kept.items()},
            "probe": weights.probe(copy),
        }
        try:
            with replacing(self.path / NAME, "wb") as file:
                torch.save(self.about | changing, file)
        except InputError as error:
            raise NotWritten(error) from None
        self.saved_as = now.epoch, now.step, bool(final)
        self.write_log()
        self.next_save = due(started, SAVE_SECONDS)

    def write_log(self) -> None:
        """The checkpoint holds the log too, so training goes on if this fails."""
        started, rows = time.monotonic(), self.progress.log
        if self.machine.rank or not rows:
            return
        try:
            with folders.writing(self.path / "log.csv") as file:
                columns = dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])
                writer = csv.DictWriter(file, columns, lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
        except InputError as error:
            if str(error) != self.log_fault:
                say(f"{error}. Training goes on; add --out {self.path} later to write the log")
            self.log_fault = str(error)
        self.next_log = due(started, LOG_SECONDS)


class NotWritten(InputError):
    pass


def due(started: float, at_least: float) -> float:
    return started + max(at_least, (time.monotonic() - started) / SAVE_SHARE)


def optimizers_first(item: tuple[str, Any]) -> bool:
    """A schedule sets its optimiser's rate, which loading the optimiser would undo."""
    return not isinstance(item[1], Optimizer)
