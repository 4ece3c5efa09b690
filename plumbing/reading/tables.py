"""Reading other people's CSV files, such as the names of classes."""

import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator

from plumbing.reading.classes import Vocabulary
from yt8m import AGAIN, CLASSES, CONTROL, LFS_POINTER, LFS_START, MAX_CLASSES, AnyPath, InputError

NAME_COLUMNS = ("label_id", "label_name"), ("Index", "Name"), ("index", "display_name")
SEPARATORS, NUMBER = ",;\t|", re.compile(r"\s*\d{1,9}\s*")
Row = tuple[int, str, str]  # its line, its key and its value
Layout = tuple[int, str, list[str], list[int]]  # lines to skip, separator, header, the two columns


def read_names(path: AnyPath, vocabulary: Vocabulary) -> list[str]:
    """The name of each class."""
    names: dict[int, str] = {}
    for line, label, name in rows_of_names(path, vocabulary.size):
        if not NUMBER.fullmatch(label) or int(label) in names:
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


def rows_of_names(path: AnyPath, classes: int) -> Iterable[Row]:
    """From one of Google's layouts, two columns of numbers and names, or a name on each line."""
    top, lines = read_lines(path)
    if layout := find_header(top, NAME_COLUMNS) or find_numbers(top):
        return rows_of(path, lines, layout)
    names = list(itertools.islice(filter(None, map(str.strip, lines)), MAX_CLASSES + 1))
    if len(names) != classes:
        raise InputError(
            f"{path}: {len(names):,} lines for {classes:,} classes; give one name on each line and "
            "no header, or two columns: the number of a class, and its name"
        )
    return [(n + 1, str(n), re.sub(r'^"(.*)"$', r"\1", name)) for n, name in enumerate(names)]


def read_table(path: AnyPath, columns: tuple[str, str]) -> Iterator[Row]:
    top, lines = read_lines(path)
    if not (layout := find_header(top, [columns])):
        raise InputError(f"{path}: no header in the first 20 lines; begin with {','.join(columns)}")
    return rows_of(path, lines, layout)


def read_lines(path: AnyPath) -> tuple[list[str], Iterator[str]]:
    """The first 20, and all of them."""
    lines = lines_of(path)
    top = list(itertools.islice(lines, 20))
    if "".join(top).encode().startswith(LFS_START):
        raise InputError(f"{path}: {LFS_POINTER}")
    return top, itertools.chain(top, lines)


def lines_of(path: AnyPath) -> Iterator[str]:
    opener = gzip.open if str(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from iter(lambda: file.readline(1 << 20), "")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; unpack it, or save it as CSV UTF-8") from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"{path}: not a whole gzip file; {AGAIN}") from None


def rows_of(path: AnyPath, lines: Iterator[str], layout: Layout) -> Iterator[Row]:
    start, separator, header, (key, value) = layout
    rows = csv.reader(itertools.islice(lines, start, None), delimiter=separator, strict=True)
    line, last = start + 1, len(header) - 1
    try:
        for row in rows:
            while row and not row[-1].strip():
                row.pop()
            if row and [cell.strip().lower() for cell in row] != header:  # joined files repeat it
                row = [*row[:last], ",".join(row[last:]), *[""] * last]  # Google's unquoted commas
                yield line, row[key], row[value]
            line = start + rows.line_num + 1
    except csv.Error as error:
        fix = "put a cell that has quotes inside quotes, and double its own"
        raise InputError(f"{path}, line {line}: not valid CSV ({error}); {fix}") from None


def find_header(top: list[str], layouts: Iterable[tuple[str, str]]) -> Layout | None:
    """A line with these columns' names. Any above it are a title."""
    for (number, line), separator, names in itertools.product(enumerate(top), SEPARATORS, layouts):
        header = cells_of(line, separator)
        if all(name.lower() in header for name in names):
            return number + 1, separator, header, [header.index(name.lower()) for name in names]
    return None


def find_numbers(top: list[str]) -> Layout | None:
    """Two columns, one of which is a number on most lines. Any lines above those are a header."""
    for separator, key in itertools.product(SEPARATORS, (0, 1)):
        rows = {n: cells for n, line in enumerate(top) if any(cells := cells_of(line, separator))}
        numbered = [n for n, cells in rows.items() if cells[1:] and NUMBER.fullmatch(cells[key])]
        if len(numbered) >= len(rows) / 2 and min((len(rows[n]) for n in numbered), default=0) == 2:
            return numbered[0], separator, ["", ""], [key, 1 - key]
    return None


def cells_of(line: str, separator: str) -> list[str]:
    return [cell.strip(' "').lower() for cell in line.rstrip(separator + " \r\n").split(separator)]
