"""The output folder: one command writes there at a time, and no file in it is ever lost."""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from plumbing.running.machine import Machine
from plumbing.terminal import say
from yt8m import InputError, replacing

if sys.platform == "win32":
    import msvcrt

    BUSY = PermissionError

    def set_lock(file: IO[bytes], on: bool) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK if on else msvcrt.LK_UNLCK, 1)
else:
    import fcntl

    BUSY = BlockingIOError

    def set_lock(file: IO[bytes], on: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if on else fcntl.LOCK_UN)


@contextmanager
def locked(folder: Path, machine: Machine) -> Iterator[None]:
    """The first process takes the folder. Its lock dies with it."""
    with ExitStack() as stack:
        if machine.rank == 0:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                file = stack.enter_context(open(folder / ".lock", "ab"))
            except OSError as error:
                fix = "use another --out"
                raise InputError(f"{folder}: cannot write here ({error.strerror}); {fix}") from None
            with suppress(OSError):  # some clusters' file systems have no locks: go on without
                try:
                    set_lock(file, True)
                except BUSY:
                    fix = "wait, or use another --out"
                    raise InputError(f"{folder}: in use by another command; {fix}") from None
                stack.callback(set_lock, file, False)  # a forked worker may outlive us a little
        machine.share(None)  # the others read the folder only once it is ours
        yield


@contextmanager
def writing(path: Path) -> Iterator[IO[str]]:
    """A file that is there moves aside, as test.1.csv, unless the new one starts with it."""
    with replacing(path) as file:
        yield file
        file.flush()
        if path.exists() and not starts_with(Path(file.name), path):
            names = (path.with_suffix(f".{n}{path.suffix}") for n in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            say(f"{path} had other contents, which are now in {aside.name}")


def starts_with(new: Path, old: Path) -> bool:
    """Line by line, since the log's last row may have gained its validation GAP."""
    with new.open("rb") as ours, old.open("rb") as theirs:
        return all(ours.readline().startswith(line.removesuffix(b"\n")) for line in theirs)


def write_json(path: Path, value: Any) -> None:
    with writing(path) as file:
        print(json.dumps(value, indent=2), file=file)
