"""Reading other people's CSV files, such as the names of classes."""

import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from plumbing.reading.classes import Vocabulary
from yt8m import (
    AGAIN,
    CLASSES,
    CONTROL,
    LFS_POINTER,
    LFS_START,
    AnyPath,
    InputError,
)

NAME_COLUMNS = ("label_id", "label_name"), ("Index", "Name"), ("index", "display_name")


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
