"""YouTube-8M's files. A shard is a row of records, one for each video:

    ┌─────────────────┬────────────┬──────────────────────────┬────────────┐
    │ length: 8 bytes │ its CRC: 4 │ payload: `length` bytes  │ its CRC: 4 │
    └─────────────────┴────────────┴──────────────────────────┴────────────┘
    payload = context   id, labels, and from our writer the release that the labels belong to
            + lists     rgb: T frames of 1024 bytes; audio: T frames of 128 bytes

The payload is a protobuf message, and a CRC is a checksum that shows damage.
A video-level record has no lists: its context holds the mean frame, as mean_rgb and mean_audio.

`python yt8m.py PATH...` says what some shards hold and whether they are whole.
"""

import errno
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError
from tfrecord import example_pb2 as proto

RGB, AUDIO = 1024, 128  # features in a frame
STEP, LOWEST = 4 / 255, 4 / 512 - 2  # a stored byte q stands for q * STEP + LOWEST
HEADER, FOOTER = 12, 4  # bytes before and after a payload

Release = int | str | None  # each numbers its classes differently; None is a user's own videos
CLASSES: dict[Release, int] = {2017: 4716, 2018: 3862, "AudioSet": 527}
Context = Any  # protobuf's map from a name to a list of bytes, integers or floats
Lists = dict[str, memoryview]
AnyPath = str | os.PathLike[str]


class Video(NamedTuple):
    id: str
    labels: Sequence[int]  # the numbers of its classes, such as [3, 17]
    rgb: np.ndarray  # (T, 1024) uint8, or (1, 1024) float32 means; all zero if there is no picture
    audio: np.ndarray  # (T, 128), likewise
    release: Release = None

    @property
    def level(self) -> str:
        return "frame-level" if self.rgb.dtype == np.uint8 else "video-level"


# Reading. The checks, and the taking apart of a payload, are at the end of the file.


def read_videos(path: AnyPath) -> Iterator[Video]:
    for number, payload in enumerate(read_records(path), 1):
        yield video_in(payload, path, number)


def read_records(path: AnyPath) -> Iterator[memoryview]:
    """Each record's payload."""
    with open(path, "rb") as file:
        number = 1
        while (header := file.read(HEADER)) or number == 1:  # an empty file is an error
            try:
                record = np.empty(record_size(header), np.uint8).data
                record[:HEADER] = header
                filled = HEADER + file.readinto(record[HEADER:])
                payload = unwrap_record(record[:filled])
            except UNREADABLE as error:
                raise blame(error, path, number) from None
            yield payload
            number += 1


def record_size(header: bytes | memoryview) -> int:
    length = int.from_bytes(header[:8], "little")
    if masked_crc(header[:8]) != header[8:HEADER] or length > MAX_RECORD_BYTES:
        raise InputError(why_no_header(bytes(header[:HEADER])))
    return HEADER + length + FOOTER


def unwrap_record(record: memoryview) -> memoryview:
    if len(record) != record_size(record):
        raise InputError(CUT_SHORT)
    payload = record[HEADER:-FOOTER]
    if masked_crc(payload) != record[-FOOTER:]:
        raise InputError(f"the data is damaged (wrong CRC); {AGAIN}")
    return payload


def masked_crc(data: bytes | memoryview) -> bytes:
    """TFRecord's checksum: CRC-32C, rotated by 15 bits, plus a constant."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def parse_video(payload: memoryview, check: bool = True) -> Video:
    """Turn `check` off only for a record that has passed before."""
    context, lists = open_payload(payload)
    if check:
        check_record(context, lists)
    id, labels = text_of(context[id_key(context)]), context["labels"].int64_list.value[:]
    if lists:  # AudioSet is YouTube-8M's sister: the same sound under another name, and no picture
        rgb = view_frames(lists.get("rgb", NOTHING), RGB)
        audio = view_frames(lists.get("audio_embedding") or lists.get("audio", NOTHING), AUDIO)
    else:
        rgb = view_mean(context["mean_rgb"], RGB)
        audio = view_mean(context["mean_audio"], AUDIO)
    if check:
        check_frames(rgb, audio)
    return Video(id, labels, *aligned(rgb, audio), release_of(id, context, lists))


def dequantize(stored: np.ndarray) -> np.ndarray:
    """Stored features as float32. Zero bytes give -2, even where they stand for no audio."""
    return stored * np.float32(STEP) + np.float32(LOWEST) if stored.dtype == np.uint8 else stored


def id_key(context: Context) -> str:
    return "video_id" if "video_id" in context else "id"


def text_of(feature: proto.Feature) -> str:
    return b"".join(feature.bytes_list.value[:]).decode(errors="backslashreplace")


def aligned(rgb: np.ndarray, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One length for both: a sound track may end a little early or late, or be missing."""
    if len(rgb) == 0:
        return np.zeros((len(audio), RGB), audio.dtype), audio
    if len(audio) < len(rgb):
        return rgb, np.vstack([audio, np.zeros((len(rgb) - len(audio), AUDIO), audio.dtype)])
    return rgb, audio[: len(rgb)]


YOUTUBE_ID = re.compile(r"[\w-]{10}[AEIMQUYcgkosw048]", re.ASCII)
TEST_ID_2017, ID_2018 = re.compile("[0-9]{9}"), re.compile("[A-Za-z0-9]{4}")


def release_of(id: str, context: Context, lists: Lists) -> Release:
    """Our writer states the release. Google's records show it only by the form of their ids."""
    if "own" in context:
        return None
    if "release" in context:
        return next((r for r in CLASSES if str(r) == text_of(context["release"])), None)
    if "video_id" not in context:
        return 2018 if ID_2018.fullmatch(id) else None
    if YOUTUBE_ID.fullmatch(id):
        return "AudioSet" if "audio_embedding" in lists else 2017
    return 2017 if TEST_ID_2017.fullmatch(id) and not context["labels"].int64_list.value else None


def video_in(payload: memoryview, path: AnyPath, number: int, check: bool = True) -> Video:
    """`parse_video` for a record of a file, whose name goes into any error."""
    try:
        video = parse_video(payload, check)
    except UNREADABLE as error:
        raise blame(error, path, number) from None
    if video.id:
        return video
    name = os.fsencode(Path(path).stem).decode(errors="backslashreplace")  # VGGish's have no id
    return video._replace(id=CONTROL.sub(" ", name) + (f"#{number}" if number > 1 else ""))


# Writing, and one's own videos.


def quantize(features: np.ndarray) -> np.ndarray:
    """The nearest byte to each feature. Values beyond ±2 are clipped, as in the dataset."""
    check_scale(features)
    return np.rint((features - LOWEST) / STEP).clip(0, 255).astype(np.uint8)


def write_videos(path: AnyPath, videos: Iterable[Video]) -> None:
    """Write one shard. What the reader would refuse is refused here, and `path` is left alone."""
    levels = set()
    with replacing(path, "wb") as file:
        for number, video in enumerate(videos, 1):
            try:
                check_writable(video)
                payload = serialize_video(video)
                levels.add(parse_video(memoryview(payload)).level)
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(f"{path}, video {number}: {error}") from None
            file.write(wrap_record(payload))
        if len(levels) != 1:
            raise InputError(f"{path}: give one video or more, all as frames or all as means")


def serialize_video(video: Video) -> bytes:
    record = proto.SequenceExample()  # without frames, its bytes are those of an Example
    context = record.context.feature
    key = "video_id" if video.release == 2017 else "id"
    context[key].bytes_list.value.append(video.id.encode())
    context["labels"].int64_list.value.extend(video.labels)
    if video.release is None:
        context["own"].int64_list.value.append(1)
    else:
        context["release"].bytes_list.value.append(str(video.release).encode())
    for name, rows in ("rgb", video.rgb), ("audio", video.audio):
        if video.level == "frame-level":
            record.feature_lists.feature_list[name].CopyFrom(frame_list(map(bytes, rows)))
        else:
            context[f"mean_{name}"].float_list.value.extend(rows[0].tolist())
    return record.SerializeToString(deterministic=True)


def frame_list(frames: Iterable[bytes]) -> proto.FeatureList:
    return proto.FeatureList(feature=[{"bytes_list": {"value": [frame]}} for frame in frames])


def wrap_record(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return length + masked_crc(length) + payload + masked_crc(payload)


def read_mediapipe(path: AnyPath) -> Video:
    """The video in a features.pb from MediaPipe's extractor: one bare payload, of floats."""

    def frames(name: str, width: int) -> np.ndarray:
        rows = [row.float_list.value[:] for row in record.feature_lists.feature_list[name].feature]
        if any(len(row) != width for row in rows):
            raise InputError(f"its {name} are not all {width} wide; extract it again")
        features = np.array(rows).reshape(-1, width)
        return quantize(features.clip(*RANGE))  # its audio runs far past the dataset's range

    try:
        payload = Path(path).read_bytes()
        if payload.startswith(LFS_START):
            raise InputError(LFS_POINTER)
        record = proto.SequenceExample.FromString(payload)
        rgb, audio = frames("RGB/feature/floats", RGB), frames("AUDIO/feature/floats", AUDIO)
        audio = audio[: len(rgb) or None]  # MediaPipe's end time cuts the pictures alone
        check_frames(rgb, audio)
    except DecodeError:
        raise InputError(f"{path}: not a whole features.pb; extract it again") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    id = text_of(record.context.feature["clip/data_path"]) or str(path)
    return Video(id, [], *aligned(rgb, audio))


@contextmanager
def replacing(path: AnyPath, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a scratch file that becomes `path` only once it is whole and on the disk."""
    partial = Path(path).parent / f".{Path(path).name}.yt8m-partial"  # hidden from globs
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
        other = f"{cause.filename}: " if str(cause.filename or partial) != str(partial) else ""
        raise InputError(f"{path}: not written: {other}{explain(cause)}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


# Checks. Each gives a cause and a fix, and `blame` adds the file and the record.

MAX_FRAMES, MAX_RECORD_BYTES, MAX_CLASSES = 100_000, 256 << 20, 100_000  # 27 hours of frames
RANGE = LOWEST, LOWEST + 255 * STEP
WIDTHS = {"rgb": RGB, "audio": AUDIO, "audio_embedding": AUDIO}
MEAN_WIDTHS = {"mean_rgb": RGB, "mean_audio": AUDIO}
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # these would garble a terminal or a CSV row
AGAIN, REWRITE = "download or copy it again", "write it with yt8m.write_videos (see docs/data.md)"
CUT_SHORT = f"the file is cut short; {AGAIN}"
MEDIAPIPE = "read MediaPipe's features.pb with yt8m.read_mediapipe (see docs/data.md)"
LFS_START, LFS_POINTER = b"version http", "this is a Git LFS pointer; run `git lfs pull`"
FIXES = {
    errno.ENOENT: "check the path",
    errno.EACCES: "check its permissions, and that no other program holds it open",
    errno.ENOSPC: "free some space and run again",
    errno.EROFS: "choose a place that can be written to",
}


class InputError(ValueError):
    """Something that the user can fix. The message gives the file, the cause and the fix."""


def check_range(name: str, value: object, low: float, high: float = math.inf) -> None:
    if isinstance(value, int | float | np.number) and not low <= value <= high:
        limits = f"from {low} to {high}" if high < math.inf else f"from {low} up"
        raise InputError(f"{name} is {value}; give a number {limits}")


def explain(error: OSError) -> str:
    return f"{error.strerror or error}; {FIXES.get(error.errno or 0, 'check it and its drive')}"


UNREADABLE = InputError, DecodeError, LookupError, OSError


def blame(error: Exception, path: AnyPath, number: int) -> InputError:
    cause = "not a YouTube-8M record; give only YouTube-8M or AudioSet shards"
    if isinstance(error, InputError | OSError):
        cause = explain(error) if isinstance(error, OSError) else str(error)
    return InputError(f"{path}, record {number}: {cause}")


def why_no_header(header: bytes) -> str:
    if masked_crc(header[:8]) == header[8:]:
        return "the record is past the limit of 256 MiB; split the video"
    signs = {  # how the bytes begin
        rb"\Z": f"the file is empty; remove it, or {AGAIN}",
        rb"\x1f\x8b": "this is a gzip file; unpack it",
        LFS_START: LFS_POINTER,
        rb"\s*<[ -~\s]+\Z": f"this is a web page, not a shard; {AGAIN}",
        rb"(\xef\xbb\xbf)?[ -~\s]{4,}\Z": "this is text, such as a CSV; give only TFRecord files",
        rb"\n": f"no TFRecord framing; {MEDIAPIPE}, and if it is a shard, {AGAIN}",
        rb"\0+\Z": f"the file is padded with zeros; {AGAIN}",
        rb"(?s).{0,11}\Z": CUT_SHORT,
    }
    other = f"no TFRecord framing: leave it out if it is no shard, else {AGAIN}"
    return next((cause for sign, cause in signs.items() if re.match(sign, header)), other)


def check_record(context: Context, lists: Lists) -> None:
    found = lists.keys() & WIDTHS if lists else {key for key in MEAN_WIDTHS if key in context}
    if "RGB/feature/floats" in lists:
        raise InputError(f"it has MediaPipe's keys; {MEDIAPIPE}")
    if not found:
        keys = sorted([*context, *lists])[:9]
        raise InputError(f"it has no rgb or audio, only {keys}; if it is a video, {REWRITE}")
    if len(found) == 1:  # the other half may be there, under another name
        check_unknown_keys(context, lists)
    for key in found:
        if lists and not is_frame_list(lists[key], WIDTHS[key]):
            floats = first_frame(lists[key]).HasField("float_list")
            cause = "floats, not bytes" if floats else f"not all {WIDTHS[key]} bytes wide"
            raise InputError(f"its {key} frames are {cause}; {REWRITE}")
        given = not lists and context[key].ByteSize() > 2  # an empty list takes 2 bytes
        if given and len(context[key].float_list.value) != MEAN_WIDTHS[key]:
            raise InputError(f"its {key} is not {MEAN_WIDTHS[key]} floats wide; {REWRITE}")
    if context:  # the VGGish demo writes none
        check_context(context)


def check_unknown_keys(context: Context, lists: Lists) -> None:
    if lists:  # a frame of features is far longer than, say, a timestamp
        wide = [key for key in lists.keys() - WIDTHS if first_frame(lists[key]).ByteSize() > 32]
    else:
        wide = [key for key in {*context} - {*MEAN_WIDTHS} if context[key].float_list.value[32:]]
    if wide:
        raise InputError(f"it has features under the unknown key {min(wide)!r}; {REWRITE}")


def check_context(context: Context) -> None:
    id, labels = text_of(context[id_key(context)]), context["labels"].int64_list.value[:]
    if not id or CONTROL.search(id):
        raise InputError("its id is missing or holds control characters; give it one of plain text")
    if context["labels"].WhichOneof("kind") not in ("int64_list", None):
        raise InputError(f"its labels are not integers; {REWRITE}")
    for label in labels:
        if not 0 <= label < MAX_CLASSES:
            raise InputError(f"label {label} is outside 0 to {MAX_CLASSES - 1}; renumber it")
    check_class_numbers(labels)


ROW_OF_FLAGS = "a row of zeros and ones; give the classes' numbers, as np.flatnonzero(row) does"


def check_class_numbers(labels: Sequence[int]) -> None:
    if len(labels) > len(set(labels)) and max(labels) <= 1:
        raise InputError(f"its labels are {ROW_OF_FLAGS}")


def check_frames(rgb: np.ndarray, audio: np.ndarray) -> None:
    T = len(rgb) or len(audio)
    if T == 0:
        raise InputError("the video has no frames; leave it out")
    if T > MAX_FRAMES:
        raise InputError(f"{T:,} frames are past the limit of {MAX_FRAMES:,}; split the video")
    if len(audio) and abs(len(audio) - T) > 2 + T // 10:
        raise InputError(f"{len(audio)} audio frames for {T} rgb frames; extract it again")
    if rgb.dtype != np.uint8 and not (np.isfinite(rgb).all() and np.isfinite(audio).all()):
        raise InputError("its means hold NaN or infinity; compute the features again")


def check_scale(features: np.ndarray) -> None:
    sizes = np.abs(features)
    if not np.isfinite(sizes).all():
        raise InputError("the features hold NaN or infinity; compute them again")
    if np.count_nonzero(sizes > 2.01) > np.count_nonzero(sizes) / 2:  # zeros may be padding
        raise InputError(
            "most of these features lie beyond ±2, and would be clipped; use bytes that are "
            "quantised already as they are, and centre and scale other features (see docs/data.md)"
        )
    if 0 < sizes.max(initial=0) < 0.25:
        warnings.warn("these features use few of the 256 levels; scale them to ±2", stacklevel=3)


def check_writable(video: Video) -> None:
    for name, rows in ("rgb", video.rgb), ("audio", video.audio):
        frames = rows.dtype == video.rgb.dtype == np.uint8
        mean = rows.dtype.kind == video.rgb.dtype.kind == "f" and rows.shape[:1] == (1,)
        if rows.shape[1:] != (WIDTHS[name],) or not (frames or mean):
            raise InputError(
                f"{name} is {rows.dtype} {rows.shape}; give rgb and audio as (T, 1024) and "
                "(T, 128) bytes from yt8m.quantize, or as (1, 1024) and (1, 128) float means"
            )
    check_class_numbers(np.ravel(video.labels).tolist())  # before floats or bools fail as such
    if video.release is not None and max(video.labels, default=0) >= CLASSES.get(video.release, 0):
        raise InputError(f"its labels are not those of release={video.release!r}; leave that out")


# For speed alone: protobuf's parser would copy every frame, so we find them where they lie.

NOTHING = memoryview(b"")
FRAME_PREFIX = {n: frame_list([bytes(n)]).SerializeToString()[:9] for n in (RGB, AUDIO)}


def open_payload(payload: memoryview) -> tuple[Context, Lists]:
    """A payload's fields are {1: context, 2: lists}, and a list's are {1: name, 2: frames}."""
    parts, lists = dict(fields(payload)), {}
    for _, entry in fields(parts.get(2, NOTHING)):
        one = dict(fields(entry))
        lists[str(one[1], "utf-8", "replace")] = one.get(2, NOTHING)
    return proto.Features.FromString(parts.get(1, NOTHING)).feature, lists


def fields(message: memoryview) -> list[tuple[int, memoryview]]:
    """(number, contents) of each field of a protobuf message: a tag, a size, the contents."""
    found: list[tuple[int, memoryview]] = []
    at, end = 0, len(message)
    while at < end:
        tag, size, shift = message[at], message[at + 1], 7
        at += 2
        while size >> shift and shift < 35:  # the size comes 7 bits a byte; a top bit means "more"
            size += (message[at] - 1) << shift  # the 1 takes that bit away
            at, shift = at + 1, shift + 7
        if tag & 7 != 2 or at + size > end or len(found) > MAX_FRAMES:  # type 2 has a size
            raise DecodeError
        found.append((tag >> 3, message[at : at + size]))
        at += size
    return found


def view_frames(frames: memoryview, width: int) -> np.ndarray:
    """(T, width). A list of frames is T rows: 9 bytes of protobuf, then the frame."""
    return np.ndarray((len(frames) // (9 + width), 9 + width), np.uint8, frames)[:, 9:]


def is_frame_list(frames: memoryview, width: int) -> bool:
    T, leftover = divmod(len(frames), 9 + width)
    prefixes = np.ndarray(T, "V9", frames, strides=9 + width)
    return not leftover and prefixes.tobytes() == FRAME_PREFIX[width] * T


def first_frame(frames: memoryview) -> proto.Feature:
    return proto.Feature.FromString(fields(frames)[0][1] if frames else NOTHING)


def view_mean(feature: proto.Feature, width: int) -> np.ndarray:
    """(1, width), or (0, width) if it is missing. Serialised, a float list ends in raw floats."""
    raw = bytearray(feature.SerializeToString()[-4 * width :])
    return np.ndarray((len(raw) // (4 * width), width), "<f4", raw)


def main() -> None:
    from plumbing.running import inspection

    inspection.main()


if __name__ == "__main__":
    main()
