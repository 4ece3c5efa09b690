"""Reading other people's CSV files: submissions, and the names of classes."""

import csv
import gzip
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from plumbing.reading.classes import Vocabulary
from plumbing.reading.index import Index, fingerprint
from yt8m import (
    AGAIN,
    CLASSES,
    CONTROL,
    LFS_POINTER,
    LFS_START,
    SUBMISSION,
    AnyPath,
    InputError,
    from_cell,
)

Pairs = tuple[list[int], list[float]]  # a row's labels and their scores
NAME_COLUMNS = ("label_id", "label_name"), ("Index", "Name"), ("index", "display_name")
REWRITTEN = re.compile(r"#.+|TRUE|FALSE|[-+]?\d[\d.,/]*(E[-+]\d+)?|\d+-\w{3}|\w{3}-\d+")


def read_submission(path: AnyPath, videos: Index, classes: int) -> Iterator[tuple[int, Pairs]]:
    """For each row, the number of its video in the index, and its pairs."""
    numbers = {id: number for number, id in enumerate(videos.rows["id"].tolist())}
    read = bytearray(len(videos))
    for line, cell, text in read_table(path, SUBMISSION):
        id = from_cell(cell.strip())
        number = numbers.get(fingerprint(from_cell(cell).encode()))
        if number is None:
            number = numbers.get(fingerprint(id.encode()))
        try:
            if number is None and REWRITTEN.fullmatch(id):
                raise ValueError(
                    f"the id {id!r} is not in --data; if a spreadsheet rewrote it as a number, "
                    "a date or a formula, score the file as it was before"
                )
            if number is None:
                raise ValueError(f"the id {id!r} is not among the labelled videos; check --data")
            if read[number]:
                raise ValueError(f"the id {id!r} is repeated; keep one row")
            pairs = parse_pairs(text.split(), classes)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        read[number] = True
        yield number, pairs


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


def read_names(path: AnyPath, vocabulary: Vocabulary) -> list[str]:
    """The name of each class, from any of Google's layouts."""
    names: dict[int, str] = {}
    for line, label, name in read_table(path, *NAME_COLUMNS):
        if not re.fullmatch(r"\s*\d{1,9}\s*", label) or int(label) in names:
            raise InputError(f"{path}, line {line}: {label!r} is not a new label number; fix it")
        names[int(label)] = " ".join(CONTROL.sub(" ", name).split())
    if not names:
        raise InputError(f"{path}: no names under the header; give a row for each class")
    size = max(names) + 1
    release = next((release for release in CLASSES if CLASSES[release] == size), None)
    if not release and len(names) == 1000 < size < CLASSES[2018]:  # 2019 names a part of 2018's
        release = 2018
    if vocabulary.release and release:
        vocabulary.check(path, release, "use the model's list")
    elif size != vocabulary.size:
        raise InputError(
            f"{path}: its labels run to {size - 1}, but the model has {vocabulary}; use that list"
        )
    return [names.get(label) or f"topic {label}" for label in range(vocabulary.size)]


def read_table(path: AnyPath, *layouts: tuple[str, str]) -> Iterator[tuple[int, str, str]]:
    """(line number, key, value) for each row of a CSV file whose header has a layout's names."""
    suffix = Path(path).suffix.lower()
    if suffix == ".zip":
        raise InputError(f"{path}: this is a zip archive; unpack it")
    opener = gzip.open if suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = iter(lambda: file.readline(1 << 20), "")
        try:
            start, separator, header, (key, value) = find_header(path, lines, layouts)
            rows, line = csv.reader(lines, delimiter=separator, strict=True), start + 1
            for row in rows:
                while row and not row[-1].strip():
                    row.pop()
                if row and [cell.strip().lower() for cell in row] != header:  # joined files
                    last = len(header) - 1  # Google's names hold unquoted commas: rejoin them
                    row = [*row[:last], ",".join(row[last:]), *[""] * last]
                    yield line, row[key], row[value]
                line = start + rows.line_num + 1
        except UnicodeDecodeError:
            raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{path}: not a whole gzip file; {AGAIN}") from None
        except csv.Error as error:
            fix = "put a cell that has quotes inside quotes, and double its own"
            raise InputError(f"{path}, line {line}: not valid CSV ({error}); {fix}") from None


def find_header(
    path: AnyPath, lines: Iterator[str], layouts: tuple[tuple[str, str], ...]
) -> tuple[int, str, list[str], list[int]]:
    """Read past any title. Returns the header's line, separator, names and the two columns."""
    for number, line in enumerate(itertools.islice(lines, 20), 1):
        if line.encode().startswith(LFS_START):
            raise InputError(f"{path}: {LFS_POINTER}")
        for separator, layout in itertools.product(",;\t|", layouts):
            cells = line.rstrip(separator + " \r\n").split(separator)
            header = [cell.strip(' "').lower() for cell in cells]
            if all(name.lower() in header for name in layout):
                return number, separator, header, [header.index(name.lower()) for name in layout]
    wanted = " or ".join(",".join(layout) for layout in layouts)
    raise InputError(f"{path}: no header in the first 20 lines; begin the file with {wanted}")
