"""Train with some flags and score held-out videos: what the tables of docs/results.md share."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import gap
import index
import runs
import splits
import train
from machine import Machine

FOLDS = 4
MOST = 25_000  # videos to score: every probability of every run is kept in memory


class Fold(NamedTuple):
    train: list[Path]
    held_out: index.Index


def folds_of(paths: list[str]) -> list[Fold]:
    """The data's own validation split or, if it has none, each quarter of its shards in turn."""
    files = splits.assign(paths, told={}, training=True)
    pairs = [(files["train"], files["validate"])]
    if not files["validate"]:
        quarters = [files["train"][k::FOLDS] for k in range(FOLDS)]
        pairs = [([f for f in files["train"] if f not in part], part) for part in quarters]
    folds = []
    for training, validation in pairs:
        videos = splits.survey({"train": training, "validate": validation})
        wanted = splits.held_out(videos.validate, splits.seen_in(videos.train))
        folds.append(Fold(training, videos.validate.keep(wanted & (wanted.cumsum() <= MOST))))
    return folds


def fit(fold: Fold, flags: list[str], out: Path) -> Path:
    """A finished run is not trained again, so a stopped experiment continues."""
    with redirect_stdout(sys.stderr):
        train.main(["--train", *map(str, fold.train), *flags, "--out", str(out)])
    return out


@torch.no_grad()
def predict(run: Path, videos: index.Index, crops: int | None = None) -> tuple[Tensor, Tensor]:
    """(N, classes) probabilities and labels."""
    machine = Machine()
    model = runs.load_model(run).to(machine.device)
    loader = data.Loader(data.Videos(videos, model.settings.classes), batch_size=256)
    probabilities, labels = [], []
    for _, batch in loader.read(data.plan_in_order(videos)):
        frames = machine.move(batch.frames)
        probabilities.append(train.average_crops(model, frames, batch.lengths, crops).cpu())
        labels.append(batch.labels)
    return torch.cat(probabilities), torch.cat(labels)


def mean_average_precision(probabilities: Tensor, labels: Tensor) -> float:
    """AudioSet's usual score: each class that occurs is ranked by itself."""
    columns = zip(probabilities.T.numpy(), labels.T.numpy(), strict=True)
    return float(np.mean([gap.average_precision(p, y, y.sum()) for p, y in columns if y.any()]))


def spread(scores: list[float]) -> str:
    return f"{np.mean(scores):.3f}" + (f" ± {np.std(scores, ddof=1):.3f}" if scores[1:] else "")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
