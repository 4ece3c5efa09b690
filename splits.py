"""Which shards are for what, and whether they fit together. Checked before any work starts."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from crc32c import crc32c

import yt8m
from plumbing import AnyPath, InputError


class Shard(NamedTuple):
    path: Path
    size: int
    level: str
    release: int | None
    labelled: bool
    key: str  # its name and a checksum of its first video: the same wherever the file is moved


Splits = dict[str, list[Shard]]  # "train", "validate" and "test"


def peek(path: Path) -> Shard:
    """Describe a shard from its first video, or its first labelled one if it should have labels."""
    videos = yt8m.read_videos(path, yt8m.MAX_CLASSES)
    first = video = next(videos)
    if not first.labels and yt8m.split_of(path) != "test":
        video = next((video for video in videos if video.labels), first)
    key = f"{path.name} {crc32c(first.id.encode() + first.rgb[0].tobytes()):08x}"
    return Shard(path, path.stat().st_size, first.level, video.release, bool(video.labels), key)


def edition(shard: Shard) -> str:
    """Tells two versions of a shard apart. Users' own may get new labels at the same size."""
    return f"{shard.path.name} {shard.size if shard.release else yt8m.checksum(shard.path)}"


def survey(paths: AnyPath | Iterable[AnyPath]) -> list[Shard]:
    shards = [peek(path) for path in yt8m.find_shards(paths)]
    for kinds in (
        {shard.level: shard.path for shard in shards},
        {f"from the {shard.release} release": shard.path for shard in shards if shard.release},
    ):
        if len(kinds) > 1:
            mix = " but ".join(f"{path} is {kind}" for kind, path in kinds.items())
            raise InputError(f"{mix}; give one kind at a time")
    seen: dict[object, Shard] = {}
    for shard in shards:
        twin = seen.setdefault((yt8m.split_of(shard.path), shard.size, shard.key[-8:]), shard)
        if twin is not shard:
            raise InputError(f"{shard.path}: given twice, as a copy of {twin.path}; remove one")
    return shards


def assign(shards: list[Shard], unnamed: str) -> Splits:
    """Sort shards into splits by name. Any other name goes to the split `unnamed`."""
    splits: Splits = {"train": [], "validate": [], "test": []}
    for shard in shards:
        split = yt8m.split_of(shard.path) or unnamed
        if split != "test" and not shard.labelled:
            raise InputError(f"{shard.path}: no labels to {split} on; to predict it, name it test*")
        splits[split].append(shard)
    return splits


def release_of(shards: list[Shard]) -> int | None:
    return next((shard.release for shard in shards if shard.release), None)


def count_classes(shards: list[Shard]) -> int:
    if (release := release_of(shards)) is None:
        raise InputError(f"{shards[0].path}: these videos are of no release; give --classes")
    return yt8m.CLASSES[release]


def check_fit(shards: list[Shard], run: Path, release: int | None, classes: int) -> None:
    """A run's classes mean nothing to the labels of another release."""
    for shard in shards:
        if shard.release not in (None, release) and yt8m.CLASSES[shard.release or 0] != classes:
            raise InputError(
                f"{shard.path}: its labels are the {shard.release} release's, but {run} has "
                f"{classes} other classes; use its kind of shards, or --init with --classes"
            )


def check_level(shards: list[Shard], encoder: str) -> None:
    if encoder == "lstm" and shards[0].level == "video-level":
        raise InputError(
            f"{shards[0].path}: video-level shards have no frames for an LSTM to read; "
            "use frame-level shards, or the model mlp"
        )


def estimate_videos(shards: list[Shard]) -> int:
    """A shard does not say how many videos it holds: divide the bytes by a sample's mean size."""
    sample = shards[:: max(1, len(shards) // 8)]
    readers = (yt8m.read_videos(shard.path, yt8m.MAX_CLASSES) for shard in sample)
    sizes = [video.size for videos in readers for video in itertools.islice(videos, 50)]
    return round(sum(shard.size for shard in shards) * len(sizes) / sum(sizes))
