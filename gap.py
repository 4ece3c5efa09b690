"""Scoring: GAP, Hit@1 and PERR, and the submission CSV.

`python gap.py FILE.csv --data PATH...` scores anyone's submission.
"""

import csv
import re
from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from yt8m import InputError

TOP = 20  # predictions that count for each video
SUBMISSION = "VideoId", "LabelConfidencePairs"  # Kaggle's header
Array = ArrayLike | Tensor


def gap(scores: Array, labels: Array, top: int = TOP) -> float:
    """Global average precision of (N, classes) scores against 0/1 labels.

    Take each video's `top` best predictions, and rank those of all the videos together.
    A true label outside its video's best counts as missed.
    """
    kept = best(scores, labels, top)  # (N, top) scores, and whether each is a hit
    return average_precision(kept.scores, kept.hits, positives=len(kept.true_labels))


def average_precision(scores: ArrayLike, hits: ArrayLike, positives: int) -> float:
    """Sum the precision at each correct prediction, and divide by the number of true labels."""
    ranked = by_score(np.ravel(scores), np.ravel(hits).astype(bool))
    precision = ranked.cumsum() / np.arange(1, len(ranked) + 1)  # correct so far / seen so far
    return float(precision[ranked].sum() / positives) if positives else 0.0


def by_score(scores: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The hits, best score first. A tie never favours the truth: its misses come first."""
    order = np.lexsort((~hits, scores))[..., ::-1]  # by the last key first
    return np.take_along_axis(hits, order, axis=-1)


class Predictions(NamedTuple):
    """All that the scores and the submission need to know of N videos."""

    predicted: np.ndarray  # (N, 20) labels, best first
    scores: np.ndarray  # (N, 20)
    hits: np.ndarray  # (N, 20) bool: whether that label is true
    true_labels: np.ndarray  # of all the videos, end to end
    counts: np.ndarray  # (N,) how many of them each video has
    hit_at_one: np.ndarray  # (N,) bool: whether its best prediction is true
    perr: np.ndarray  # (N,) precision among its n best, n being its count

    def gap(self) -> float:
        return average_precision(self.scores, self.hits, positives=len(self.true_labels))

    def report(self) -> dict[str, float]:
        hit, perr = float(self.hit_at_one.mean()), float(self.perr.mean())
        return {"gap": self.gap(), "hit_at_one": hit, "perr": perr, "videos": len(self.counts)}


def best(scores: Array, labels: Array, top: int = TOP) -> Predictions:
    """Each video's `top` best predictions, chosen blind to the truth and then marked against it."""
    scores, labels = as_tensors(scores, labels)
    truth = labels.numpy(force=True).astype(bool, copy=False)
    videos, true_labels = np.divmod(np.flatnonzero(truth), truth.shape[1])  # a faster nonzero()
    counts = np.bincount(videos, minlength=len(truth))

    depth = min(max(top, int(counts.max())), truth.shape[1])  # PERR may look beyond `top`
    confidence, chosen = (tensor.numpy(force=True) for tensor in scores.topk(depth))
    hits = np.take_along_axis(truth, chosen, axis=1)
    hits &= confidence > -np.inf  # which stands for "not predicted"

    hit_at_one, perr = hit_and_perr(confidence, hits, counts)
    predicted, kept = chosen[:, :top].astype(np.int32), confidence[:, :top].copy()
    return Predictions(predicted, kept, hits[:, :top], true_labels, counts, hit_at_one, perr)


def hit_and_perr(scores: np.ndarray, hits: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """The starter code's two other scores, which rank each video by itself."""
    ranked = by_score(scores, hits)
    among_n_best = np.arange(ranked.shape[1]) < counts[:, None]
    return [ranked[:, 0].copy(), (ranked & among_n_best).sum(1) / counts.clip(min=1)]


def join(parts: Iterable[Predictions]) -> Predictions:
    return Predictions(*map(np.concatenate, zip(*parts, strict=True)))


def write_submission(file: IO[str], ids: list[str], predictions: Predictions) -> None:
    """Kaggle's format: a row for each video, such as `abcd,12 0.98 7 0.41`."""
    pair = "%d %.9g"  # nine digits pin down a float32
    layout = " ".join([pair] * predictions.predicted.shape[1])
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(SUBMISSION)
    for id, labels, scores in zip(ids, predictions.predicted, predictions.scores, strict=True):
        pairs = [0] * (2 * len(labels))
        pairs[::2], pairs[1::2] = labels.tolist(), scores.tolist()
        writer.writerow([to_cell(id), layout % tuple(pairs)])


FORMULA = re.compile(r"'*\s*[=+@-]")  # how a spreadsheet's formulas begin, or our escape of one


def to_cell(id: str) -> str:
    """An apostrophe keeps a spreadsheet from running an id. Kaggle needs Google's unchanged."""
    return f"'{id}" if FORMULA.match(id) and not re.fullmatch(r"[\w-]+", id, re.ASCII) else id


# Beyond the paper.


def mean_average_precision(scores: Array, labels: Array) -> float:
    """AudioSet's usual score. Each class that has a true video ranks all the videos."""
    scores, labels = (tensor.numpy(force=True) for tensor in as_tensors(scores, labels))
    each = []
    for p, y in zip(scores.T, labels.T, strict=True):
        if y.any():  # as in scikit-learn, equal scores share the precision at their group's end
            true, every = np.sort(p[y]), np.sort(p)
            correct = len(true) - true.searchsorted(true)  # true videos that score at least this
            seen = len(every) - every.searchsorted(true)
            each.append(np.mean(correct / seen))
    return float(np.mean(each)) if each else 0.0


# Checks.


def as_tensors(scores: Array, labels: Array) -> tuple[Tensor, Tensor]:
    def convert(x: Array) -> Tensor:
        if isinstance(x, Tensor):
            return x.detach()
        return torch.from_numpy(np.require(x, requirements=["C", "W"]))  # contiguous, writable

    scores, labels = convert(scores), convert(labels)
    if scores.ndim != 2 or scores.shape != labels.shape or 0 in scores.shape:
        shapes = f"{tuple(scores.shape)} and {tuple(labels.shape)}"
        raise InputError(f"give scores and 0/1 labels, both (N, classes), not {shapes}")
    if labels.dtype != torch.bool and labels.count_nonzero() != (labels == 1).sum():
        raise InputError("the labels are not all 0 or 1; give the scores first, then the labels")
    if scores.max().isnan():  # NaN ranks above every number
        raise InputError("the scores hold NaN; check the model that made them")
    return scores if scores.dtype == torch.float32 else scores.double(), labels.bool()


def main(argv: list[str] | None = None) -> None:
    from plumbing.running import scoring  # here, so that the rest of this file works by itself

    scoring.main(argv)


if __name__ == "__main__":
    main()
