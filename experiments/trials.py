"""Train with some flags and score held-out videos: what the tables of docs/results.md share."""

import json
import re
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
    if len(files["train"]) < FOLDS:
        sys.exit(f"error: {paths[0]}: give validation shards, or {FOLDS} to cross-validate")
    quarters = [files["train"][k::FOLDS] for k in range(FOLDS)]
    return [Fold([file for file in files["train"] if file not in part], part) for part in quarters]


def trial(fold: Fold, *flags: object) -> Path:
    with redirect_stdout(sys.stderr):
        return train.fit("--train", fold.train, "--validate", fold.validate, *flags)


def held_out(run: Path, fold: Fold, crops: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities and labels of the validation videos that the run was not trained on."""
    with redirect_stdout(sys.stderr):
        found = train.predict_shards(train.load_model(run), fold.validate, crops)
    return found.probabilities[~found.trained_on], found.labels[~found.trained_on]


def about(run: Path) -> dict:
    return json.loads((run / "settings.json").read_text())


def command_of(run: Path, without: str) -> str:
    """Less some flags, such as "seed|out", and their values. Runs of 0.3 and before kept none."""
    return re.sub(rf" --({without})\b(?!-)((?! --).)*", "", about(run).get("command", str(run)))


def spread(scores: list[float]) -> str:
    return f"{np.mean(scores):.3f}" + (f" ± {np.std(scores, ddof=1):.3f}" if scores[1:] else "")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
