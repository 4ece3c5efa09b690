"""The output folder: one command writes there at a time, and only over files that we wrote."""

import hashlib
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from index import Index, fingerprint
from plumbing import SUBMISSION, InputError, read_table, replacing

LEDGER = "ledger.sqlite"


class Folder:
    """The ledger lists each file that we wrote. SQLite's lock on it dies with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            self.ledger = sqlite3.connect(path / LEDGER, timeout=0, isolation_level=None)
            self.ledger.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS written (digest PRIMARY KEY, videos); COMMIT"
            )
        except OSError as error:
            raise InputError(
                f"{path}: cannot write here ({error.strerror}); use another --out"
            ) from None
        except sqlite3.Error as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise InputError(
                    f"{path}: in use by another command; wait, or use another --out"
                ) from None
            raise InputError(
                f"{path / LEDGER}: {error}; move it away, or use another --out"
            ) from None

    def close(self) -> None:
        self.ledger.close()

    def ask(self, sql: str, *values: object) -> Any:
        try:
            return self.ledger.execute(sql, values).fetchone()
        except sqlite3.Error as error:
            raise InputError(f"{self.path / LEDGER}: {error}; check its drive") from None

    def record(self, file: Path, videos: np.ndarray | None = None) -> None:
        known = b"" if videos is None else videos.tobytes()
        self.ask("INSERT OR IGNORE INTO written VALUES (?, ?)", digest(file), known)

    def adopt(self, log_header: str) -> None:
        """On first meeting a run from before the ledger, enter the files that look like its own."""
        if self.ask("SELECT 1 FROM written"):
            return
        for name in "validate.csv", "test.csv":
            with suppress(InputError, OSError):
                rows = read_table(self.path / name, SUBMISSION)
                self.record(
                    self.path / name, np.array([fingerprint(id.encode()) for _, id, _ in rows])
                )
        log = self.path / "log.csv"
        if log.exists() and log.read_bytes().startswith(log_header.encode()):
            self.record(log)

    def check(self, name: str, videos: Index | None = None) -> None:
        """Refuse to replace another's file, or a submission with a video not among `videos`."""
        file = self.path / name
        if not file.exists():
            return
        if not (entry := self.ask("SELECT videos FROM written WHERE digest = ?", digest(file))):
            raise InputError(
                f"{file}: we did not write this, or it has been changed, and it would be lost; "
                "move it away, or use another --out"
            )
        theirs = np.frombuffer(entry[0], np.int64)
        if videos and not np.isin(theirs, np.append(marks(videos), videos.rows["id"])).all():
            raise InputError(
                f"{file}: holds other videos' predictions, which would be lost; "
                "move it away, or use --predict with another --out"
            )

    @contextmanager
    def open(self, name: str, videos: Index | None = None) -> Iterator[IO[str]]:
        """The new file enters the ledger before it replaces the old, so a crash harms neither."""
        with replacing(self.path / name) as file:
            yield file
            file.flush()
            self.check(name)
            self.record(Path(file.name), marks(videos) if videos else None)


def marks(videos: Index) -> np.ndarray:
    """One number for each video, from both its id and its features."""
    return videos.rows["id"] ^ videos.rows["features"]


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
