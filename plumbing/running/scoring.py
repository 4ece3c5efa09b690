"""The command `python gap.py FILE.csv`, which scores anyone's submission; and a score's context."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from gap import FORMULA, SUBMISSION, TOP, Predictions, average_precision, best, join
from plumbing.reading import classes, splits
from plumbing.reading.index import Index, fingerprint
from plumbing.reading.tables import read_table
from plumbing.running.flags import PATHS, path
from plumbing.terminal import Parser, clean_exit
from yt8m import CLASSES, MAX_CLASSES, AnyPath, InputError, check_range

Pairs = tuple[list[int], list[float]]  # a row's labels and their scores
Row = tuple[list[int], list[float], list[int]]  # those, and its true labels
SUMMARY = "GAP {gap:.5f}  Hit@1 {hit_at_one:.5f}  PERR {perr:.5f}"  # of a report


def main(argv: list[str] | None) -> None:
    parser = Parser(description="Score a Kaggle submission against its shards.")
    add = parser.add_argument
    add("file", type=path, metavar="FILE.csv")
    add("--data", **PATHS, help="labelled shards, whose names give their splits")
    add("--validate", **PATHS, help="shards to score against, whatever their names")
    add("--train", **PATHS, help="shards whose videos are left out")
    add("--classes", type=int, metavar="N", help="of the model; default: the release's")
    with clean_exit():
        args = parser.parse_args(argv)
        if not args.data + args.validate:
            parser.error("give labelled shards, with --data PATH")
        check_range("--classes", args.classes, 1, MAX_CLASSES)
        told = {"train": args.train, "validate": args.validate}
        videos, train = splits.for_scoring(args.data, told)
        size = classes.for_reading(videos, args.classes, otherwise=MAX_CLASSES)
        seen = splits.Seen(own=size not in CLASSES.values()).adding(train)
        score(args.file, videos, seen.held_out(videos), size)


def score(path: AnyPath, videos: Index, waiting: np.ndarray, classes: int) -> None:
    predictions = join(judge(read_submission(path, videos, waiting, classes)))
    missing = int(waiting.sum())
    print(SUMMARY.format(**predictions.report()))
    print(f"{len(predictions.counts):,} videos, {missing:,} missing from the file")
    if 0 < missing < len(predictions.counts):
        positives = predictions.counts[:-missing].sum()
        alone = average_precision(predictions.scores, predictions.hits, positives)
        print(f"the videos in the file alone score {alone:.5f}")


def judge(rows: Iterator[Row]) -> Iterator[Predictions]:
    """Spread the rows over all the classes, 64 at a time, for `best` to mark."""
    while chunk := list(itertools.islice(rows, 64)):
        classes = 1 + max(max([TOP, *given, *true]) for given, _, true in chunk)
        scores = np.full((len(chunk), classes), -np.inf)
        labels = np.zeros((len(chunk), classes), bool)
        for row, (given, confidence, true) in enumerate(chunk):
            scores[row].put(given, confidence)
            labels[row].put(true, True)
        yield best(scores, labels)


def read_submission(path: AnyPath, videos: Index, waiting: np.ndarray, size: int) -> Iterator[Row]:
    """A row for each video that is `waiting`. Those that the file has are struck off."""
    numbers = {id: number for number, id in enumerate(videos.rows["id"].tolist())}
    read = bytearray(len(videos))
    for line, cell, text in read_table(path, SUBMISSION):
        id = from_cell(cell)  # its spaces may be a part of it
        id = id if fingerprint(id.encode()) in numbers else from_cell(cell.strip())
        number = numbers.get(fingerprint(id.encode()))
        try:
            if number is None:
                fix = "check --data, and that no spreadsheet has made it a number or a date"
                raise ValueError(f"the id {id!r} is not among the labelled videos; {fix}")
            if read[number]:
                raise ValueError(f"the id {id!r} is repeated; keep one row")
            pairs = parse_pairs(text.split(), size)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        read[number] = True
        if waiting[number]:
            waiting[number] = False
            yield *pairs, videos.labels_of(number)
    for number in np.flatnonzero(waiting).tolist():  # not in the file, but they count
        yield [], [], videos.labels_of(number)


def parse_pairs(words: list[str], classes: int) -> Pairs:
    try:
        labels, scores = list(map(int, words[::2])), list(map(float, words[1::2]))
        if all(map(str.isdigit, words)) and max(scores, default=0) > 1:
            raise ValueError("these look like labels with no scores")
        if len(labels) != len(scores):
            raise ValueError("a label has no score")
        if not all(map(math.isfinite, scores)):
            raise ValueError("a score is not finite")
    except ValueError as error:
        raise ValueError(f"{error}; write pairs such as '12 0.98 7 0.41'") from None
    if labels and not 0 <= min(labels) <= max(labels) < classes:
        fix = "check the release, or give the model's --classes"
        raise ValueError(f"a label is outside 0 to {classes - 1}; {fix}")
    if len(set(labels)) < len(labels):
        raise ValueError("a label is repeated; give each one once")
    return labels, scores


def from_cell(cell: str) -> str:
    """Undoes `gap.to_cell`."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


# What train.py prints beside a score.


def frequency_gap(predictions: Predictions) -> float:
    """The GAP of knowing nothing but these videos' commonest labels, and giving those to all."""
    truths, N = predictions.true_labels, len(predictions.counts)
    videos = np.repeat(np.arange(N), predictions.counts)
    hits = np.zeros((TOP, N), bool)
    for rank, label in enumerate(np.argsort(-np.bincount(truths), kind="stable")[:TOP]):
        hits[rank, videos[truths == label]] = True
    return average_precision(-np.arange(hits.size), hits, positives=len(truths))


def by_class(predictions: Predictions) -> Iterator[tuple[int, float]]:
    """Average precision, within the top 20s, of each class with five true videos, else with one."""
    order = np.argsort(predictions.predicted, axis=None)
    labels, scores, hits = (array.ravel()[order] for array in predictions[:3])
    counts = np.bincount(predictions.true_labels)
    starts = np.searchsorted(labels, np.arange(len(counts) + 1))
    for label in np.flatnonzero(counts >= (5 if (counts >= 5).any() else 1)).tolist():
        rows = slice(starts[label], starts[label + 1])
        yield label, average_precision(scores[rows], hits[rows], int(counts[label]))


def name_topics(ids: list[str], predictions: Predictions, names: list[str]) -> Iterator[str]:
    """Lines that show five videos' topics and, given labels, the best and the worst topics."""

    def listed(pairs: Iterable[tuple[int, float]]) -> str:
        return ", ".join(f"{names[label]} {p:.2f}" for label, p in itertools.islice(pairs, 5))

    truths = np.split(predictions.true_labels, predictions.counts[:5].cumsum())
    for row, id in enumerate(ids[:5]):
        pairs = zip(predictions.predicted[row], predictions.scores[row], strict=True)
        true = ", ".join(names[label] for label in truths[row])
        yield f"{id}: {listed(pairs)}" + (f"  (true: {true})" if true else "")
    if ranked := sorted(by_class(predictions), key=lambda pair: pair[1]):
        yield f"best topics by average precision: {listed(reversed(ranked))}"
        yield f"worst topics by average precision: {listed(ranked)}"
