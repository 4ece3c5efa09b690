"""Which videos are for what, and whether they fit together. Settled before any work starts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import index
import shards
from index import Index, Shard
from machine import say
from plumbing import InputError

Files = dict[str, list[Path]]  # for "train", "validate" and "test"


class Splits(NamedTuple):
    train: Index
    validate: Index
    test: Index


class Seen(NamedTuple):
    """The videos that some weights were trained on."""

    videos: np.ndarray  # fingerprints of their ids and features
    shards: list[int]  # format-1 runs knew only whole shards, by `Shard.first`


def assign(data: Sequence[str], told: dict[str, list[str]], training: bool) -> Files:
    """`told` holds --train, --validate and --test. The rest go by their names."""
    files = {split: list(shards.find(told.get(split, []))) for split in Splits._fields}
    taken = {path.absolute() for paths in files.values() for path in paths}
    named = {p: split for p, split in shards.find(data).items() if p.absolute() not in taken}
    unnamed = [path for path, split in named.items() if split is None]
    if training and unnamed and (files["train"] or "train" in named.values()):
        raise InputError(
            f"{unnamed[0]}: its name gives no split, and others are for training; "
            "give it to --train, --validate or --test"
        )
    for path, split in named.items():
        files[split or ("train" if training else "test")].append(path)
    return files


def train_on_validation(files: Files) -> Files:
    """As the authors did. The last tenth stays out, so that there is still a score."""
    cut = len(files["validate"]) - math.ceil(len(files["validate"]) / 10)
    moved, kept = files["validate"][:cut], files["validate"][cut:]
    return files | {"train": files["train"] + moved, "validate": kept}


def survey(files: Files) -> Splits:
    """Index the splits, with each video once."""
    indexes = {split: index.build(files.get(split, [])) for split in Splits._fields}
    check_alike([shard for videos in indexes.values() for shard in videos.shards])
    for split in "train", "validate":
        for shard in indexes[split].shards:
            if not shard.labelled:
                raise InputError(
                    f"{shard.path}: no labels to {split} on; to predict it, use --test"
                )
        if unlabelled := np.count_nonzero(indexes[split].rows["labels"] == 0):
            say(f"{split}: {unlabelled:,} videos have no labels, and count as having no topic")
    return Splits(*(without_repeats(videos, split) for split, videos in indexes.items()))


def check_alike(given: list[Shard]) -> None:
    for kinds in (
        {shard.level: shard.path for shard in given},
        {f"from the {shard.release} release": shard.path for shard in given if shard.release},
    ):
        if len(kinds) > 1:
            mix = " but ".join(f"{path} is {kind}" for kind, path in kinds.items())
            raise InputError(f"{mix}; give one kind at a time")


def without_repeats(videos: Index, split: str) -> Index:
    """An id stands for one video, and its first record counts."""
    _, firsts, which = np.unique(videos.rows["id"], return_index=True, return_inverse=True)
    if len(firsts) == len(videos):
        return videos
    first = firsts[which]
    ours, theirs = videos.rows["features"], videos.rows["features"][first]
    for number in np.flatnonzero((ours != theirs) & (ours != 0) & (theirs != 0))[:1]:
        raise InputError(
            f"{videos.place(number)}: another video has its id, {next(videos.read([number])).id!r} "
            f"({videos.place(first[number])}); give each video its own"
        )
    say(f"{split}: {len(videos) - len(firsts):,} repeated videos count once")
    return videos.keep(first == np.arange(len(videos)))


def seen_in(videos: Index, *earlier: Seen) -> Seen:
    features = videos.rows["features"]
    known = [videos.rows["id"], features[features != 0], *(seen.videos for seen in earlier)]
    ordered = np.sort(np.concatenate(known))
    distinct = ordered[np.diff(ordered, prepend=0) != 0]
    return Seen(distinct, sorted({shard for seen in earlier for shard in seen.shards}))


def held_out(videos: Index, seen: Seen) -> np.ndarray:
    """Which videos may be scored: those with neither the id nor the features of one seen."""
    known = np.isin([shard.first for shard in videos.shards], seen.shards)[videos.rows["shard"]]
    for column in ("id", "features") if len(seen.videos) else ():
        places = np.searchsorted(seen.videos, videos.rows[column])
        known |= seen.videos.take(places, mode="clip") == videos.rows[column]
    if known.any():
        if known.all():
            raise InputError(
                f"{videos.shards[0].path}: every validation video has the id or the features of "
                "one that is trained on; give held-out videos, each with an id of its own"
            )
        say(f"validate: leaving out {known.sum():,} videos that are trained on")
    return ~known


def for_scoring(data: Sequence[str], told: dict[str, list[str]]) -> tuple[Index, np.ndarray]:
    """The validation videos and which are held out. Without any, all that have labels."""
    files = assign(data, told, training=False)
    if not files["validate"]:
        if not told.get("train"):
            files = {"train": [], "test": files["train"] + files["test"]}
        files["validate"] = [
            shard.path for shard in index.build(files["test"]).shards if shard.labelled
        ]
    if not files["validate"]:
        raise InputError(f"{data[0]}: no labels to score against; give validation shards")
    videos = survey({"validate": files["validate"]}).validate
    return videos, held_out(videos, seen_in(index.build(files["train"])))
