"""The index: where each video lies in its shard, and what is known of it without its frames."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

import yt8m
from cache import Cache
from machine import Meter
from plumbing import InputError
from yt8m import AUDIO, FOOTER, HEADER, RGB, Release, Video

ROW = np.dtype(  # one for each video
    [
        ("shard", "<i4"),
        ("record", "<i4"),  # its number in the shard, from 1
        ("offset", "<i8"),
        ("size", "<i4"),
        ("crc", "<u4"),  # the record's last four bytes
        ("frames", "<i4"),
        ("labels", "<i4"),  # how many
        ("id", "<i8"),  # a fingerprint
        ("features", "<i8"),  # a fingerprint; 0 for Google's videos, whose ids can be trusted
        ("id_at", "<i4"),  # where these lie in the record, so that it is parsed only once
        ("id_size", "<i4"),
        ("rgb_at", "<i4"),
        ("audio_at", "<i4"),
    ]
)
MISSING, SCATTERED = 0, -1  # in place of an offset: all zeros, or not in one piece
PEEK = 1024  # bytes that hold a record's header and, in Google's frame-level shards, its context
ZEROS = bytes(4 * RGB)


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
    def label_ends(self) -> np.ndarray:
        return self.rows["labels"].cumsum()

    def keep(self, wanted: np.ndarray) -> "Index":
        labels = self.labels[np.repeat(wanted, self.rows["labels"])]
        return Index(self.shards, self.rows[wanted], labels)

    def inputs(self) -> str:
        """What there is for a model to read, as a value of `models.Settings.inputs`."""
        parts = {part for shard in self.shards for part in shard.parts}
        return "visual" if parts == {"rgb"} else "audio" if parts == {"audio"} else "both"

    def place(self, number: int) -> str:
        row = self.rows[number]
        return f"{self.shards[row['shard']].path}, record {row['record']}"

    def read(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Video]:
        """These videos, with both CRCs checked. Each one's frames last only until the next."""
        rows = self.rows[numbers]
        layouts = rows[["frames", "labels", "id_at", "id_size", "rgb_at", "audio_at"]].tolist()
        ends = self.label_ends[numbers].tolist()
        each = zip(self.records(rows), layouts, ends, strict=True)
        for (shard, record), (T, count, id_at, id_size, rgb_at, audio_at), end in each:
            if SCATTERED in (id_at, rgb_at, audio_at):
                yield yt8m.parse_video(record[HEADER:-FOOTER])
                continue
            id = str(record[id_at : id_at + id_size], "utf-8")
            dtype = "u1" if shard.level == "frame-level" else "<f4"
            rgb = view(record, rgb_at, (T, RGB), dtype)
            audio = view(record, audio_at, (T, AUDIO), dtype)
            yield Video(id, self.labels[end - count : end].tolist(), rgb, audio, shard.release)

    def records(self, rows: np.ndarray) -> Iterator[tuple[Shard, memoryview]]:
        """Neighbours come in one read, into a buffer small enough to stay in the CPU's cache."""
        buffer = np.empty(np.sort(rows["size"])[-8:].sum(), np.uint8).data
        for run in runs_of_neighbours(rows):
            place, start = run[0], run[0].offset
            shard = self.shards[place.shard]
            try:
                with open(shard.path, "rb") as file:
                    file.seek(start)
                    fetched = buffer[: file.readinto(buffer[: sum(one.size for one in run)])]
                for place in run:
                    record = fetched[place.offset - start :][: place.size]
                    yt8m.unwrap_record(record)
                    if int.from_bytes(record[-FOOTER:], "little") != place.crc:
                        raise InputError("the file has changed since it was indexed; run again")
                    yield shard, record
            except (InputError, OSError):
                with yt8m.blaming(shard.path, place.record):
                    raise


class Place(NamedTuple):
    shard: int
    record: int
    offset: int
    size: int
    crc: int


def runs_of_neighbours(rows: np.ndarray) -> Iterator[list[Place]]:
    """Up to eight records of one shard that follow each other."""
    places = list(map(Place._make, rows[list(Place._fields)].tolist()))
    run = places[:1]
    for before, place in itertools.pairwise(places):
        if len(run) == 8 or (place.shard, place.record) != (before.shard, before.record + 1):
            yield run
            run = []
        run.append(place)
    yield run


def view(record: memoryview, at: int, shape: tuple[int, int], dtype: str) -> np.ndarray:
    """Frames as in `yt8m.view_frames`, or the one row of means."""
    item = 1 if dtype == "u1" else 4
    if at == MISSING:
        return np.ndarray(shape, dtype, ZEROS, strides=(0, item))
    return np.ndarray(shape, dtype, record, at, strides=(9 + shape[1], item))


def build(paths: Sequence[Path]) -> Index:
    """The index of these shards: from the cache, but for those that are new or have changed."""
    shards, tables, labels, meter = [], [], [], Meter()
    with Cache(version=1) as cache:  # raise it whenever `scan` changes
        for path in paths:
            stamp = cache.stamp(path)
            if not (entry := cache.get(path, stamp)):
                one = scan(path)
                entry = one.shards[0][1:], one.rows.tobytes(), one.labels.tobytes()
                cache.put(path, stamp, entry)
            shards.append(Shard(path, *entry[0]))
            tables.append(entry[1])
            labels.append(entry[2])
            meter.videos += len(entry[1]) // ROW.itemsize
            meter.show("indexing", len(shards) / len(paths))
    rows = np.frombuffer(bytearray().join(tables), ROW)
    rows["shard"] = np.cumsum(rows["record"] == 1) - 1
    return Index(shards, rows, np.frombuffer(b"".join(labels), "<i4"))


def scan(path: Path, skimming: bool = True) -> Index:
    """Walk one shard. Once it has proved to be Google's, the frames of long records go unread."""
    rows: list[tuple[int, ...]] = []
    labels: list[int] = []
    levels, releases, parts = set[str](), set[Release](), set[str]()
    with open(path, "rb", buffering=PEEK) as file:
        offset, end = 0, os.fstat(file.fileno()).st_size
        while offset < end or not rows:
            with yt8m.blaming(path, len(rows) + 1):
                size = yt8m.record_size(file.read(HEADER))
                if offset + size > end:
                    raise InputError(yt8m.CUT_SHORT)
                record = np.zeros(size, np.uint8).data
                proved = len(parts) == 2 and None not in releases
                worth_it = skimming and proved and size > 16 * PEEK
                if not (video := skim(file, offset, record) if worth_it else None):
                    fill(file, offset, record, 0, size)
                    video = yt8m.parse_video(yt8m.unwrap_record(record))
                    unseen = {"rgb", "audio"} - parts
                    parts |= {part for part in unseen if getattr(video, part).any()}
                levels.add(video.level)
                releases.add(video.release)
                if len(levels) > 1 or len(releases - {None}) > 1:
                    raise InputError("its level or release is not the others'; keep them apart")
            if not rows:
                first = crc32c(video.id.encode() + video.rgb[0].tobytes())
            rows.append((0, len(rows) + 1, offset, size, *describe(video, record)))
            labels += video.labels
            offset += size
    table = np.array(rows, ROW)
    release = None if None in releases else releases.pop()
    checksum = crc32c(table["crc"].tobytes())
    shard = Shard(path, levels.pop(), release, sorted(parts), bool(labels), checksum, first)
    return Index([shard], table, np.array(labels, "<i4"))


def fill(file: IO[bytes], offset: int, record: memoryview, start: int, size: int) -> None:
    file.seek(offset + start)
    record[start : start + size] = file.read(size)


def skim(file: IO[bytes], offset: int, record: memoryview) -> Video | None:
    """Read only what parsing looks at: the context, each list's first bytes, and the CRC."""
    payload = record[HEADER:-FOOTER]
    with suppress(DecodeError, LookupError, ValueError, StopIteration):  # a whole read will say why
        fill(file, offset, record, 0, PEEK)
        if len(next(yt8m.fields(payload))[1]) > PEEK - 64:  # the context
            return None
        _, first_list = next(yt8m.fields(dict(yt8m.fields(payload))[2]))
        fill(file, offset, record, offset_in(record, first_list) + len(first_list), 32)
        fill(file, offset, record, len(record) - FOOTER, FOOTER)
        context, lists = yt8m.open_payload(payload)
        yt8m.check_context(context)
        id, labels, release = yt8m.parse_context(context)
        rgb, audio = yt8m.view_frames(lists["rgb"], RGB), yt8m.view_frames(lists["audio"], AUDIO)
        usual = len(lists) == 2 and len(rgb) == len(audio) <= yt8m.MAX_FRAMES
        if usual and is_googles(id, release):
            return Video(id, labels, rgb, audio, release)
    return None


def is_googles(id: str, release: Release) -> bool:
    """A user's own video may use a release's classes too, but its id proves nothing."""
    return release is not None and len(id) in (4, 11)


def describe(video: Video, record: memoryview) -> tuple[int, ...]:
    """A row of the index, from "crc" on."""
    id, T = video.id.encode(), len(video.rgb)
    crc = int.from_bytes(record[-FOOTER:], "little")
    features = 0
    if not is_googles(
        video.id, video.release
    ):  # enough of the frames to know the video under another id
        some = slice(None, None, T // 16 + 1)
        features = fingerprint(b"%d" % T + video.rgb[some].tobytes() + video.audio[some].tobytes())
    id_at = bytes(record[:PEEK]).find(id) if T > 1 else bytes(record).find(id)
    places = id_at, len(id), locate(video.rgb, record), locate(video.audio, record)
    return crc, T, len(video.labels), fingerprint(id), features, *places


def locate(rows: np.ndarray, record: memoryview) -> int:
    if 0 < (at := offset_in(record, rows)) < len(record):  # frames are a view of the record
        return at
    if not rows.any():
        return MISSING
    return bytes(record).find(rows.tobytes()) if len(rows) == 1 else SCATTERED


def offset_in(record: memoryview, part: memoryview | np.ndarray) -> int:
    return np.asarray(part).ctypes.data - np.asarray(record).ctypes.data


def fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)
