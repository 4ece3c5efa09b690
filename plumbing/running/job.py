"""What train.py sees of a command: its videos, its settings, and where the results go."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import data
import gap
from models import Model, Settings
from plumbing.reading.splits import Splits
from plumbing.reading.workers import Loader
from plumbing.running import folders, scoring, weights
from plumbing.running.machine import Machine
from plumbing.running.runs import Run
from plumbing.terminal import Meter, say

SAMPLE = 5000  # validation videos to score after each epoch, at most


@dataclass
class Job:
    videos: Splits
    settings: Settings
    recipe: Any
    machine: Machine
    folder: Path
    trained: list[Model]  # those of --predict, or a finished run's
    names: list[str]  # of the classes, from --names
    inherited: dict[str, Tensor] = field(default_factory=dict)  # the weights of --init
    _run: Run | None = None  # --predict has none

    @property
    def run(self) -> Run:
        assert self._run
        return self._run

    @property
    def steps(self) -> int:
        """In the whole run, for a scheduler that needs to know."""
        return self.run.timeline.steps

    def at(self, step: int) -> tuple[float, int]:
        """The share of the run that is over in the middle of this step, and the videos before."""
        return self.run.timeline.at(step)

    def keeping(self, model: nn.Module, *others: Any) -> AbstractContextManager[Run]:
        """Restore these if the run continues, and save them from now on."""
        return self.run.keeping(model, others)

    def save(self, model: nn.Module) -> Model:
        """Finish the run with this model. Returns it as any later command will load it."""
        return self.run.finish(weights.unwrap(model)).to(self.machine.device)

    @property
    def splits(self) -> list[str]:
        return [split for split in ("validate", "test") if getattr(self.videos, split)]

    def in_order(self, split: str) -> Iterator[data.Batch]:
        """This process's share of "validate" or "test", or of the validation videos' "sample"."""
        return in_order(self.sample if split == "sample" else self.loader(split), self.machine)

    @cached_property
    def sample(self) -> Loader:
        """Kept, so that its workers serve every epoch."""
        return self.loader("validate", every=math.ceil(len(self.videos.validate) / SAMPLE))

    def loader(self, split: str, every: int = 1) -> Loader:
        index = getattr(self.videos, split)
        some = index.keep(np.arange(len(index)) % every == 0)
        videos = data.Videos(some, self.settings.classes, labelled=split == "validate")
        return prediction_loader(videos, self.recipe.batch_size, self.machine)

    def submit(self, split: str, ids: list[str], predictions: gap.Predictions) -> None:
        """Write validate.csv with its scores, or test.csv for Kaggle."""
        if self.machine.rank > 0:
            return
        with folders.writing(self.folder / f"{split}.csv") as file:
            gap.write_submission(file, ids, predictions)
        for line in scoring.name_topics(ids, predictions, self.names) if self.names else []:
            say(line)
        line = f"{self.folder / split}.csv: {len(ids):,} videos"
        if split == "validate":
            report, baseline = predictions.report(), scoring.frequency_gap(predictions)
            folders.write_json(self.folder / "scores.json", report)
            line += f"  {scoring.SUMMARY.format(**report)}"
            line += f"  (label frequencies alone: {baseline:.3f})"
        say(line)


def prediction_loader(videos: data.Videos, batch_size: int, machine: Machine) -> Loader:
    """For speed, short clips go up to eight batches at a time."""
    longest = videos.index.rows["frames"].max(initial=1)
    times = int(np.clip(30 // longest, 1, 8))
    return Loader(videos, times * batch_size, machine.workers, pin_memory=machine.cuda)


def in_order(loader: Loader, machine: Machine) -> Iterator[data.Batch]:
    plan = np.array_split(data.plan_in_order(loader.videos.index), machine.world)[machine.rank]
    meter = Meter()
    for taken, batch in loader.read(plan):
        yield batch
        meter.videos += taken
        meter.show("predicting", done=meter.videos / len(plan))
