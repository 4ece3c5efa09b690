"""YouTube-8M's files. A shard is a row of records, one for each video:

    ┌─────────────────┬────────────┬──────────────────────────┬────────────┐
    │ length: 8 bytes │ its CRC: 4 │ payload: `length` bytes  │ its CRC: 4 │
    └─────────────────┴────────────┴──────────────────────────┴────────────┘
    payload = context   id, labels
            + lists     rgb: T frames of 1024 bytes; audio: T frames of 128 bytes

A video-level record has no lists: its context holds the mean frame, as mean_rgb and mean_audio.

`python yt8m.py PATH...` says what some shards hold and whether they are whole.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError
from tfrecord import example_pb2 as proto

from plumbing import CONTROL, PLAIN, AnyPath, InputError, explain, replacing

RGB, AUDIO = 1024, 128  # features in a frame
STEP, LOWEST = 4 / 255, 4 / 512 - 2  # a stored byte q stands for q * STEP + LOWEST
HEADER, FOOTER = 12, 4  # bytes before and after a payload

Release = int | str | None  # each numbers its classes differently; None is a user's own videos
CLASSES: dict[Release, int] = {2017: 4716, 2018: 3862, "AudioSet": 527}
Context = Any  # protobuf's map from a name to a list of bytes, integers or floats
Lists = dict[str, memoryview]


class Video(NamedTuple):
    id: str
    labels: Sequence[int]
    rgb: np.ndarray  # (T, 1024) uint8, or (1, 1024) float32 means; all zero if there is no picture
    audio: np.ndarray  # (T, 128), likewise
    release: Release = None

    @property
    def level(self) -> str:
        return "frame-level" if self.rgb.dtype == np.uint8 else "video-level"


# Reading.


def read_videos(path: AnyPath) -> Iterator[Video]:
    for number, payload in enumerate(read_records(path), 1):
        with blaming(path, number):
            video = parse_video(payload)
        yield video


def read_records(path: AnyPath) -> Iterator[memoryview]:
    """Each record's payload."""
    with open(path, "rb") as file:
        number = 1
        while number == 1 or file.peek(1):
            with blaming(path, number):
                header = file.read(HEADER)
                rest = file.read(record_size(header) - HEADER)
                payload = unwrap_record(memoryview(bytearray(header) + rest))
            yield payload
            number += 1


def record_size(header: bytes | memoryview) -> int:
    check_header(bytes(header[:HEADER]))
    return HEADER + int.from_bytes(header[:8], "little") + FOOTER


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


def parse_video(payload: memoryview) -> Video:
    context, lists = open_payload(payload)
    check_record(context, lists)
    id, labels, release = parse_context(context)
    if "audio_embedding" in lists:  # AudioSet is YouTube-8M's sister: the same sound, no picture
        lists["audio"] = lists["audio_embedding"]
        release = "AudioSet" if release == 2017 else release
    if lists:
        rgb = view_frames(lists.get("rgb", NOTHING), RGB)
        audio = view_frames(lists.get("audio", NOTHING), AUDIO)
    else:
        rgb = view_mean(context["mean_rgb"], RGB)
        audio = view_mean(context["mean_audio"], AUDIO)
    return Video(id, labels, *aligned(rgb, audio), release)


def parse_context(context: Context) -> tuple[str, list[int], Release]:
    """The id, the labels and the release, which Google's records show only by their ids."""
    key = "video_id" if "video_id" in context else "id"
    id = text_of(context[key])
    if "release" in context:  # our writer says which
        release = next((r for r in CLASSES if str(r) == text_of(context["release"])), None)
    elif "own" in context or not PLAIN.fullmatch(id):
        release = None
    else:
        release = {("video_id", 11): 2017, ("id", 4): 2018}.get((key, len(id)))
    return id, context["labels"].int64_list.value[:], release


def text_of(feature: proto.Feature) -> str:
    return b"".join(feature.bytes_list.value).decode(errors="backslashreplace")


def aligned(rgb: np.ndarray, audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One length for both: a sound track may end a little early or late, or be missing."""
    check_frames(rgb, audio)
    if len(rgb) == 0:
        return np.zeros((len(audio), RGB), audio.dtype), audio
    if len(audio) < len(rgb):
        return rgb, np.vstack([audio, np.zeros((len(rgb) - len(audio), AUDIO), audio.dtype)])
    return rgb, audio[: len(rgb)]


def dequantize(stored: np.ndarray) -> np.ndarray:
    """Stored features as float32. Zero bytes give -2, even where they stand for no audio."""
    return stored * np.float32(STEP) + np.float32(LOWEST) if stored.dtype == np.uint8 else stored


# Writing, and one's own videos.


def quantize(features: np.ndarray) -> np.ndarray:
    """The nearest byte to each feature. Values beyond ±2 are clipped, as in the dataset."""
    if not np.isfinite(features).all():
        raise InputError("the features hold NaN or infinity; compute them again")
    if 0 < np.abs(features).max(initial=0) < 0.25:
        warnings.warn("these features use few of the 256 levels; scale them to ±2", stacklevel=2)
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
            except (TypeError, ValueError) as error:
                raise InputError(f"{path}, video {number}: {error}") from None
            file.write(wrap_record(payload))
        if len(levels) != 1:
            raise InputError(f"{path}: give one video or more, all as frames or all as means")


def serialize_video(video: Video) -> bytes:
    record = proto.SequenceExample()  # without frames, its bytes are those of an Example
    context = record.context.feature
    context["video_id" if video.release == 2017 else "id"].bytes_list.value.append(
        video.id.encode()
    )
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
        return quantize(np.array(rows).reshape(-1, width))

    try:
        record = proto.SequenceExample.FromString(Path(path).read_bytes())
        rgb, audio = frames("RGB/feature/floats", RGB), frames("AUDIO/feature/floats", AUDIO)
        id = text_of(record.context.feature["clip/data_path"]) or str(path)
        return Video(id, [], *aligned(rgb, audio))
    except DecodeError:
        raise InputError(
            f"{path}: not a whole features.pb of MediaPipe's; check the file"
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


# Checks. Each gives a cause and a fix, and `blaming` adds the file and the record.

MAX_FRAMES, MAX_RECORD_BYTES, MAX_CLASSES = 100_000, 256 << 20, 100_000  # 27 hours of frames
WIDTHS = {"rgb": RGB, "audio": AUDIO, "audio_embedding": AUDIO}
MEAN_WIDTHS = {"mean_rgb": RGB, "mean_audio": AUDIO}
AGAIN, REWRITE = "download or copy it again", "write it with yt8m.write_videos (see docs/data.md)"
CUT_SHORT = f"the file is cut short; {AGAIN}"
MEDIAPIPE = "read MediaPipe's features.pb with yt8m.read_mediapipe (see docs/data.md)"


@contextmanager
def blaming(path: AnyPath, number: int) -> Iterator[None]:
    try:
        yield
        return
    except InputError as error:
        cause = str(error)
    except (DecodeError, LookupError):
        cause = "not a YouTube-8M record; give only YouTube-8M or AudioSet shards"
    except OSError as error:
        cause = explain(error)
    raise InputError(f"{path}, record {number}: {cause}")


def check_header(header: bytes) -> None:
    if masked_crc(header[:8]) == header[8:]:
        if int.from_bytes(header[:8], "little") > MAX_RECORD_BYTES:
            raise InputError("the record is past the limit of 256 MiB; split the video")
    elif not header:
        raise InputError(f"the file is empty; remove it, or {AGAIN}")
    elif header.startswith(b"\x1f\x8b"):
        raise InputError("this is a gzip file; unpack it")
    elif re.fullmatch(rb"\s*<[ -~\s]+", header):
        raise InputError(f"this is a web page, not a shard; {AGAIN}")
    elif re.fullmatch(rb"(\xef\xbb\xbf)?[ -~\s]{4,}", header):
        raise InputError("this is text, such as a CSV, not a shard; give only TFRecord files")
    elif header.startswith(b"\n"):  # as a bare payload does
        raise InputError(f"no TFRecord framing; {MEDIAPIPE}, and if it is a shard, {AGAIN}")
    elif not any(header):
        raise InputError(f"the file is padded with zeros; {AGAIN}")
    elif len(header) < HEADER:
        raise InputError(CUT_SHORT)
    else:
        raise InputError(f"no TFRecord framing: leave it out if it is no shard, else {AGAIN}")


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
    check_context(context)


def check_unknown_keys(context: Context, lists: Lists) -> None:
    if lists:  # a frame of features is far longer than, say, a timestamp
        wide = [key for key in lists if first_frame(lists[key]).ByteSize() > 32]
    else:
        wide = [key for key in context if len(context[key].float_list.value) > 32]
    if unknown := sorted({*wide} - {*WIDTHS, *MEAN_WIDTHS}):
        raise InputError(f"it has features under the unknown key {unknown[0]!r}; {REWRITE}")


def check_context(context: Context) -> None:
    id = text_of(context["video_id" if "video_id" in context else "id"])
    if not id or CONTROL.search(id):
        raise InputError("its id is missing or holds control characters; give it one of plain text")
    if context["labels"].WhichOneof("kind") not in ("int64_list", None):
        raise InputError(f"its labels are not integers; {REWRITE}")
    for label in context["labels"].int64_list.value:
        if not 0 <= label < MAX_CLASSES:
            raise InputError(f"label {label} is outside 0 to {MAX_CLASSES - 1}; renumber it")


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


def check_writable(video: Video) -> None:
    for name, rows in ("rgb", video.rgb), ("audio", video.audio):
        frames = rows.dtype == video.rgb.dtype == np.uint8
        mean = rows.dtype.kind == video.rgb.dtype.kind == "f" and rows.shape[:1] == (1,)
        if rows.shape[1:] != (WIDTHS[name],) or not (frames or mean):
            raise InputError(
                f"{name} is {rows.dtype} {rows.shape}; give rgb and audio as (T, 1024) and "
                "(T, 128) bytes from yt8m.quantize, or as (1, 1024) and (1, 128) float means"
            )
    if video.release is not None and max(video.labels, default=0) >= CLASSES.get(video.release, 0):
        raise InputError(f"its labels are not those of release={video.release!r}; leave that out")


# For speed alone: protobuf's parser would copy every frame, so we find them where they lie.

NOTHING = memoryview(b"")
FRAME_PREFIX = {n: frame_list([bytes(n)]).SerializeToString()[:9] for n in (RGB, AUDIO)}


def open_payload(payload: memoryview) -> tuple[Context, Lists]:
    """A payload's fields are {1: context, 2: lists}, and a list's are {1: name, 2: frames}."""
    parts = dict(fields(payload))
    context = proto.Features.FromString(parts.get(1, NOTHING)).feature
    entries = (dict(fields(entry)) for _, entry in fields(parts.get(2, NOTHING)))
    return context, {str(e[1], "utf-8", "replace"): e.get(2, NOTHING) for e in entries}


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """(number, contents) of each field of a protobuf message: a tag, a size, the contents."""
    at = 0
    for _ in range(1000):  # a real record has a handful
        if at == len(message):
            return
        tag, size = message[at], 0
        for shift in range(0, 35, 7):  # the size comes 7 bits a byte; a top bit means "more"
            at += 1
            size |= (message[at] & 127) << shift
            if message[at] < 128:
                break
        start, at = at + 1, at + 1 + size
        if tag & 7 != 2 or at > len(message):
            break
        yield tag >> 3, message[start:at]
    raise DecodeError


def view_frames(frames: memoryview, width: int) -> np.ndarray:
    """(T, width). A list of frames is T rows: 9 bytes of protobuf, then the frame."""
    return np.frombuffer(frames, np.uint8).reshape(-1, 9 + width)[:, 9:]


def is_frame_list(frames: memoryview, width: int) -> bool:
    T, leftover = divmod(len(frames), 9 + width)
    prefixes = np.ndarray(T, "V9", frames, strides=9 + width)
    return not leftover and prefixes.tobytes() == FRAME_PREFIX[width] * T


def first_frame(frames: memoryview) -> proto.Feature:
    return proto.Feature.FromString(next(fields(frames), (1, NOTHING))[1])


def view_mean(feature: proto.Feature, width: int) -> np.ndarray:
    """(1, width), or (0, width) if it is missing. Serialised, a float list ends in raw floats."""
    raw = feature.SerializeToString()[-4 * width :] if feature.float_list.value else b""
    return np.frombuffer(bytearray(raw), "<f4").reshape(-1, width)


def main() -> None:
    import shards  # here, since it imports this module

    shards.main()


if __name__ == "__main__":
    main()
