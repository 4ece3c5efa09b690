"""Train with some flags and score held-out videos: what the tables of docs/results.md share."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

import train
from plumbing.reading import shards

FOLDS = 4


class Fold(NamedTuple):
    train: list[Path]
    validate: list[Path]


def folds_of(paths: list[str]) -> list[Fold]:
    """The data's own validation split or, if it has none, each quarter of its shards in turn."""
    files = shards.assign(paths, told={}, training=True)
    if files["validate"]:
        return [Fold(files["train"], files["validate"])]
    quarters = [files["train"][k::FOLDS] for k in range(FOLDS)]
    return [Fold([file for file in files["train"] if file not in part], part) for part in quarters]


def trial(fold: Fold, *flags: object) -> tuple[Path, train.Found]:
    """The run, and its predictions for the whole validation split. A stopped trial continues."""
    with redirect_stdout(sys.stderr):
        run = train.fit("--train", *fold.train, *flags)
        return run, train.predict_shards(train.load_model(run), fold.validate)


def spread(scores: list[float]) -> str:
    return f"{np.mean(scores):.3f}" + (f" ± {np.std(scores, ddof=1):.3f}" if scores[1:] else "")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
