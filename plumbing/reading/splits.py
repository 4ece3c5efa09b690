"""Whether the videos fit together: one kind, each video once, and none scored after training."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from plumbing.reading import index, shards
from plumbing.reading.index import Index, Shard
from plumbing.terminal import say
from yt8m import ID_2018, ROW_OF_FLAGS, YOUTUBE_ID, InputError

GOOGLES_ID = re.compile(f"{YOUTUBE_ID.pattern}|{ID_2018.pattern}", re.ASCII)


class Splits(NamedTuple):
    train: Index
    validate: Index
    test: Index


def for_command(files: shards.Files, predicting: bool, workers: int) -> Splits:
    train, others = files["train"], files["validate"] + files["test"]
    if not predicting and not train:
        raise InputError(f"{others[0]}: no shards to train on; use --train, or --predict")
    if predicting and not others:
        raise InputError(f"{train[0]}: train shards are not predicted; give it to --test")
    if predicting and train:
        say(f"not predicting {len(train):,} train shards, such as {train[0]}; --test would")
    return survey(files | {"train": []} if predicting else files, workers)


def survey(files: shards.Files, workers: int = 0, unread: bool = False) -> Splits:
    """Index the splits, with each video once."""
    indexes = {name: index.build(files.get(name, []), workers, unread) for name in Splits._fields}
    check_one_level([*videos.shards for videos in indexes.values()])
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


class Seen(NamedTuple):
    """The videos that some weights were trained on."""

    own: bool = True  # then no id is Google's
    prints: np.ndarray = np.zeros(0, np.int64)  # sorted: ids, features, and format 1's shards

    def adding(self, videos: Index) -> Seen:
        prints = np.sort(np.concatenate([self.prints, videos.rows["id"], videos.rows["features"]]))
        return Seen(self.own, prints[np.diff(prints, prepend=0) != 0])  # far faster than np.unique

    def has(self, prints: ArrayLike) -> np.ndarray:
        return self.prints.searchsorted(prints, "right") > self.prints.searchsorted(prints)

    def trained_on(self, videos: Index) -> np.ndarray:
        """Which were seen. Only Google's id can stand for both a video's frames and its mean."""
        by_id, by_features = self.has(videos.rows["id"]), self.has(videos.rows["features"])
        clashes = np.flatnonzero(by_id & ~by_features)
        shards, firsts = np.unique(videos.rows["shard"][clashes], return_index=True)
        for shard, number in zip(shards, clashes[firsts].tolist(), strict=True):
            id = next(videos.read([number])).id
            if self.own or not videos.shards[shard].release or not GOOGLES_ID.fullmatch(id):
                raise InputError(
                    f"{videos.place(number)}: another video has its id, {id!r}, in another split "
                    "or in what the run was trained on; give each video its own, such as val/clip0"
                )
        by_shard = self.has(np.array([shard.first for shard in videos.shards], np.int64))
        return by_id | by_features | by_shard[videos.rows["shard"]]

    def held_out(self, videos: Index, needed: bool = True) -> np.ndarray:
        known = self.trained_on(videos)
        if videos and known.all():
            cause = "every validation video has the id or the features of one that is trained on"
            if needed:
                raise InputError(f"{videos.shards[0].path}: {cause}; give held-out videos")
            say(f"{cause}, so there is no GAP")
        elif known.any():
            say(f"validate: leaving out {known.sum():,} videos that are trained on")
        return ~known

    def left_out_of(self, videos: Splits, needed: bool = True) -> Splits:
        self.adding(videos.validate).trained_on(videos.test)  # for its check of the ids
        wanted = self.held_out(videos.validate, needed)
        return videos._replace(validate=videos.validate.keep(wanted))


def for_scoring(data: list[str], told: dict[str, list[str]]) -> tuple[Index, Index]:
    """The validation videos or, without any, all that have labels; and the training videos."""
    files = shards.assign(data, told, training=False)
    try:
        if not files["validate"]:
            rest = files["test"] if told["train"] else files.pop("train") + files["test"]
            found = index.build(rest, unread=True).shards
            files["validate"] = [shard.path for shard in found if shard.labelled]
        train = index.build(files.get("train", []), unread=True)
    except InputError as error:
        fix = "To do without it, give only the shards to score against, with --validate"
        raise InputError(f"{error}. {fix}") from None
    if not files["validate"]:
        raise InputError(f"{data[0]}: no labels to score against; give validation shards")
    return survey({"validate": files["validate"]}, unread=True).validate, train
