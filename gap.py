"""Scoring: GAP, Hit@1 and PERR, and the submission CSV.

`python gap.py FILE.csv --data PATH...` scores anyone's submission.
"""

import argparse
import csv
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

import splits
import yt8m
from plumbing import AnyPath, InputError, clean_exit, read_table, replacing

TOP = 20  # predictions that count for each video
HEADER = ("VideoId", "LabelConfidencePairs")
Array = np.ndarray | torch.Tensor


def average_precision(scores: np.ndarray, hits: np.ndarray, positives: int) -> float:
    """Sum the precision at each hit, and divide by the number of all true labels.

    At the k-th best hit, precision = k / (k + the misses that score at least as high).
    """
    misses = np.sort(scores[~hits])
    k = np.arange(1, np.count_nonzero(hits) + 1)
    misses_above = len(misses) - np.searchsorted(misses, np.sort(scores[hits]))[::-1]
    return float((k / (k + misses_above)).sum() / positives) if positives else 0.0


def best(scores: np.ndarray, count: int = TOP) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` best labels and their scores, in no order, chosen blind to the truth."""
    count = min(count, scores.shape[1])
    labels = np.argpartition(scores, -count)[:, -count:].astype(np.int32)
    chosen = np.take_along_axis(scores, labels, 1)
    if np.isnan(chosen).any():  # NaN sorts above every number
        raise InputError("the scores hold NaN; check the model that made them")
    return labels, chosen


def gap(scores: Array, labels: Array) -> float:
    """Global average precision of (N, classes) scores against 0/1 labels."""
    if scores.ndim != 2 or tuple(scores.shape) != tuple(labels.shape) or 0 in scores.shape:
        raise InputError(f"give two (N, classes) arrays, not {scores.shape} and {labels.shape}")

    def top(start: int) -> tuple[np.ndarray, np.ndarray, int]:
        rows = slice(start, start + 128)
        chosen, confidence = best(as_numpy(scores[rows]))
        truth = as_numpy(labels[rows]).astype(bool, copy=False)
        return confidence, np.take_along_axis(truth, chosen, 1), int(np.count_nonzero(truth))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # numpy lets go of the GIL
        confidence, hits, positives = zip(*pool.map(top, range(0, len(scores), 128)), strict=True)
    return average_precision(np.concatenate(confidence), np.concatenate(hits), sum(positives))


def as_numpy(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)


class Predictions(NamedTuple):
    """All that the scores and the submission need to know of N videos."""

    ids: list[str]
    labels: np.ndarray  # (N, 20), best first
    scores: np.ndarray  # (N, 20)
    hits: np.ndarray  # (N, 20) bool
    truths: np.ndarray  # the true labels of all the videos, end to end
    hit_at_one: np.ndarray  # (N,) bool
    perr: np.ndarray  # (N,) precision among a video's n best, n being its number of labels

    def gap(self) -> float:
        return average_precision(self.scores, self.hits, len(self.truths))

    def summary(self) -> str:
        hit, perr = self.hit_at_one.mean(), self.perr.mean()
        return f"GAP {self.gap():.5f}  Hit@1 {hit:.5f}  PERR {perr:.5f}"

    def by_class(self, at_least: int) -> dict[int, float]:
        """Average precision, within the top 20s, of each class with that many true videos."""
        order = np.argsort(self.labels, axis=None)
        labels, scores, hits = (a.ravel()[order] for a in (self.labels, self.scores, self.hits))
        precision = {}
        for label, positives in enumerate(np.bincount(self.truths).tolist()):
            if positives >= at_least:
                rows = slice(*np.searchsorted(labels, np.array([label, label + 1], labels.dtype)))
                precision[label] = average_precision(scores[rows], hits[rows], positives)
        return precision


def keep_best(ids: list[str], scores: Array, labels: Array) -> Predictions:
    """Reduce a batch of (B, classes) scores to its top 20s."""
    truth = as_numpy(labels).astype(bool, copy=False)
    most = int(np.count_nonzero(truth, 1).max())  # PERR looks further for a video with 21 labels
    return judge(ids, *best(as_numpy(scores), max(TOP, most)), truth)


def judge(ids: list[str], labels: np.ndarray, scores: np.ndarray, truth: np.ndarray) -> Predictions:
    """Compare (B, k) labels and scores with the (B, classes) truth. Label -1 is an empty place."""
    hits = np.take_along_axis(truth, labels, 1) & (labels >= 0)
    videos, truths = np.divmod(np.flatnonzero(truth), truth.shape[1])
    counts = np.bincount(videos, minlength=len(ids))
    ranked = np.take_along_axis(hits, np.lexsort((hits, -scores)), 1)  # in a tie, misses first
    perr = (ranked & (np.arange(ranked.shape[1]) < counts[:, None])).sum(1) / counts.clip(1)
    order = np.lexsort((labels, -scores))[:, :TOP]
    labels, scores, hits = (np.take_along_axis(a, order, 1) for a in (labels, scores, hits))
    return Predictions(ids, labels, scores, hits, truths, ranked[:, 0].copy(), perr)


def join(parts: Iterable[Predictions]) -> Predictions:
    ids, *arrays = zip(*parts, strict=True)
    return Predictions(list(itertools.chain(*ids)), *map(np.concatenate, arrays))


def write_submission(path: AnyPath, predictions: Predictions) -> None:
    layout = " ".join(["%d %.9g"] * predictions.labels.shape[1])  # nine digits pin down a float32
    with replacing(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(HEADER)
        for id, labels, scores in zip(*predictions[:3], strict=True):
            pairs = [0] * (2 * len(labels))
            pairs[::2], pairs[1::2] = labels.tolist(), scores.tolist()
            writer.writerow([id, layout % tuple(pairs)])


def name_topics(predictions: Predictions, names: list[str]) -> Iterator[str]:
    """Lines that show five videos' topics and, given labels, the best and the worst topics."""

    def listed(pairs: Iterable[tuple[int, float]]) -> str:
        return ", ".join(f"{names[label]} {p:.2f}" for label, p in itertools.islice(pairs, 5))

    for row, id in enumerate(predictions.ids[:5]):
        pairs = zip(predictions.labels[row], predictions.scores[row], strict=True)
        yield f"{id}: {listed(pairs)}"
    if precision := predictions.by_class(at_least=5) or predictions.by_class(at_least=1):
        ranked = sorted(precision.items(), key=lambda pair: pair[1])
        yield f"best topics by average precision: {listed(reversed(ranked))}"
        yield f"worst topics by average precision: {listed(ranked)}"


Row = tuple[str, list[int], list[float], Sequence[int]]  # id, labels, scores, true labels


def read_submission(path: AnyPath, truth: dict[str, Sequence[int]], classes: int) -> Iterator[Row]:
    """The file's rows, checked. Each video read is taken out of `truth`."""
    known = set(truth)
    for line, id, text in read_table(path, HEADER):
        id, words = id if id in known else id.strip(), text.split()
        try:
            if id not in known:
                raise ValueError(f"the id {id!r} is not in --data; check both")
            if id not in truth:
                raise ValueError(f"the id {id!r} is repeated; keep one row")
            labels, scores = parse_pairs(words)
            if labels and not 0 <= min(labels) <= max(labels) < classes:
                raise ValueError(f"a label is outside 0 to {classes - 1}; check the release")
            if len(set(labels)) < len(labels):
                raise ValueError("a label is repeated; give each one once")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        yield id, labels, scores, truth.pop(id)


def parse_pairs(words: list[str]) -> tuple[list[int], list[float]]:
    try:
        labels, scores = list(map(int, words[::2])), list(map(float, words[1::2]))
        if len(labels) != len(scores):
            raise ValueError("a label has no score")
        if not all(map(math.isfinite, scores)):
            raise ValueError("a score is not finite")
    except ValueError as error:
        raise ValueError(f"{error}; write pairs such as '12 0.98 7 0.41'") from None
    return labels, scores


def judge_rows(rows: list[Row]) -> Predictions:
    classes = 1 + max(max([0, *given, *true]) for _, given, _, true in rows)
    shape = len(rows), max(TOP, *(len(row[1]) for row in rows))
    labels, scores = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    truth = np.zeros((len(rows), classes), bool)
    for r, (_, given, confidence, true) in enumerate(rows):
        labels[r, : len(given)], scores[r, : len(given)] = given, confidence
        truth[r].put(true, True)
    return judge([row[0] for row in rows], labels, scores, truth)


def score_submission(path: AnyPath, data: list[str]) -> tuple[Predictions, int]:
    """The file's predictions for every labelled video, and how many videos it leaves out."""
    shards = [shard for shard in splits.survey(data) if shard.labelled]
    # A whole download may be given: then, as in train.py, its validation split is what is scored.
    shards = [shard for shard in shards if yt8m.split_of(shard.path) == "validate"] or shards
    if not shards:
        raise InputError(f"{data[0]}: no labels to score against; give validation shards")
    truth: dict[str, Sequence[int]] = {}
    for shard in shards:
        for video in yt8m.read_videos(shard.path):
            if truth.setdefault(video.id, video.labels) is not video.labels:
                raise InputError(f"{shard.path}: the id {video.id!r} is repeated; make ids unique")
    classes = yt8m.CLASSES.get(splits.release_of(shards) or 0, yt8m.MAX_CLASSES)
    rows, parts = read_submission(path, truth, classes), []
    while chunk := list(itertools.islice(rows, 256)):
        parts.append(judge_rows(chunk))
    missing: list[Row] = [(id, [], [], true) for id, true in truth.items()]  # their labels count
    parts += [judge_rows(missing[r : r + 256]) for r in range(0, len(missing), 256)]
    return join(parts), len(missing)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score a Kaggle submission against its shards.")
    parser.add_argument("file", metavar="FILE.csv")
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH", help="labelled shards")
    args = parser.parse_args()
    with clean_exit():
        predictions, missing = score_submission(args.file, args.data)
    print(predictions.summary())
    print(f"{len(predictions.ids):,} videos, {missing:,} missing from the file")


if __name__ == "__main__":
    main()
