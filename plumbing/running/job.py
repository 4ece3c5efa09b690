"""What train.py sees of a command: its videos, its settings, and where the results go."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import data
import gap
from models import Model, Settings
from plumbing.reading import splits, workers
from plumbing.running import folders, runs, scoring
from plumbing.running.machine import Machine
from plumbing.terminal import Meter, say

SAMPLE = 5000  # validation videos to score after each epoch, at most


@dataclass
class Job:
    videos: splits.Splits
    settings: Settings
    recipe: Any
    machine: Machine
    folder: Path
    trained: list[Model]  # those of --predict, or a finished run's
    names: list[str]  # of the classes, from --names
    inherited: dict[str, Tensor]  # the weights of --init
    run: Any  # a `runs.Run`, or None with --predict

    @property
    def steps(self) -> int:
        """In the whole run, for a scheduler that needs to know."""
        return self.run.timeline.steps

    def at(self, step: int) -> tuple[float, int]:
        """The share of the run that is over in the middle of this step, and the videos before."""
        return self.run.timeline.at(step)

    def keeping(self, model: nn.Module, *others: Any) -> AbstractContextManager[runs.Run]:
        """Restore these if the run continues, and save them from now on."""
        return self.run.keeping(model, others)

    def save(self, model: nn.Module) -> Model:
        """Finish the run with this model. Returns it as any later command will load it."""
        return self.run.finish(model)

    @property
    def splits(self) -> list[str]:
        return [split for split in ("validate", "test") if getattr(self.videos, split)]

    def in_order(self, split: str, every: int = 1) -> Iterable[data.Batch]:
        """This process's share of "validate" or "test", or of the validation videos' "sample"."""
        if split == "sample":
            return self.sample
        index = getattr(self.videos, split)
        some = index.keep(np.arange(len(index)) % every == 0)
        videos = data.Videos(some, self.settings.classes, labelled=split == "validate")
        return InOrder(videos, self.recipe.batch_size, self.machine)

    @cached_property
    def sample(self) -> Iterable[data.Batch]:
        """Kept, so that its workers serve every epoch."""
        return self.in_order("validate", every=math.ceil(len(self.videos.validate) / SAMPLE))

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


class InOrder:
    """Batches to predict from. For speed, short clips go up to eight batches at a time."""

    def __init__(self, videos: data.Videos, batch_size: int, machine: Machine) -> None:
        times = int(np.clip(30 // videos.index.rows["frames"].max(initial=1), 1, 8))
        plan = machine.ours(data.plan_in_order(videos.index))
        self.steps = list(videos.steps(plan, times * batch_size))
        self.workers = workers.Workers(videos.batch, machine.workers, machine.cuda)

    def __iter__(self) -> Iterator[data.Batch]:
        meter = Meter()
        for done, batch in enumerate(self.workers.map(self.steps), 1):
            yield batch
            meter.videos += len(batch.ids)
            meter.show("predicting", done / len(self.steps))
