"""What every command needs and the paper never mentions: errors, whole files, CSV tables."""

import csv
import io
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

AnyPath = str | os.PathLike[str]


class InputError(ValueError):
    """Something that the user can fix. The message gives the file, the cause and the fix."""


@contextmanager
def clean_exit() -> Iterator[None]:
    """End a command with one message, not a traceback, where the fault is not in the code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}; check the path, its permissions and the free space")
    except KeyboardInterrupt:
        print("interrupted; run the same command again to continue", file=sys.stderr)
        sys.exit(130)


@contextmanager
def replacing(path: AnyPath, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a scratch file that becomes `path` only once it is whole and on the disk."""
    partial = Path(f"{path}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with partial.open(mode, **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"{path}: not written ({cause}); free some space and run again") from None
    finally:
        partial.unlink(missing_ok=True)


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
