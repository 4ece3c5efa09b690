"""What is known of each shard, kept between commands. A fault here costs time and nothing else."""

import json
import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from crc32c import crc32c

Entry = tuple[Any, bytes, bytes]  # a description that JSON can hold, and two arrays' bytes


class Cache:
    def __init__(self, version: int) -> None:
        home = os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.path, self.version = Path(home, "yt8m", "index.sqlite"), version
        self.unsaved: list[tuple[bytes | int, ...]] = []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.db = sqlite3.connect(self.path)
        except (OSError, sqlite3.Error):
            self.db = sqlite3.connect(":memory:")
        self.ask("CREATE TABLE IF NOT EXISTS shards (path PRIMARY KEY, crc, about, rows, labels)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()
        self.db.close()

    def stamp(self, path: Path) -> bytes:
        now = path.stat()
        return f"{self.version} {now.st_size} {now.st_mtime_ns} {now.st_ctime_ns}".encode()

    def get(self, path: Path, stamp: bytes) -> Entry | None:
        """One CRC, over the file's stamp and the entry, finds both stale and damaged entries."""
        match self.ask("SELECT crc, about, rows, labels FROM shards WHERE path = ?", key(path)):
            case crc, bytes(about), bytes(rows), bytes(labels):
                if crc == crc32c(stamp + about + rows + labels):
                    return json.loads(about), rows, labels
        return None

    def put(self, path: Path, stamp: bytes, entry: Entry) -> None:
        about, rows, labels = json.dumps(entry[0]).encode(), entry[1], entry[2]
        self.unsaved.append((key(path), crc32c(stamp + about + rows + labels), about, rows, labels))
        if len(self.unsaved) == 200:
            self.save()

    def ask(self, sql: str, *values: object) -> Any:
        try:
            return self.db.execute(sql, values).fetchone()
        except sqlite3.Error as error:
            if type(error) is sqlite3.DatabaseError:  # damaged: the next command starts a new one
                with suppress(OSError):
                    self.path.unlink()
            return None

    def save(self) -> None:
        with suppress(sqlite3.Error), self.db:
            self.db.executemany("REPLACE INTO shards VALUES (?, ?, ?, ?, ?)", self.unsaved)
        self.unsaved = []


def key(path: Path) -> bytes:
    return os.fsencode(os.path.abspath(path))
