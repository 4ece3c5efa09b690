"""A run: finding its folder, how far it has come, its log, and saving it."""

import csv
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plumbing.reading.index import Index
from plumbing.reading.splits import Splits
from plumbing.running import checkpoints, folders
from plumbing.running.checkpoints import NAME, Saved
from plumbing.running.machine import Machine, Stop
from plumbing.terminal import Meter, say
from yt8m import InputError, replacing

SAVE_SECONDS = 120  # between checkpoints, or more where saving would take over...
SAVE_SHARE = 0.015  # ...this share of the time
COLUMNS = ["videos", "epoch", "step", "seconds", "lr", "loss", "batch_gap", "validation_gap"]


@contextmanager
def opening(
    out: Path | None,
    name: str,
    about: Saved,
    videos: Splits,
    parent: Saved | None,
    machine: Machine,
) -> Iterator["Run"]:
    """A new run or, if its folder holds this same one, that run."""
    path = out or Path("runs", f"{name}-{checkpoints.digest_of_run(about)}")
    with folders.locked(path, machine):
        saved = checkpoints.read(path) if (path / NAME).exists() else {}
        if saved:
            check_same(saved, about, videos.train, parent)
            about = about | {key: about[key] | saved[key] for key in ("settings", "recipe")}
        elif not out:
            point_out_unfinished(name, about, videos.train, parent)
        run = Run(path, about, saved, len(videos.train), machine)
        if len(set(machine.share((checkpoints.digest_of_run(about), run.progress.step)))) > 1:
            raise InputError(f"{path}: the machines see different files; use a shared drive")
        if machine.rank == 0 and not (saved and (path / "settings.json").exists()):
            readable = {key: about[key] for key in ("settings", "recipe")}
            release = checkpoints.vocabulary_of(about).release
            folders.write_json(path / "settings.json", readable | {"release": release})
        counts = [f"{len(v):,} {k} ({len(v.shards):,} shards)" for k, v in videos._asdict().items()]
        say(f"videos: {', '.join(counts)}")
        if not videos.validate:
            say(
                "there is nothing to validate on, so no GAP will come; --validate names such shards"
            )
        yield run


def check_same(saved: Saved, about: Saved, videos: Index, parent: Saved | None) -> None:
    path = saved["path"]
    if found := checkpoints.differences(saved, about, videos, parent):
        raise InputError(f"{path} holds another run: {'; '.join(found)}. Use another --out")
    if saved["code"] not in (None, about["code"]):
        if checkpoints.is_finished(saved):
            raise InputError(
                f"{path} was trained by other code: data.py, models.py or train.py has changed. "
                f"Use another --out to train anew, or --predict {path} to use its weights"
            )
        say(f"{path}: the code has changed since this run stopped, and it goes on with the new")


def point_out_unfinished(name: str, about: Saved, videos: Index, parent: Saved | None) -> None:
    for file in sorted(Path("runs").glob(f"{name}-*/{NAME}")):
        with suppress(InputError, OSError):
            saved = checkpoints.read(file.parent, peek=True)
            if checkpoints.is_finished(saved) or checkpoints.differences(
                saved, about, videos, parent
            ):
                continue
            say(
                f"{file.parent} is unfinished, and has the same flags and data. This starts anew, "
                "since the code or the number of processes has changed; "
                f"to continue that run, add --out {file.parent}"
            )


@contextmanager
def opening_prediction(
    out: Path | None, identity: object, videos: Splits, machine: Machine
) -> Iterator[Path]:
    shards = [[shard.checksum for shard in split.shards] for split in videos]
    path = out or Path("runs", f"predict-{checkpoints.digest([identity, shards])}")
    if (path / NAME).exists():
        raise InputError(f"{path} holds a run, and its own scores; use another --out")
    with folders.locked(path, machine):
        yield path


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


class Run:
    """Keeps the books for the loop in train.py."""

    def __init__(
        self,
        path: Path,
        about: Saved,  # the part of the checkpoint that training does not change
        saved: Saved,  # the checkpoint to continue from; empty for a new run
        epoch_size: int,
        machine: Machine,
    ) -> None:
        self.path, self.about, self.saved = path, about, saved
        self.epoch_size, self.machine = epoch_size, machine
        self.epochs = about["recipe"]["epochs"]
        self.progress = Progress(**saved.get("progress", {}))
        self.saved_as = self.progress.epoch, self.progress.step
        self.losses: list[Tensor] = []  # still on the device: reading one would make us wait
        self.scores = self.log_fault = ""

    @contextmanager
    def keeping(
        self, model: nn.Module, optimizer: Any, scaler: Any, probe: Callable[[Any], list[Tensor]]
    ) -> Iterator[Progress]:
        """Restore the optimiser. Then, whatever ends the training, keep what it has done."""
        self.model, self.optimizer, self.scaler, self.probe = model, optimizer, scaler, probe
        names = {weight: name for name, weight in model.named_parameters()}
        self.names = [names[w] for group in optimizer.param_groups for w in group["params"]]
        if stored := self.saved.get("optimizer", {}).get(type(optimizer).__name__):
            state = {n: stored[name] for n, name in enumerate(self.names) if name in stored}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if self.saved.get("scaler"):  # a run begun on a CPU has none
            scaler.load_state_dict(self.saved["scaler"])
        self.saved.clear()
        self.announce()
        self.idle_since = time.monotonic()
        self.began = self.idle_since - self.progress.seconds
        self.next_save = self.idle_since + SAVE_SECONDS
        self.meter = Meter(self.share_done())
        try:
            with self.machine.deferring_signals():
                try:
                    yield self.progress
                except (Exception, SystemExit, Stop):  # not a second Ctrl-C, which may cut a step
                    self.save()
                    raise
                self.save()
            self.machine.stop_if_asked()
        except KeyboardInterrupt:
            raise KeyboardInterrupt("interrupted; run the same command again to continue") from None

    def begin_step(self) -> None:
        self.meter.waited += time.monotonic() - self.idle_since
        if time.monotonic() > self.next_save:
            self.save(periodic=True)
        self.machine.agree_to_go_on()
        self.machine.seed(self.about["recipe"]["seed"], self.progress.step)  # so dropout can resume

    def end_step(
        self, taken: int, lr: float, loss: Tensor, rows: int, batch_gap: Callable[[], float]
    ) -> None:
        """All processes took `taken` videos. `loss` is summed over the `rows` of our batch."""
        now, crops = self.progress, taken * self.about["recipe"]["train_crops"]
        now.step += 1
        now.position += taken
        now.videos += crops
        now.counted += rows
        self.losses.append(loss.detach())
        self.meter.videos += crops
        every = 1 if now.step < 20 else 10 if now.step < 1000 else 50  # the log thins out
        if now.step % every == 0 or now.position == self.epoch_size:
            self.add_up_losses()
            self.check_scaler()
            seconds = round(time.monotonic() - self.began, 3)
            row = now.videos, now.epoch + 1, now.step, seconds, lr, loss.item() / rows, batch_gap()
            now.log.append(dict(zip(COLUMNS, row, strict=False)))  # validation_gap may come later
            self.scores = f"  mean loss {now.loss / now.counted:.2f}  batch GAP {row[-1]:.3f}"
        self.meter.show(f"epoch {now.epoch + 1}/{self.epochs}{self.scores}", self.share_done())
        self.idle_since = time.monotonic()

    def end_epoch(self, validation_gap: float | None) -> None:
        now = self.progress
        self.check_scaler()
        line = f"epoch {now.epoch + 1}/{self.epochs}"
        if now.counted:  # format 2 kept no count
            line += f"  mean loss {now.loss / now.counted:.2f}"
        if validation_gap is not None:
            now.log[-1]["validation_gap"] = validation_gap
            note = " (one crop)" if self.about["settings"]["crop"] else ""
            line += f"  validation GAP {validation_gap:.5f}{note}"
        self.meter.show(line, self.share_done(), always=True)
        self.scores = ""
        now.epoch, now.position, now.loss, now.counted = now.epoch + 1, 0, 0.0, 0
        self.write_log()
        self.idle_since = time.monotonic()

    def share_done(self) -> float:
        return (self.progress.epoch + self.progress.position / self.epoch_size) / self.epochs

    def announce(self) -> None:
        path, videos = self.path, self.progress.videos
        if self.progress.epoch == self.epochs:
            say(f"{path} is finished, so this trains nothing; to train further, use --init {path}")
            return
        parameters = sum(weight.numel() for weight in self.model.parameters())
        precision = str(self.machine.dtype).removeprefix("torch.")
        resumed = f", continuing after {videos:,} videos" if videos else ""
        say(
            f"{path}: {parameters:,} parameters, {self.about['settings']['classes']} classes, "
            f"{self.epochs} epochs on {self.machine.device} in {precision}{resumed}"
        )

    def add_up_losses(self) -> None:
        self.progress.loss += self.check_finite(self.losses)
        self.losses = []

    def check_finite(self, numbers: list[Tensor]) -> float:
        if not math.isfinite(total := float(sum(numbers))):
            raise InputError(
                f"{self.path}: the loss is not finite by step {self.progress.step}; any earlier "
                "checkpoint is kept. Lower --lr or, if you changed the model, "
                "see that it reads no padding"
            )
        return total

    def check_scaler(self) -> None:
        """On an overflow, the scaler skips the step and halves its scale, from 65,536."""
        if not self.scaler.is_enabled():
            return
        counts = (state.get("step", 1) for state in self.optimizer.state.values())
        ended_untrained = self.share_done() == 1 and not next(counts, 0)
        if self.scaler.get_scale() < 1 or ended_untrained:
            raise InputError(
                f"{self.path}: the gradients overflow float16, so the steps are skipped and "
                "nothing is learnt; train a new run with --float32, or with a lower --lr"
            )

    def save(self, periodic: bool = False) -> None:
        """Write the checkpoint if there is anything new, then the log that goes with it."""
        now, started = self.progress, time.monotonic()
        if self.machine.rank == 0 and self.saved_as != (now.epoch, now.step):
            self.add_up_losses()
            self.check_finite([weight.detach().sum() for weight in self.model.parameters()])
            now.seconds = started - self.began
            state = {self.names[n]: s for n, s in self.optimizer.state_dict()["state"].items()}
            changing = {
                "progress": asdict(now),
                "weights": self.model.state_dict(),
                "optimizer": {type(self.optimizer).__name__: state},
                "scaler": self.scaler.state_dict(),
                "probe": self.probe(self.model),
            }
            try:
                with replacing(self.path / NAME, "wb") as file:
                    torch.save(self.about | changing, file)
                self.saved_as = now.epoch, now.step
            except InputError as error:
                if not periodic:
                    raise
                say(f"{error}. Training goes on, and the next save will try again")
        self.write_log()
        self.next_save = started + max(SAVE_SECONDS, (time.monotonic() - started) / SAVE_SHARE)

    def write_log(self) -> None:
        """The checkpoint holds the log too, so training goes on if this fails."""
        if self.machine.rank or not self.progress.log:
            return
        try:
            with folders.writing(self.path / "log.csv") as file:
                writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                writer.writeheader()
                writer.writerows(self.progress.log)
        except InputError as error:
            if str(error) != self.log_fault:
                say(f"{error}. Training goes on, and the same command will write the log")
            self.log_fault = str(error)
