"""The output folder: one command writes there at a time, and no file in it is ever lost."""

import filecmp
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from plumbing.running.checkpoints import NAME
from plumbing.running.machine import Machine
from plumbing.terminal import say
from yt8m import InputError, replacing

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# An unfinished run has a file of this name, which ends in a digest of its flags and data.
# If only the command has trained the run, the file holds a digest of the code.
MARK = ".unfinished-"


@contextmanager
def taken(
    out: Path | None, name: str, machine: Machine, run: str = "", code: str = ""
) -> Iterator[Path]:
    """--out, or else the unfinished run that has these digests, or else the next number."""
    with ExitStack() as stack:
        folder = None
        try:
            if machine.rank == 0:
                folder = unfinished(name, run, code, stack) if run and not out else None
                folder = folder or stack.enter_context(locked(out or next_folder(name)))
        except OSError as error:
            cause = f"cannot write here ({error.strerror}); use another --out"
            raise InputError(f"{out or 'runs'}: {cause}") from None
        yield machine.share(folder)[0]  # the others read it only once it is ours
        for file in folder.glob(f"{MARK}*") if folder else []:
            file.unlink()


def unfinished(name: str, run: str, code: str, stack: ExitStack) -> Path | None:
    """Locks the folder that it returns. One that another command is using is passed over."""
    for file in sorted(Path("runs").glob(f"{name}-*/{MARK}{run}")):
        with suppress(InputError, FileNotFoundError), ExitStack() as trial:
            folder = trial.enter_context(locked(file.parent))
            if code and file.read_text() == code:
                stack.push(trial.pop_all())
                return folder
            if (folder / NAME).exists():
                cause = "is unfinished, and has the same flags and data, but its code may differ"
                say(f"{folder} {cause}; to continue that run, add --out {folder}")
    return None


def next_folder(name: str) -> Path:
    """Earlier versions ended a folder's name in eight hexadecimal digits, which are no number."""
    Path("runs").mkdir(exist_ok=True)
    endings = (path.name.removeprefix(f"{name}-") for path in Path("runs").glob(f"{name}-*"))
    number = max((int(text) for text in endings if text.isdecimal() and len(text) < 8), default=0)
    while True:
        folder = Path("runs", f"{name}-{(number := number + 1)}")
        with suppress(FileExistsError):  # another command was quicker
            folder.mkdir()
            return folder


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    with open(folder / ".lock", "ab") as file, ExitStack() as end:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                end.callback(msvcrt.locking, file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                end.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked worker may outlive us
        except OSError as error:  # some clusters' file systems have no locks: go on without
            if isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError):
                fix = "wait, or use another --out"
                raise InputError(f"{folder}: in use by another command; {fix}") from None
        yield folder


@contextmanager
def fresh(folder: Path, machine: Machine) -> Iterator[None]:
    """Earlier results move aside together. If they all come out the same, the copies go."""
    names = ["validate.csv", "test.csv", "scores.json"]
    if not (folder / NAME).exists():  # else it is the run's
        names.append("settings.json")
    earlier = move_aside([folder / name for name in names]) if machine.rank == 0 else {}
    try:
        yield
    finally:
        filecmp.clear_cache()
        if all(new.exists() and filecmp.cmp(new, old, False) for new, old in earlier.items()):
            for old in earlier.values():
                old.unlink()
        else:
            say(f"earlier results are now in {', '.join(map(str, earlier.values()))}")


def move_aside(paths: list[Path]) -> dict[Path, Path]:
    """All under the first number that is free for each, as test.1.csv."""
    numbered = ({p: p.with_suffix(f".{n}{p.suffix}") for p in paths} for n in itertools.count(1))
    free = next(names for names in numbered if not any(map(Path.exists, names.values())))
    return {path: path.rename(aside) for path, aside in free.items() if path.exists()}


@contextmanager
def writing(path: Path) -> Iterator[IO[str]]:
    """A file that is there moves aside, as test.1.csv, unless the new one starts with it."""
    with replacing(path) as file:
        yield file
        file.flush()
        if path.exists() and not starts_with(Path(file.name), path):
            say(f"{path} had other contents, which are now in {move_aside([path])[path].name}")


def starts_with(new: Path, old: Path) -> bool:
    """Line by line, since the log's last row may have gained its validation GAP."""
    with new.open("rb") as ours, old.open("rb") as theirs:
        return all(ours.readline().startswith(line.removesuffix(b"\n")) for line in theirs)


def write_json(path: Path, value: Any) -> None:
    with writing(path) as file:
        print(json.dumps(value, indent=2), file=file)
