"""What every command needs and the paper never mentions: errors, whole files, CSV tables."""

import argparse
import csv
import errno
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

AnyPath = str | os.PathLike[str]
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # these would garble a terminal or a CSV row
FORMULA = re.compile(r"'*\s*[=+@-]")  # how a spreadsheet's formulas begin, or our escape of one
PLAIN = re.compile(r"[\w-]+", re.ASCII)  # the letters of Google's ids
SUBMISSION = "VideoId", "LabelConfidencePairs"  # Kaggle's header
FIXES = {
    errno.ENOENT: "check the path",
    errno.EACCES: "check its permissions, and that no other program holds it open",
    errno.ENOSPC: "free some space and run again",
    errno.EROFS: "choose a place that can be written to",
}


class InputError(ValueError):
    """Something that the user can fix. The message gives the file, the cause and the fix."""


def printable(text: str) -> str:
    """File names may hold a terminal's escape codes: spell them out."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def explain(error: OSError) -> str:
    return f"{error.strerror or error}; {FIXES.get(error.errno or 0, 'check it and its drive')}"


@contextmanager
def clean_exit() -> Iterator[None]:
    """End a command with one message, not a traceback, where the fault is not in the code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except InputError as error:
        sys.exit(printable(f"error: {error}"))
    except BrokenPipeError:  # as after `| head`: nobody is reading, not even the last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'input or output'}: {explain(error)}"))
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        sys.exit(130)


@contextmanager
def replacing(path: AnyPath, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a scratch file that becomes `path` only once it is whole and on the disk."""
    partial = Path(f"{path}.partial")
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with partial.open(mode, **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"{path}: not written: {explain(cause)}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def to_cell(id: str) -> str:
    """An apostrophe keeps a spreadsheet from running an id. Kaggle needs Google's unchanged."""
    return f"'{id}" if FORMULA.match(id) and not PLAIN.fullmatch(id) else id


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def read_table(path: AnyPath, *layouts: tuple[str, str]) -> Iterator[tuple[int, str, str]]:
    """(line number, key, value) for each row of a CSV file whose header has a layout's names."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        lines = iter(lambda: file.readline(1 << 20), "")
        try:
            start, separator, header, (key, value) = find_header(path, lines, layouts)
            rows = csv.reader(lines, delimiter=separator, strict=True)
            for row in rows:
                while row and not row[-1].strip():
                    row.pop()
                if row and [cell.strip().lower() for cell in row] != header:  # joined files
                    last = len(header) - 1  # Google's names hold unquoted commas: rejoin them
                    row = [*row[:last], ",".join(row[last:]), *[""] * last]
                    yield start + rows.line_num, row[key], row[value]
        except UnicodeDecodeError:
            raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise InputError(f"{path}: not valid CSV ({error}); check its quotes") from None


def find_header(
    path: AnyPath, lines: Iterator[str], layouts: tuple[tuple[str, str], ...]
) -> tuple[int, str, list[str], list[int]]:
    """Read past any title. Returns the header's line, separator, names and the two columns."""
    for number, line in enumerate(itertools.islice(lines, 20), 1):
        for separator, layout in itertools.product(",;\t|", layouts):
            cells = line.rstrip(separator + " \r\n").split(separator)
            header = [cell.strip(' "').lower() for cell in cells]
            if all(name.lower() in header for name in layout):
                return number, separator, header, [header.index(name.lower()) for name in layout]
    wanted = " or ".join(",".join(layout) for layout in layouts)
    raise InputError(f"{path}: no header in the first 20 lines; begin the file with {wanted}")
