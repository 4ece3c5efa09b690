"""The index: where each video lies in its shard and what is known of it, and the index's cache."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

import yt8m
from plumbing.reading.workers import Workers
from plumbing.terminal import Meter
from yt8m import FOOTER, HEADER, InputError, Release, Video

ROW = np.dtype(  # one for each video
    [
        ("shard", "<i4"),
        ("record", "<i4"),  # its number in the shard, from 1
        ("offset", "<i8"),
        ("size", "<i4"),
        ("crc", "<u4"),  # of its payload
        ("frames", "<i4"),
        ("labels", "<i4"),  # how many
        ("id", "<i8"),  # a fingerprint
        ("features", "<i8"),  # likewise
    ]
)
# Counters and short hashes have the 2018 form too, but few of Google's ids look like this.
HEXADECIMAL = re.compile("[0-9a-f]{4}|[0-9A-F]{4}")
Part = tuple[list, bytes, bytes]  # of one shard: its fields after `path`, its rows and its labels


class Shard(NamedTuple):
    path: Path
    level: str
    release: Release
    parts: list[str]  # "rgb" and "audio", if any video has them
    labelled: bool
    checksum: int  # of all the records' CRCs
    first: int  # a checksum of the first video, by which format-1 runs know a shard


@dataclass
class Index:
    shards: list[Shard]
    rows: np.ndarray
    labels: np.ndarray  # of all the videos, end to end

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def label_starts(self) -> np.ndarray:
        return np.append(0, self.rows["labels"].cumsum())

    def labels_of(self, number: int) -> list[int]:
        return self.labels[self.label_starts[number] : self.label_starts[number + 1]].tolist()

    def keep(self, wanted: np.ndarray) -> Index:
        labels = self.labels[np.repeat(wanted, self.rows["labels"])]
        return Index(self.shards, self.rows[wanted], labels)

    def inputs(self) -> str:
        """What there is for a model to read, as a value of `models.Settings.inputs`."""
        parts = {*shard.parts for shard in self.shards}
        return "visual" if parts == {"rgb"} else "audio" if parts == {"audio"} else "both"

    def place(self, number: int) -> str:
        row = self.rows[number]
        return f"{self.shards[row['shard']].path}, record {row['record']}"

    def check_labels(self, classes: int, fix: str = "mend it, or give more --classes") -> None:
        if (self.labels >= classes).any():
            at = np.argmax(self.labels >= classes)
            place = self.place(int(self.label_starts.searchsorted(at, "right")) - 1)
            cause = f"label {self.labels[at]} is outside 0 to {classes - 1}"
            raise InputError(f"{place}: {cause}; {fix}")

    def read(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Video]:
        """These videos, with both CRCs checked. Each one's frames last only until the next."""
        rows = self.rows[numbers]
        buffer = np.empty(rows["size"].max(), np.uint8).data  # one, which stays in the CPU's cache
        files: dict[int, io.FileIO] = {}
        with ExitStack() as opened:
            for shard, number, offset, size, crc, *_ in rows.tolist():
                path = self.shards[shard].path
                try:
                    if shard not in files:
                        if len(files) == 64:  # a process may hold only so many
                            opened.close()
                            files.clear()
                        files[shard] = opened.enter_context(io.FileIO(path))
                    files[shard].seek(offset)
                    record = buffer[: files[shard].readinto(buffer[:size])]
                    payload = yt8m.unwrap_record(record)
                    if int.from_bytes(record[-FOOTER:], "little") != crc:
                        raise InputError("the file has changed since it was indexed; run again")
                except (InputError, OSError) as error:
                    with suppress(OSError):
                        os.unlink(entry_of(path)[0])
                    raise yt8m.blame(error, path, number) from None
                yield yt8m.video_in(payload, path, number, check=False)


def build(paths: Sequence[Path], workers: int = 0, unread: bool = False) -> Index:
    """The index of these shards: from the cache, but for those that are new or have changed.

    `Index.read` would notice a change that the cache missed. If the videos will stay `unread`,
    an entry counts only if it was made from this very file.
    """
    entries = {path: entry_of(path) for path in paths}
    parts = {path: load(*entry, unread) for path, entry in entries.items()}
    if missing := [(path, *entries[path]) for path, part in parts.items() if not part]:
        with suppress(OSError):
            os.makedirs(cache_folder(), exist_ok=True)
        meter, together = Meter(), 1 + len(missing) // 256  # small shards travel in groups
        scanned = Workers(scan_and_store, workers, together=together).map(missing)
        for done, (path, part) in enumerate(scanned, 1):
            parts[path] = part
            meter.videos += len(part[1]) // ROW.itemsize
            meter.show("indexing", done / len(missing))
        prune(keep={entry for entry, _ in entries.values()})
    return join({path: part for path, part in parts.items() if part})


def join(parts: dict[Path, Part]) -> Index:
    rows = np.frombuffer(bytearray().join(rows for _, rows, _ in parts.values()), ROW)
    rows["shard"] = np.cumsum(rows["record"] == 1) - 1
    labels = np.frombuffer(b"".join(labels for *_, labels in parts.values()), "<i4")
    return Index([Shard(path, *about) for path, (about, *_) in parts.items()], rows, labels)


def scan(path: Path) -> Part:
    """Read and check every record of a shard."""
    rows, labels, ids, offset = [], list[int](), [], 0
    levels, releases, parts = set[str](), set[Release](), set[str]()
    for number, payload in enumerate(yt8m.read_records(path), 1):
        video = yt8m.video_in(payload, path, number)
        if number == 1:
            first = crc32c(video.id.encode() + video.rgb[0].tobytes())
            stated = "release" in yt8m.open_payload(payload)[0]
        releases.add(video.release)
        levels.add(video.level)
        for part in "rgb", "audio":
            if part not in parts and np.count_nonzero(getattr(video, part)):
                parts.add(part)
        size = HEADER + len(payload) + FOOTER
        crc = int.from_bytes(payload.obj[-FOOTER:], "little")  # type: ignore[index]
        place = 0, number, offset, size, crc
        rows.append((*place, len(video.rgb), len(video.labels), *fingerprints(video)))
        labels += video.labels
        ids.append(video.id)
        offset += size
    if len(levels) > 1 or len(releases - {None}) > 1:
        raise InputError(f"{path}: it mixes frames with means, or two releases; keep them apart")
    counted = len(ids) > 1 and not stated and all(map(HEXADECIMAL.fullmatch, ids))
    release = None if counted or None in releases else releases.pop()
    table = np.array(rows, ROW)
    checksum = crc32c(table["crc"].tobytes())
    about = [levels.pop(), release, sorted(parts), bool(labels), checksum, first]
    return about, table.tobytes(), np.array(labels, "<i4").tobytes()


def fingerprints(video: Video) -> tuple[int, int]:
    """Of its id, and of up to 16 of its frames. Checkpoints store these: never change them."""
    T = len(video.rgb)
    some = slice(None, None, T // 16 + 1)
    features = b"".join([b"%d" % T, video.rgb[some].tobytes(), video.audio[some].tobytes()])
    return fingerprint(video.id.encode()), fingerprint(features)


def fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


# The cache has a file for each shard. A fault here costs time and nothing else.

VERSION = 2  # raise it whenever `scan` changes
CACHE_BYTES = 1 << 30  # twice what all of YouTube-8M needs
Stamp = list[int]  # within one mount: which file this is, and when anything last wrote to it


def cache_folder() -> str:
    home = os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "yt8m", "index")


def entry_of(path: Path) -> tuple[str, Stamp]:
    """By what another mount of the same storage keeps: name, size, date and the last 64 KiB."""
    with open(path, "rb", buffering=0) as file:
        now = os.fstat(file.fileno())
        file.seek(max(0, now.st_size - (64 << 10)))
        key = f"{VERSION} {path.name!a} {now.st_size} {now.st_mtime_ns} {crc32c(file.read())}"
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    return os.path.join(cache_folder(), name), [now.st_ino, now.st_ctime_ns]


def scan_and_store(job: tuple[Path, str, Stamp]) -> tuple[Path, Part]:
    """An entry is a CRC, a line of JSON, the rows and the labels."""
    path, entry, stamp = job
    about, rows, labels = part = scan(path)
    contents = json.dumps([stamp, about, len(rows)]).encode() + b"\n" + rows + labels
    with suppress(OSError):
        Path(entry).write_bytes(yt8m.masked_crc(contents) + contents)
    return path, part


def load(entry: str, now: Stamp, unread: bool) -> Part | None:
    """The CRC also finds an entry that another command is still writing, so no lock is needed."""
    with suppress(OSError, ValueError), open(entry, "rb", buffering=0) as file:
        crc, contents = file.read(4), file.read()
        line, arrays = contents.split(b"\n", 1)
        if yt8m.masked_crc(contents) == crc:
            then, about, size = json.loads(line)
            remounted = then[0] != now[0]
            if then == now or (remounted and not unread):
                return about, arrays[:size], arrays[size:]
    return None


def prune(keep: set[str]) -> None:
    """Above CACHE_BYTES, delete the entries that have gone unread for longest."""
    with suppress(OSError):
        stats = {entry.path: entry.stat() for entry in os.scandir(cache_folder())}
        total = 0
        for entry in sorted(stats, key=lambda entry: -stats[entry].st_atime):
            total += max(4096, stats[entry].st_size)  # a file takes at least one block
            if total > CACHE_BYTES and entry not in keep:
                os.unlink(entry)
