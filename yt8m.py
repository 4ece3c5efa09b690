"""YouTube-8M's files: find, read, check and write shards.

`python yt8m.py PATH...` says what the shards hold and whether they are whole.
"""

import argparse
import glob
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError
from tfrecord import example_pb2 as proto

from plumbing import AnyPath, InputError, clean_exit, read_table, replacing

RGB, AUDIO = 1024, 128  # features in a frame
STEP, LOWEST = 4 / 255, 4 / 512 - 2  # a stored byte q stands for q * STEP + LOWEST
CLASSES = {2017: 4716, 2018: 3862}  # the two releases also number their classes differently
MAX_FRAMES, MAX_RECORD_BYTES, MAX_CLASSES = 100_000, 256 << 20, 100_000  # 27 hours of frames
SHARD_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")  # these would garble a terminal or a CSV row
AGAIN, REWRITE = "download it again", "write it with yt8m.write_videos (see docs/data.md)"


class Video(NamedTuple):
    id: str
    labels: Sequence[int]
    rgb: np.ndarray  # (T, 1024) uint8, or (1, 1024) float32 means in a video-level shard
    audio: np.ndarray  # (T, 128), likewise; all zero where there is no audio
    release: int | None = None  # whose classes the labels mean; None if unlabelled or a user's own
    size: int = 0  # bytes in its shard

    @property
    def level(self) -> str:
        return "frame-level" if self.rgb.dtype == np.uint8 else "video-level"


def dequantize(stored: np.ndarray) -> np.ndarray:
    """Stored features as float32. Video-level means already are."""
    return stored * np.float32(STEP) + np.float32(LOWEST) if stored.dtype == np.uint8 else stored


def quantize(features: np.ndarray) -> np.ndarray:
    """The nearest byte to each feature. Values beyond ±2 are clipped, as in the dataset."""
    if not np.isfinite(features).all():
        raise InputError("the features hold NaN or infinity; compute them again")
    return np.rint((features - LOWEST) / STEP).clip(0, 255).astype(np.uint8)


def find_shards(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """The files behind some shards, folders (searched to any depth) and globs."""
    found: dict[str, Path] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name, files = os.path.expanduser(given), []
        for match in [name] if os.path.lexists(name) else glob.glob(name, recursive=True):
            if os.path.isdir(match):
                inside = glob.glob(f"{glob.escape(match)}/**", recursive=True)
                files += [f for f in inside if SHARD_NAME.search(f) and not os.path.isdir(f)]
            else:
                files.append(match)
        if not files:
            raise InputError(f"{given}: no *.tfrecord shards here; check the path")
        for file in sorted(set(map(Path, files))):
            if file.suffix == ".json":  # the download script keeps its plan beside the shards
                continue
            if found.setdefault(os.path.realpath(file), file) is not file:
                raise InputError(f"{file}: this shard is given twice; give each one once")
    if not found:
        raise InputError(f"{paths}: no shards here, only JSON; check the path")
    return sorted(found.values(), key=lambda file: (file.name, file))


def split_of(path: Path) -> str | None:
    return next((s for s in ("train", "validate", "test") if path.name.startswith(s)), None)


# A shard is a row of records: length (8 bytes), its CRC (4), payload, its CRC (4).


def masked_crc(data: bytes | memoryview) -> bytes:
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def wrap_record(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return length + masked_crc(length) + payload + masked_crc(payload)


def read_records(path: AnyPath) -> Iterator[memoryview]:
    with open(path, "rb") as file:
        if not file.peek(1):
            raise InputError(f"the file is empty; {AGAIN}")
        while header := file.read(12):
            if masked_crc(header[:8]) != header[8:]:
                raise InputError(explain_header(header, first=file.tell() <= 12))
            length = int.from_bytes(header[:8], "little")
            if length > MAX_RECORD_BYTES:
                raise InputError(f"it claims {length:,} bytes, past the limit of 256 MiB; {AGAIN}")
            payload = np.empty(length, np.uint8).data
            if file.readinto(payload) < length or len(crc := file.read(4)) < 4:
                raise InputError(f"the file is cut short; {AGAIN}")
            if masked_crc(payload) != crc:
                raise InputError(f"the data is damaged (wrong CRC); {AGAIN}")
            yield payload


def checksum(path: AnyPath) -> int:
    """A CRC of the records' CRCs: it tells two shards apart without reading their payloads."""
    total = 0
    with open(path, "rb", buffering=0) as file:
        while (header := file.read(12))[8:] == masked_crc(header[:8]):
            file.seek(min(int.from_bytes(header[:8], "little"), MAX_RECORD_BYTES), os.SEEK_CUR)
            total = crc32c(file.read(4), total)
    return total


def explain_header(header: bytes, first: bool) -> str:
    if first and header.startswith(b"\x1f\x8b"):
        return "this is a gzip file; unpack it with gunzip"
    if first and re.fullmatch(rb"(\xef\xbb\xbf)?[ -~\s]+", header):
        return f"this is text (an error page or a CSV?), not a TFRecord file; {AGAIN}"
    if not any(header):
        return f"the file is padded with zeros; {AGAIN}"
    if first and len(header) == 12:
        return f"no TFRecord framing: damaged, or another kind of file; {AGAIN} or {REWRITE}"
    cause = "the file is cut short" if len(header) < 12 else "the length is damaged (wrong CRC)"
    return f"{cause}; {AGAIN}"


# A payload is a protobuf message: {1: context (id, labels, means), 2: named lists of frames}.


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """(number, contents) of a message's fields. Unlike protobuf's parser, this copies nothing."""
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


def view_frames(frames: memoryview, name: str, width: int) -> np.ndarray:
    """(T, width) in place: a list of frames is rows of 9 bytes of protobuf, then the frame."""
    rows = np.frombuffer(frames, np.uint8, len(frames) // (9 + width) * (9 + width))
    rows = rows.reshape(-1, 9 + width)
    if rows.size != len(frames) or rows[:, :9].tobytes() != FRAME_PREFIX[width] * len(rows):
        first = proto.Feature.FromString(next(fields(frames))[1])
        floats = first.HasField("float_list")
        cause = "floats, not bytes" if floats else f"not all {width} bytes wide"
        raise InputError(f"its {name} frames are {cause}; {REWRITE}")
    return rows[:, 9:]


def frame_list(frames: Iterable[bytes]) -> proto.FeatureList:
    return proto.FeatureList(feature=[{"bytes_list": {"value": [frame]}} for frame in frames])


FRAME_PREFIX = {n: frame_list([bytes(n)]).SerializeToString()[:9] for n in (RGB, AUDIO)}


def read_mean(feature: proto.Feature, name: str, width: int) -> np.ndarray:
    """(1, width). Serialised, a float list ends in its raw floats: far faster than one by one."""
    if len(feature.float_list.value) != width:
        raise InputError(f"its {name} is not {width} floats wide; {REWRITE}")
    mean = np.frombuffer(bytearray(feature.SerializeToString()[-4 * width :]), "<f4")[None]
    if not np.isfinite(mean).all():
        raise InputError(f"its {name} holds NaN or infinity; compute the features again")
    return mean


def parse_video(payload: memoryview) -> Video:
    parts, nothing = dict(fields(payload)), memoryview(b"")
    context = proto.Features.FromString(parts.get(1, nothing)).feature
    entries = (dict(fields(entry)) for _, entry in fields(parts.get(2, nothing)))
    lists = {str(entry[1], "utf-8"): entry.get(2, nothing) for entry in entries}

    if "rgb" in lists:
        rgb = view_frames(lists["rgb"], "rgb", RGB)
        audio = view_frames(lists.get("audio", nothing), "audio", AUDIO)
    elif "mean_rgb" in context and not lists:
        rgb, audio = read_mean(context["mean_rgb"], "mean_rgb", RGB), np.zeros((0, AUDIO), "f4")
        if context["mean_audio"].ByteSize() > 2:  # an empty list takes 2 bytes
            audio = read_mean(context["mean_audio"], "mean_audio", AUDIO)
    else:
        raise InputError(f"it has no rgb or mean_rgb, only {[*context, *lists][:9]}; {REWRITE}")
    T = len(rgb)
    if T == 0:
        raise InputError("the video has no frames; leave it out")
    if T > MAX_FRAMES:
        raise InputError(f"{T:,} frames are past the limit of {MAX_FRAMES:,}; split the video")
    if len(audio) != T:  # a sound track may end a little before or after the picture
        if len(audio) and abs(len(audio) - T) > 2 + T // 10:
            raise InputError(f"{len(audio)} audio frames for {T} rgb frames; extract it again")
        audio = np.pad(audio[:T], [(0, max(0, T - len(audio))), (0, 0)])

    key, release = ("video_id", 2017) if "video_id" in context else ("id", 2018)
    id = b"".join(context[key].bytes_list.value).decode()
    if not id or CONTROL.search(id):
        raise InputError(f"its id is missing or holds control characters; {REWRITE}")
    if context["labels"].WhichOneof("kind") not in ("int64_list", None):
        raise InputError(f"its labels are not integers; {REWRITE}")
    labels = context["labels"].int64_list.value[:]
    own = "own" in context or re.search(r"[./\\]", id)  # our writer's mark; the extractor's paths
    return Video(id, labels, rgb, audio, None if own or not labels else release, len(payload) + 16)


def read_videos(path: AnyPath, classes: int | None = None) -> Iterator[Video]:
    """A shard's videos, all checked. Labels must be below `classes`, or the release's count."""
    number, level, release = 1, None, None
    try:
        for payload in read_records(path):
            video = parse_video(payload)
            level, release = level or video.level, release or video.release
            if video.level != level or video.release not in (None, release):
                raise InputError("its level or release is not that of the others; keep them apart")
            check_labels(video, classes)
            yield video
            number += 1
    except InputError as error:
        raise InputError(f"{path}, record {number}: {error}") from None
    except (DecodeError, LookupError, UnicodeDecodeError):
        raise InputError(f"{path}, record {number}: not a YouTube-8M record; {REWRITE}") from None
    except OSError as error:
        raise InputError(f"{path}, record {number}: {error.strerror}; check the file") from None


def check_labels(video: Video, classes: int | None) -> None:
    classes = classes or CLASSES.get(video.release or 0, MAX_CLASSES)
    for label in video.labels:
        if not 0 <= label < classes:
            raise InputError(f"label {label} is outside 0 to {classes - 1}; fix it, or --classes")


def serialize_video(video: Video) -> bytes:
    record = proto.SequenceExample()  # without frames, its bytes are those of an Example
    context = record.context.feature
    key = "video_id" if video.release == 2017 else "id"
    context[key].bytes_list.value.append(video.id.encode())
    context["labels"].int64_list.value.extend(video.labels)
    if video.release is None:
        context["own"].int64_list.value.append(1)
    for name, rows in ("rgb", video.rgb), ("audio", video.audio):
        if rows.ndim == 2 and rows.dtype == video.rgb.dtype == np.uint8:
            record.feature_lists.feature_list[name].CopyFrom(frame_list(map(bytes, rows)))
        elif rows.ndim == 2 and len(rows) == 1 and rows.dtype.kind == video.rgb.dtype.kind == "f":
            context[f"mean_{name}"].float_list.value.extend(rows[0].tolist())
        else:
            raise InputError(
                f"{name} is {rows.dtype} {rows.shape}; give both rgb and audio as (T, width) uint8 "
                "frames from yt8m.quantize, or both as (1, width) float means"
            )
    return record.SerializeToString(deterministic=True)


def write_videos(path: AnyPath, videos: Iterable[Video]) -> None:
    """Write one shard. What the reader would refuse is refused here, and `path` is left alone."""
    with replacing(path, "wb") as file:
        for number, video in enumerate(videos, 1):
            try:
                file.write(wrap_record(serialize_video(video)))
            except (TypeError, ValueError) as error:
                raise InputError(f"{path}, video {number}: {error}") from None
        file.flush()
        for _ in read_videos(file.name):  # the reader has the checks
            pass


def read_names(path: AnyPath, classes: int) -> list[str]:
    """The name of each class, from either of Google's two layouts."""
    names: dict[int, str] = {}
    for line, label, name in read_table(path, ("label_id", "label_name"), ("Index", "Name")):
        if not re.fullmatch(r"\s*\d{1,9}\s*", label) or int(label) in names:
            raise InputError(f"{path}, line {line}: {label!r} is not a new label number; fix it")
        names[int(label)] = " ".join(CONTROL.sub(" ", name).split())
    if (count := max(names, default=-1) + 1) != classes:
        raise InputError(f"{path}: names {count} classes, not the model's {classes}; use its list")
    return [names.get(label) or f"topic {label}" for label in range(classes)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Say what shards hold and whether they are whole.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a shard, a folder or a glob")
    totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    bad = 0
    with clean_exit():
        paths = find_shards(parser.parse_args().paths)
        for path in paths:
            count, release = Counter(shards=1), None
            try:
                for video in read_videos(path):
                    count["videos"] += 1
                    count["frames"] += len(video.rgb)
                    count["labels"] += len(video.labels)
                    release = release or video.release
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)
                bad += 1
                continue
            origin = f"{release} release, {CLASSES[release]} classes" if release else "no release"
            totals[split_of(path) or "other", video.level, origin].update(count)
    for (split, level, origin), count in totals.items():
        frames = f"{count['frames']:,} frames, " * (level == "frame-level")
        print(f"{split} ({level}, {origin}): {count['shards']:,} shards, ", end="")
        print(f"{count['videos']:,} videos, {frames}{count['labels']:,} labels")
    print(f"{len(paths) - bad:,} of {len(paths):,} shards are whole")
    sys.exit(bad > 0)


if __name__ == "__main__":
    main()
