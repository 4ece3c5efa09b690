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
from numpy.typing import ArrayLike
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
    with open(os.path.expanduser(path), "rb") as file:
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
    id_key = "video_id" if "video_id" in context else "id"
    if check:
        check_record(context, lists, id_key)
    id, labels = text_of(context[id_key]), context["labels"].int64_list.value[:]
    if lists:  # AudioSet is YouTube-8M's sister: the same sound under another name, and no picture
        rgb = view_frames(lists.get("rgb", NOTHING), RGB)
        audio = view_frames(lists.get("audio_embedding") or lists.get("audio", NOTHING), AUDIO)
    else:
        rgb = view_mean(context["mean_rgb"], RGB)
        audio = view_mean(context["mean_audio"], AUDIO)
    if check:
        check_frames(rgb, audio)
    return Video(id, labels, *aligned(rgb, audio), release_of(id, context, lists))


def dequantize(stored: ArrayLike) -> np.ndarray:
    """Stored features as float32. Zero bytes give -2, even where they stand for no audio."""
    array = as_features(stored)
    return array * np.float32(STEP) + np.float32(LOWEST) if array.dtype == np.uint8 else array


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


def quantize(features: ArrayLike) -> np.ndarray:
    """The nearest byte to each feature. Values beyond ±2 are clipped, as in the dataset."""
    array = as_features(features)
    if array.dtype == np.uint8:
        return array
    check_scale(array)
    return np.rint((array - LOWEST) / STEP).clip(0, 255).astype(np.uint8)


def write_videos(path: AnyPath, videos: Iterable[Video]) -> None:
    """Write one shard. What the reader would refuse is refused here, and `path` is left alone."""
    levels = set()
    with replacing(os.path.expanduser(path), "wb") as file:
        for number, video in enumerate(videos, 1):
            try:
                payload = serialize_video(video)
                levels.add(parse_video(memoryview(payload)).level)
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(f"{path}, video {number}: {error}") from None
            file.write(wrap_record(payload))
        if len(levels) != 1:
            raise InputError(f"{path}: give one video or more, all as frames or all as means")


def serialize_video(video: Video) -> bytes:
    video, labels = as_stored(video), as_labels(video.labels, video.release)
    record = proto.SequenceExample()  # without frames, its bytes are those of an Example
    context = record.context.feature
    id = video.id if isinstance(video.id, bytes) else video.id.encode()
    context["video_id" if video.release == 2017 else "id"].bytes_list.value.append(id)
    context["labels"].int64_list.value.extend(labels)
    if video.release is None:
        context["own"].int64_list.value.append(1)
    else:
        context["release"].bytes_list.value.append(str(video.release).encode())
    parts = {"rgb": video.rgb, "audio": video.audio}
    for name in [name for name in parts if parts[name].any()] or ["audio"]:  # zeros mean absent
        if video.level == "frame-level":
            record.feature_lists.feature_list[name].CopyFrom(frame_list(map(bytes, parts[name])))
        else:
            context[f"mean_{name}"].float_list.value.extend(parts[name][0].tolist())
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
        features = np.reshape(rows, (len(rows), width))
        return quantize(features.clip(*RANGE))  # its audio runs far past the dataset's range

    try:
        payload = Path(path).expanduser().read_bytes()
        if payload.startswith(LFS_START):
            raise InputError(LFS_POINTER)
        record = proto.SequenceExample.FromString(payload)
        rgb, audio = frames("RGB/feature/floats", RGB), frames("AUDIO/feature/floats", AUDIO)
        audio = audio[: len(rgb) or None]  # MediaPipe's end time cuts the pictures alone
        id = text_of(record.context.feature["clip/data_path"]) or str(path)
        return as_stored(Video(id, [], rgb, audio))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except DecodeError, ValueError:  # the second is for frames of another width
        raise InputError(f"{path}: not a whole features.pb; extract it again") from None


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


def check_record(context: Context, lists: Lists, id_key: str) -> None:
    found = lists.keys() & WIDTHS if lists else {key for key in MEAN_WIDTHS if key in context}
    if "RGB/feature/floats" in lists:
        raise InputError(f"it has MediaPipe's keys; {MEDIAPIPE}")
    if not found:
        keys = sorted([*context, *lists])[:9]
        raise InputError(f"it has no rgb or audio, only {keys}; if it is a video, {REWRITE}")
    others = {*(lists or context)} - found if len(found) == 1 else ()
    for key in sorted(others):  # the other half may be there, under another name
        size = first_frame(lists[key]).ByteSize() if lists else len(context[key].float_list.value)
        if size > 32:  # features are far longer than, say, a timestamp
            raise InputError(f"it has features under the unknown key {key!r}; {REWRITE}")
    for key in found:
        if lists and not is_frame_list(lists[key], WIDTHS[key]):
            floats = first_frame(lists[key]).HasField("float_list")
            cause = "floats, not bytes" if floats else f"not all {WIDTHS[key]} bytes wide"
            raise InputError(f"its {key} frames are {cause}; {REWRITE}")
        given = not lists and context[key].ByteSize() > 2  # an empty list takes 2 bytes
        if given and len(context[key].float_list.value) != MEAN_WIDTHS[key]:
            raise InputError(f"its {key} is not {MEAN_WIDTHS[key]} floats wide; {REWRITE}")
    if context:  # the VGGish demo writes none
        check_context(context[id_key], context["labels"])


def check_context(id: proto.Feature, labels: proto.Feature) -> None:
    text, numbers = text_of(id), labels.int64_list.value[:]
    if not text or CONTROL.search(text) or len(id.bytes_list.value) > 1:
        raise InputError("its id is missing, split or has control characters; give it plain text")
    if labels.WhichOneof("kind") not in ("int64_list", None):
        raise InputError(f"its labels are not integers; {REWRITE}")
    for label in numbers:
        if not 0 <= label < MAX_CLASSES:
            raise InputError(f"label {label} is outside 0 to {MAX_CLASSES - 1}; renumber it")
    check_class_numbers(numbers)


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
        raise InputError(f"{len(audio)} audio frames for {T} rgb frames; resample it to match")
    if rgb.dtype != np.uint8 and not (np.isfinite(rgb).all() and np.isfinite(audio).all()):
        raise InputError("its means hold NaN or infinity; compute the features again")


# A user's arrays are checked here, whichever call they come through.


def as_stored(video: Video) -> Video:
    """As it will read back from a shard: frames as bytes, or one row of floats as means."""
    parts = {}
    for name, given in ("rgb", video.rgb), ("audio", video.audio):
        none = np.zeros((0, WIDTHS[name]))
        parts[name] = rows = np.atleast_2d(as_features(none if given is None else given))
        if rows.shape[1:] != (WIDTHS[name],):
            raise InputError(f"{name} is {rows.shape}; give it as (T, {WIDTHS[name]}), or None")
    rgb, audio = parts.values()
    if len(rgb) and len(audio) > len(rgb) + 2:
        fix = "resample the sound to one row for each picture"
        raise InputError(f"{len(audio):,} rows of audio for {len(rgb):,} pictures; {fix}")
    if any(len(rows) > 1 or rows.dtype == np.uint8 for rows in (rgb, audio)):
        # A row of zeros means that there is none, in floats as in bytes.
        rgb, audio = (quantize(rows) * rows.any(1, keepdims=True) for rows in (rgb, audio))
    check_frames(rgb, audio)
    rgb, audio = aligned(rgb, audio)
    return video._replace(rgb=rgb, audio=audio)


def as_features(given: Any) -> np.ndarray:
    """Bytes or float32, from an array, a tensor or a list."""
    if hasattr(given, "detach"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    array = np.asarray(given)
    if array.dtype.kind not in "uif":
        raise InputError(f"the features are of type {array.dtype}; give numbers")
    whole = array.dtype.kind != "f"
    if array.dtype == np.uint8 or (whole and like_bytes(array) and not (array >> 8).any()):
        return array.astype(np.uint8, copy=False)
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise InputError("the features hold NaN or infinity; compute them again")
    if like_bytes(array):
        raise InputError(LIKE_BYTES)
    return array


LIKE_BYTES = (
    "these features are on the scale of stored bytes, 0 to 255, but are not bytes; convert whole "
    "ones with .astype(np.uint8), and dequantize bytes before you average or mix them"
)


def like_bytes(features: Any) -> bool:
    """Of an array or a tensor. Stored bytes average about 128, and features 0."""
    return bool(features.sum() > 32 * (features != 0).sum())  # zeros may be padding


def check_scale(features: np.ndarray) -> None:
    sizes = np.abs(features)
    if np.count_nonzero(sizes > 2.01) > np.count_nonzero(sizes) / 2:
        fix = "centre and scale them (see docs/data.md)"
        raise InputError(f"most of these features lie beyond ±2, and would be clipped; {fix}")
    if 0 < sizes.max(initial=0) < 0.25:
        warnings.warn("these features use few of the 256 levels; scale them to ±2", stacklevel=3)


def as_labels(given: Any, release: Release) -> list[int]:
    labels = np.ravel(given.tolist() if hasattr(given, "tolist") else [*given]).tolist()
    check_class_numbers(labels)  # before floats or bools fail as such
    if release is not None and release not in CLASSES:
        raise InputError(f"there is no release={release!r}; choose from {(*CLASSES,)}")
    if release and max(labels, default=0) >= CLASSES[release]:
        raise InputError(f"its labels are not those of release={release!r}; leave that out")
    return labels


# For speed alone: protobuf's parser would copy every frame, so we find them where they lie.

NOTHING = memoryview(b"")
TAGS = {1 << 3 | 2: 0, 2 << 3 | 2: 1}  # a field's number, then 2 for "it has a size"
FRAME_PREFIX = {n: frame_list([bytes(n)]).SerializeToString()[:9] for n in (RGB, AUDIO)}


def open_payload(payload: memoryview) -> tuple[Context, Lists]:
    """A payload's fields are {1: context, 2: lists}, and a list's are {1: name, 2: frames}."""
    context, entries = fields(payload)
    lists = {}
    for piece in entries:
        for entry in fields(piece)[0]:
            names, frames = fields(entry)
            lists[str(names[-1], "utf-8", "replace")] = joined(frames)
    return proto.Features.FromString(joined(context)).feature, lists


def fields(message: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """The contents of a message's fields 1 and 2. Each is a tag, a size, and then the contents."""
    found: tuple[list[memoryview], list[memoryview]] = [], []
    at, end = 0, len(message)
    for _ in range(MAX_FRAMES + 1):
        if at >= end:
            break
        tag, size, shift = message[at], message[at + 1], 7
        at += 2
        while size >> shift and shift < 35:  # the size comes 7 bits a byte; a top bit means "more"
            size += (message[at] - 1) << shift  # the 1 takes that bit away
            at, shift = at + 1, shift + 7
        found[TAGS[tag]].append(message[at : at + size])  # any other field is refused
        at += size
    if at != end:
        raise DecodeError
    return found


def joined(pieces: list[memoryview]) -> memoryview:
    """Protobuf reads a message that comes in pieces as if they stood end to end."""
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


def view_frames(frames: memoryview, width: int) -> np.ndarray:
    """(T, width). A list of frames is T rows: 9 bytes of protobuf, then the frame."""
    return np.ndarray((len(frames) // (9 + width), 9 + width), np.uint8, frames)[:, 9:]


def is_frame_list(frames: memoryview, width: int) -> bool:
    T, leftover = divmod(len(frames), 9 + width)
    prefixes = np.ndarray(T, "V9", frames, strides=9 + width)
    return not leftover and prefixes.tobytes() == FRAME_PREFIX[width] * T


def first_frame(frames: memoryview) -> proto.Feature:
    return proto.Feature.FromString(fields(frames)[0][0] if frames else NOTHING)


def view_mean(feature: proto.Feature, width: int) -> np.ndarray:
    """(1, width), or (0, width) if it is missing. Serialised, a float list ends in raw floats."""
    feature.DiscardUnknownFields()
    raw = bytearray(feature.SerializeToString()[-4 * width :])
    return np.ndarray((len(raw) // (4 * width), width), "<f4", raw)


def main() -> None:
    from plumbing.running import inspection  # here, so that the rest works by itself

    inspection.main()


if __name__ == "__main__":
    main()
