"""A run: how far it has come, its log, and saving it."""

import csv
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import checkpoints
from checkpoints import Saved
from flags import Recipe
from folder import Folder
from machine import Machine, Meter, say
from models import Model, Settings
from plumbing import AnyPath, InputError, replacing

SAVE_SECONDS = 120
COLUMNS = ["videos", "epoch", "step", "seconds", "lr", "loss", "batch_gap", "validation_gap"]


def restore_model(saved: Saved) -> Model:
    with torch.device("meta"):  # no time spent on initial weights
        model = Model(Settings(**saved["settings"]))
    model.load_state_dict(saved["weights"], assign=True)
    return model.eval()


def load_model(run: AnyPath) -> Model:
    """A run's trained model, on the CPU and ready to predict."""
    return restore_model(checkpoints.read(Path(run)))


@dataclass
class Progress:
    epoch: int = 0  # finished epochs
    position: int = 0  # videos taken from this epoch's plan
    step: int = 0
    videos: int = 0  # trained on in all, by all processes, counting each crop
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)


class Run:
    """Keeps the books for the loop in train.py."""

    def __init__(
        self,
        path: Path,
        folder: Folder | None,  # only the first process writes
        model: Model,
        recipe: Recipe,
        epoch_size: int,
        about: Saved,  # the part of the checkpoint that training does not change
        saved: Saved,  # the checkpoint to continue from; empty for a new run
        machine: Machine,
    ) -> None:
        self.path, self.folder, self.machine = path, folder, machine
        self.model, self.recipe, self.epoch_size = model, recipe, epoch_size
        self.about = about
        self.states = {name: saved.get(name) for name in ("optimizer", "scaler")}
        self.progress = Progress(**saved.get("progress", {}))
        self.saved_as = self.progress.epoch, self.progress.step
        self.scores = self.log_fault = ""

    def share_done(self, plus: float = 0) -> float:
        """The share of the run that is over after `plus` more videos."""
        epochs = self.progress.epoch + (self.progress.position + plus) / self.epoch_size
        return epochs / self.recipe.epochs

    @contextmanager
    def resuming(self, optimizer: torch.optim.Optimizer, scaler: Any) -> Iterator[Progress]:
        """Restore the optimiser. Then, whatever ends the training, keep what it has done."""
        self.optimizer, self.scaler = optimizer, scaler
        if state := self.states.pop("optimizer"):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})
        if state := self.states.pop("scaler"):  # a run begun on a CPU has none
            scaler.load_state_dict(state)
        self.saved_at = self.idle_since = time.monotonic()
        self.began = self.saved_at - self.progress.seconds
        self.meter = Meter(self.share_done())
        try:
            with self.machine.deferring_signals():
                try:
                    yield self.progress
                finally:
                    self.save()
            self.machine.stop_if_asked()
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted; run the same command again to continue") from None

    def begin_step(self) -> None:
        self.meter.waited += time.monotonic() - self.idle_since
        if time.monotonic() - self.saved_at > SAVE_SECONDS:
            self.save()
        self.machine.agree_to_go_on()
        self.machine.seed(self.recipe.seed, self.progress.step)  # dropout repeats if we resume

    def end_step(self, videos: int) -> None:
        now = self.progress
        now.step += 1
        now.position += videos
        now.videos += videos * self.recipe.train_crops
        self.meter.videos += videos * self.recipe.train_crops
        self.show()
        self.idle_since = time.monotonic()

    def show(self, always: bool = False) -> None:
        title = f"epoch {self.progress.epoch + 1}/{self.recipe.epochs}"
        self.meter.show(title + self.scores, self.share_done(), always)

    def log_is_due(self) -> bool:
        """The log thins out as the run goes on, but always has the end of an epoch."""
        step = self.progress.step
        every = 1 if step < 20 else 10 if step < 1000 else 50
        return step % every == 0 or self.progress.position == self.epoch_size

    def log(self, lr: float, loss: float, batch_gap: float) -> None:
        now, seconds = self.progress, round(time.monotonic() - self.began, 3)
        row = now.videos, now.epoch + 1, now.step, seconds, lr, loss, batch_gap
        now.log.append(dict(zip(COLUMNS, row, strict=False)))  # validation_gap comes later, if ever
        self.scores = f"  loss {loss:.2f}  batch GAP {batch_gap:.3f}"
        self.idle_since = time.monotonic()

    def check_finite(self, value: torch.Tensor) -> float:
        if not math.isfinite(number := value.item()):
            raise InputError(
                f"{self.path}: the loss is not finite at step {self.progress.step}; any earlier "
                "checkpoint is kept. Lower --lr or, if you changed the model, "
                "see that it reads no padding"
            )
        return number

    def end_epoch(self, validation_gap: float | None) -> None:
        now = self.progress
        if validation_gap is not None:
            now.log[-1]["validation_gap"] = validation_gap
            note = " (one crop)" if self.model.settings.crop else ""
            self.scores += f"  validation GAP {validation_gap:.5f}{note}"
        self.show(always=True)
        self.scores = ""
        now.epoch, now.position = now.epoch + 1, 0
        self.write_log()
        self.idle_since = time.monotonic()

    def save(self) -> None:
        """Write the checkpoint if there is anything new, then the log that goes with it."""
        now = self.progress
        if self.folder and self.saved_as != (now.epoch, now.step):
            weights = self.model.state_dict()
            self.check_finite(torch.stack([weight.sum() for weight in weights.values()]).sum())
            now.seconds = time.monotonic() - self.began
            changing = {
                "progress": asdict(now),
                "weights": weights,
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
            }
            with replacing(self.path / checkpoints.NAME, "wb") as file:
                torch.save(self.about | changing, file)
            self.saved_as = now.epoch, now.step
        self.saved_at = time.monotonic()
        self.write_log()

    def write_log(self) -> None:
        """The checkpoint holds the log too, so training goes on if this fails."""
        if not self.folder or not self.progress.log:
            return
        try:
            with self.folder.open("log.csv") as file:
                writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                writer.writeheader()
                writer.writerows(self.progress.log)
        except InputError as error:
            if str(error) != self.log_fault:
                say(f"{error}. Training goes on, and the same command will write the log")
            self.log_fault = str(error)

    def write_settings(self) -> None:
        if self.folder:
            readable = {name: self.about[name] for name in ("settings", "recipe")}
            readable["release"] = checkpoints.vocabulary_of(self.about).release
            with self.folder.open("settings.json") as file:
                print(json.dumps(readable, indent=2), file=file)
