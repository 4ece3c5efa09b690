"""A run's progress: counting its steps, log.csv, the checkpoint and resuming from it."""

import csv
import hashlib
import json
import time
import zipfile
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import data
import gap
import splits
from data import Batch
from flags import Recipe
from machine import Machine, Meter
from models import Model, Settings
from plumbing import InputError, replacing
from splits import Shard, Splits

FORMAT = 1
CHECKPOINT = "checkpoint.pt"
SAVE_SECONDS = 120
COLUMNS = ["videos", "epoch", "step", "seconds", "lr", "loss", "batch_gap", "validation_gap"]


def read_checkpoint(run: Path) -> dict[str, Any]:
    path = run if run.is_file() else run / CHECKPOINT
    if not path.exists():
        raise InputError(f"{run}: no {CHECKPOINT} here; give a folder that training wrote")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's CRCs
            if archive.testzip():
                raise ValueError
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        later = saved["format"] > FORMAT
    except PermissionError:
        raise
    except Exception:  # damage surfaces as any of a dozen errors from zipfile, pickle and torch
        raise InputError(
            f"{path}: damaged, or not a checkpoint of ours; restore it, or delete it to start again"
        ) from None
    if later:
        raise InputError(f"{path}: format {saved['format']} is from a later version; upgrade yt8m")
    return saved


def restore_model(saved: dict[str, Any]) -> Model:
    with torch.device("meta"):  # no time spent on initial weights
        model = Model(Settings(**saved["settings"]))
    model.load_state_dict(saved["weights"], assign=True)
    return model.eval()


def load_model(run: str | Path) -> Model:
    """A run's trained model, on the CPU and ready to predict."""
    return restore_model(read_checkpoint(Path(run)))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def version_of(saved: dict[str, Any]) -> str:
    """Tells these weights from any others."""
    return f"{digest(saved['identity'])} at step {saved['progress']['step']}"


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    found = []
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name), new.get(name)
        if was != now and isinstance(was, list) and isinstance(now, list):
            changed = sorted({key.rsplit(" ", 1)[0] for key in {*was} ^ {*now}})
            found.append(f"the {name} differ ({', '.join(changed[:3])})")
        elif was != now:
            was, now = ("the default" if value is None else value for value in (was, now))
            found.append(f"--{name.replace('_', '-')} was {was}, now {now}")
    return found


class Report(NamedTuple):
    """What a process tells the others about its next batch."""

    videos: int
    size: float
    group: int
    last: bool
    stop: bool  # whether it got Ctrl-C or SIGTERM


@dataclass
class Progress:
    epoch: int = 0  # finished epochs
    step: int = 0
    videos: int = 0  # trained on, by all processes
    seconds: float = 0.0
    size: float = 0.0  # bytes of shards trained on in this epoch
    taken: list[int] = field(default_factory=list)  # batches from each group of shards
    finished: list[bool] = field(default_factory=list)
    log: list[dict[str, float]] = field(default_factory=list)

    def advance(self, reports: list[Report]) -> int:
        """Count one step of all processes. Returns its number of videos."""
        self.step += 1
        for report in reports:
            if report.videos:
                self.videos += report.videos
                self.size += report.size
                self.taken[report.group] += 1
                self.finished[report.group] = report.last
        return sum(report.videos for report in reports)

    def row_is_due(self) -> bool:
        """The log thins out as the run goes on, but always has the end of an epoch."""
        every = 1 if self.step < 20 else 10 if self.step < 1000 else 50
        return self.step % every == 0 or all(self.finished)


class Run:
    """All that training changes. If the folder holds this same run, it carries on from there."""

    def __init__(
        self,
        folder: Path,
        identity: dict[str, Any],  # the flags and the shards: what makes two runs the same
        shards: list[Shard],  # those that each epoch reads
        release: int | None,
        model: Model,
        recipe: Recipe,
        machine: Machine,
    ) -> None:
        self.folder, self.identity, self.release, self.machine = folder, identity, release, machine
        self.editions = [splits.edition(shard) for shard in shards]
        self.progress = Progress()
        saved = read_checkpoint(folder) if (folder / CHECKPOINT).exists() else None
        if saved:
            self.check_same(saved)
            model, recipe = restore_model(saved), Recipe(**saved["recipe"])
            self.progress = Progress(**saved["progress"])
        self.model, self.recipe = model.to(machine.device), recipe
        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        vectors = [weight for weight in model.parameters() if weight.ndim == 1]
        groups: list[Any] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        self.scaler = torch.amp.GradScaler(enabled=machine.dtype == torch.float16)
        if saved:
            self.optimizer.load_state_dict(saved["optimizer"])
            if saved["scaler"]:  # a run begun on a CPU has none
                self.scaler.load_state_dict(saved["scaler"])
        if len(set(machine.share((digest(identity), self.progress.step)))) > 1:
            raise InputError(f"{folder}: the machines see different files; use a shared drive")
        folder.mkdir(parents=True, exist_ok=True)
        self.loss = self.logits = torch.zeros(())  # of the latest step
        self.saved_as = self.progress.epoch, self.progress.step
        self.saved_at = time.monotonic()
        self.began = self.saved_at - self.progress.seconds

    def check_same(self, saved: dict[str, Any]) -> None:
        old, new = saved["identity"], self.identity
        # Test shards change no weight. They matter only if test.csv would lose some of its rows.
        if not new["test shards"] or set(old["test shards"]) <= set(new["test shards"]):
            old = old | {"test shards": new["test shards"]}
        found = differences(old, new)
        if saved["progress"]["epoch"]:  # until then, a broken download may still be replaced
            found = found or differences({"shards": saved["editions"]}, {"shards": self.editions})
        if found:
            raise InputError(
                f"{self.folder} holds another run: {'; '.join(found)}. Use another --out"
            )

    def check_finite(self, *tensors: torch.Tensor) -> None:
        if not all(tensor.sum().isfinite() for tensor in (self.loss, *tensors)):
            raise InputError(
                f"{self.folder}: the loss is not finite at step {self.progress.step}; "
                "any earlier checkpoint is kept. Train again with a lower --lr"
            )

    def describe(self, shards: Splits) -> str:
        parameters = sum(weight.numel() for weight in self.model.parameters())
        precision = str(self.machine.dtype).removeprefix("torch.")
        resumed = f", continuing after {self.progress.videos:,} videos"
        counts = ", ".join(f"{len(shards[split]):,} {split}" for split in shards)
        return (
            f"shards: {counts}\n"
            f"{self.folder}: {parameters:,} parameters, {self.model.settings.classes} classes, "
            f"{self.recipe.epochs} epochs on {self.machine.device} in {precision}"
        ) + (resumed if self.progress.videos else "")

    def steps(self, epoch: data.Epoch, total: int) -> Generator[tuple[Batch, float], None, None]:
        """Each batch, with the share of the run that is over. All processes take equally many.

        `total` is the epoch's size in bytes of shards.
        """
        now, machine = self.progress, self.machine
        idle = data.nothing(epoch.classes)  # a process whose shards have run out steps on with this
        meter = Meter(machine, (now.epoch + now.size / total) / self.recipe.epochs)
        title, scores = f"epoch {now.epoch + 1}/{self.recipe.epochs}", ""
        with closing(machine.read(epoch)) as batches:
            while not all(now.finished):
                with meter.waiting():
                    batch = next(batches, idle)
                ours = Report(len(batch.ids), batch.size, batch.group, batch.last, machine.stopping)
                reports = machine.share(ours)  # one from each process
                if any(report.stop for report in reports):
                    return
                middle = now.size + sum(report.size for report in reports) / 2  # of this step
                done = (now.epoch + middle / total) / self.recipe.epochs
                yield batch, done
                meter.videos += now.advance(reports)
                if now.row_is_due():  # the only time that we wait for a GPU
                    scores = self.record(batch)
                meter.show(title + scores, done, always=all(now.finished))
                if time.monotonic() - self.saved_at > SAVE_SECONDS:
                    self.save()

    def record(self, batch: Batch) -> str:
        """Log the largest of the processes' latest minibatches, and put it in words."""
        self.check_finite()
        logits, lr = self.logits, self.optimizer.param_groups[0]["lr"]
        ours = len(batch.ids), self.loss.item() / len(logits), gap.gap(logits, batch.labels)
        videos, loss, score = max(self.machine.share(ours))
        now, seconds = self.progress, round(time.monotonic() - self.began, 3)
        leftover = all(now.finished) and videos < self.recipe.batch_size / 2
        if leftover and now.log and now.log[-1]["epoch"] > now.epoch:  # too few videos to go by
            loss, score = now.log[-1]["loss"], now.log[-1]["batch_gap"]
        row = now.videos, now.epoch + 1, now.step, seconds, lr, loss, score
        now.log.append(dict(zip(COLUMNS, row, strict=False)))  # validation_gap comes later, if ever
        return f"  loss {loss:.2f}  batch GAP {score:.3f}"

    def next_epoch(self) -> None:
        now = self.progress
        self.progress = replace(now, epoch=now.epoch + 1, size=0.0, taken=[], finished=[])

    def save(self) -> None:
        """Write the checkpoint if there is anything new, then the log that goes with it."""
        now = self.progress
        self.saved_at = time.monotonic()
        if self.machine.rank or not now.step:
            return
        if self.saved_as != (now.epoch, now.step):
            weights = self.model.state_dict()
            self.check_finite(*weights.values())
            now.seconds = self.saved_at - self.began
            saved = {
                "format": FORMAT,
                "identity": self.identity,
                "editions": self.editions,
                "release": self.release,
                "settings": asdict(self.model.settings),
                "recipe": asdict(self.recipe),
                "progress": vars(now),
                "weights": weights,
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
            }
            with replacing(self.folder / CHECKPOINT, "wb") as file:
                torch.save(saved, file)
            self.saved_as = now.epoch, now.step
        with replacing(self.folder / "log.csv") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(now.log)
