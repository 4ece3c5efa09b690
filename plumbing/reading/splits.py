"""Whether the videos fit together: one kind, each video once, and none scored after training."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from plumbing.reading import index, shards
from plumbing.reading.index import Index, Shard
from plumbing.reading.shards import Files
from plumbing.terminal import say
from yt8m import ID_2018, ROW_OF_FLAGS, YOUTUBE_ID, InputError

GOOGLES_ID = re.compile(f"{YOUTUBE_ID.pattern}|{ID_2018.pattern}", re.ASCII)


class Splits(NamedTuple):
    train: Index
    validate: Index
    test: Index


class Seen(NamedTuple):
    """The videos that some weights were trained on."""

    videos: np.ndarray  # fingerprints of their ids and features, sorted
    shards: list[int]  # format-1 runs knew only whole shards, by `Shard.first`


UNSEEN = Seen(np.zeros(0, np.int64), [])


def for_command(files: Files, predicting: bool, workers: int) -> Splits:
    some = next(path for paths in files.values() for path in paths)
    if predicting and not files["validate"] + files["test"]:
        raise InputError(f"{some}: train shards are not predicted; give it to --test")
    if not predicting and not files["train"]:
        raise InputError(f"{some}: no shards to train on; name them with --train, or use --predict")
    if predicting and files["train"]:
        count, first = len(files["train"]), files["train"][0]
        say(f"not predicting {count:,} train shards, such as {first}; --test would include them")
    return survey(files | {"train": []} if predicting else files, workers)


def survey(files: Files, workers: int = 0, unread: bool = False) -> Splits:
    """Index the splits, with each video once."""
    indexes = {name: index.build(files.get(name, []), workers, unread) for name in Splits._fields}
    check_one_level([shard for videos in indexes.values() for shard in videos.shards])
    for split in "train", "validate":
        if indexes[split]:
            check_labelled(indexes[split], split)
    return Splits(*(without_repeats(videos, split) for split, videos in indexes.items()))


def one_split(paths: shards.Paths, workers: int = 0) -> Index:
    """Every record of these shards, for use from Python."""
    videos = index.build(shards.of_one_split(paths), workers)
    check_one_level(videos.shards)
    return videos


def check_one_level(given: list[Shard]) -> None:
    levels = {shard.level: shard.path for shard in given}
    if len(levels) > 1:
        mix = " but ".join(f"{path} is {level}" for level, path in levels.items())
        raise InputError(f"{mix}; give one kind at a time")


def check_labelled(videos: Index, split: str) -> None:
    path, counts = videos.shards[0].path, videos.rows["labels"]
    if not counts.any():
        raise InputError(f"{path}: no labels to {split} on; to predict it, use --test")
    if (counts == 2).all() and videos.labels.max() == 1:  # one record alone could be right
        raise InputError(f"{path}: every video has both labels, 0 and 1, as in {ROW_OF_FLAGS}")
    if unlabelled := np.count_nonzero(counts == 0):
        say(f"{split}: {unlabelled:,} videos have no labels, and count as having no topic")


def check_readable(splits: Iterable[Index], settings: Any) -> None:
    """Whether a model with these settings finds what it reads in the videos."""
    inputs = settings.inputs
    for videos in filter(None, splits):
        path, has = videos.shards[0].path, videos.inputs()
        if settings.encoder != "mlp" and videos.shards[0].level == "video-level":
            raise InputError(
                f"{path}: video-level shards have no frames for an LSTM to read; "
                "use frame-level shards, or the model mlp"
            )
        if {inputs, has} == {"visual", "audio"}:
            raise InputError(
                f"{path}: these videos have only {has} features, and the model reads only "
                f"{inputs} ones; use other videos, or a model with --inputs {has}"
            )


def without_repeats(videos: Index, split: str) -> Index:
    """An id stands for one video. A record that says the same again is left out."""
    _, firsts, which = np.unique(videos.rows["id"], return_index=True, return_inverse=True)
    first, features = firsts[which], videos.rows["features"]
    repeated = first != np.arange(len(videos))
    for number in np.flatnonzero(repeated).tolist():
        same_labels = {*videos.labels_of(number)} == {*videos.labels_of(first[number])}
        if features[number] != features[first[number]]:
            cause, fix = "another video", "give each video its own"
        elif not same_labels and split != "test":
            cause, fix = "a record with other labels", "put all of a video's labels in one record"
        else:
            continue
        id, other = next(videos.read([number])).id, videos.place(first[number])
        raise InputError(f"{videos.place(number)}: {cause} has its id, {id!r} ({other}); {fix}")
    if not repeated.any():
        return videos
    say(f"{split}: {repeated.sum():,} repeated videos count once")
    return videos.keep(~repeated)


def seen_in(videos: Index, *earlier: Seen) -> Seen:
    known = [videos.rows["id"], videos.rows["features"], *(seen.videos for seen in earlier)]
    ordered = np.sort(np.concatenate(known))
    distinct = ordered[np.diff(ordered, prepend=0) != 0]  # far faster than np.unique
    return Seen(distinct, sorted({shard for seen in earlier for shard in seen.shards}))


def without_seen(videos: Splits, seen: Seen, own: bool, needed: bool = True) -> Splits:
    """With the validation videos that may be scored. `own` says that no id is Google's."""
    trained_on(videos.test, seen_in(videos.validate, seen), own)  # for its check of the ids
    wanted = held_out(videos.validate, seen, own, needed)
    return videos._replace(validate=videos.validate.keep(wanted))


def held_out(videos: Index, seen: Seen, own: bool, needed: bool = True) -> np.ndarray:
    known = trained_on(videos, seen, own)
    if videos and known.all():
        cause = "every validation video has the id or the features of one that is trained on"
        if needed:
            raise InputError(f"{videos.shards[0].path}: {cause}; give held-out videos")
        say(f"{cause}, so there is no GAP")
    elif known.any():
        say(f"validate: leaving out {known.sum():,} videos that are trained on")
    return ~known


def trained_on(videos: Index, seen: Seen, own: bool) -> np.ndarray:
    """Which videos were seen. Only Google's id can stand for both a video's frames and its mean."""
    by_id, by_features = (among(videos.rows[key], seen.videos) for key in ("id", "features"))
    clashes = np.flatnonzero(by_id & ~by_features)
    shards, firsts = np.unique(videos.rows["shard"][clashes], return_index=True)
    for shard, number in zip(shards, clashes[firsts], strict=True):
        id = next(videos.read([number])).id
        if own or not videos.shards[shard].release or not GOOGLES_ID.fullmatch(id):
            raise InputError(
                f"{videos.place(number)}: another video has its id, {id!r}, in another split or "
                "in what the run was trained on; give each video its own, such as val/clip0"
            )
    by_shard = np.isin([shard.first for shard in videos.shards], seen.shards)
    return by_id | by_features | by_shard[videos.rows["shard"]]


def among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values)


def for_scoring(data: list[str], told: dict[str, list[str]]) -> tuple[Index, Seen]:
    """The validation videos or, without any, all that have labels; and the training videos."""
    files = shards.assign(data, told, training=False)
    try:
        if not files["validate"]:
            if not told["train"]:
                files = {"train": [], "test": files["train"] + files["test"]}
            found = index.build(files["test"], unread=True).shards
            files["validate"] = [shard.path for shard in found if shard.labelled]
        seen = seen_in(index.build(files["train"], unread=True))
    except InputError as error:
        fix = "To do without it, give only the shards to score against, with --validate"
        raise InputError(f"{error}. {fix}") from None
    if not files["validate"]:
        raise InputError(f"{data[0]}: no labels to score against; give validation shards")
    return survey({"validate": files["validate"]}, unread=True).validate, seen
