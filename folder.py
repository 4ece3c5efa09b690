"""The output folder: one command writes there at a time, and only over files that we wrote."""

import hashlib
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from index import Index, fingerprint
from plumbing import SUBMISSION, InputError, from_cell, read_table, replacing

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
                "CREATE TABLE IF NOT EXISTS written (digest PRIMARY KEY); COMMIT"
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

    def record(self, file: Path) -> None:
        try:
            self.ledger.execute("INSERT OR IGNORE INTO written VALUES (?)", [digest(file)])
        except sqlite3.Error as error:
            raise InputError(f"{self.path / LEDGER}: {error}; check its drive") from None

    def check(self, name: str, videos: Index | None = None) -> None:
        """Refuse to replace another's file, or a submission with a video not among `videos`."""
        file = self.path / name
        if not file.exists():
            return
        if not self.ledger.execute(
            "SELECT 1 FROM written WHERE digest = ?", [digest(file)]
        ).fetchone():
            raise InputError(
                f"{file}: we did not write this, or it has been changed, and it would be lost; "
                "move it away, or use another --out"
            )
        if videos:
            ids = [fingerprint(from_cell(id).encode()) for _, id, _ in read_table(file, SUBMISSION)]
            if not np.isin(ids, videos.rows["id"]).all():
                raise InputError(
                    f"{file}: holds other videos' predictions, which would be lost; "
                    "move it away, or use --predict with another --out"
                )

    @contextmanager
    def open(self, name: str) -> Iterator[IO[str]]:
        """The new file enters the ledger before it replaces the old, so a crash harms neither."""
        with replacing(self.path / name) as file:
            yield file
            file.flush()
            self.check(name)
            self.record(Path(file.name))


def digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
