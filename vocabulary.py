"""What a class number means: which list of classes a run, a shard or a file of names uses."""

import re
from typing import NamedTuple

import numpy as np

from index import Index
from plumbing import CONTROL, AnyPath, InputError, read_table
from yt8m import CLASSES, Release

NAME_COLUMNS = ("label_id", "label_name"), ("Index", "Name"), ("index", "display_name")


class Vocabulary(NamedTuple):
    release: Release  # whose list it is; None for a user's own
    size: int
    # Shards that look otherwise but use this list: one's own videos after fine-tuning a release's
    # head on them (None), or a release's videos under new labels.
    adopted: tuple[Release, ...] = ()

    def __str__(self) -> str:
        return f"{self.size} classes of {whose(self.release)}"

    def matches(self, other: "Vocabulary") -> bool:
        return (self.release, self.size) == (other.release, other.size)

    def check(self, path: AnyPath, theirs: Release, fix: str) -> None:
        if theirs != self.release and theirs not in self.adopted:
            raise InputError(
                f"{path}: uses the classes of {whose(theirs)}, not the model's {self}; {fix}"
            )

    def check_labels(self, videos: Index, fix: str) -> None:
        for shard in videos.shards:
            self.check(shard.path, shard.release, fix)
        check_range(videos, self.size)

    def check_test(self, videos: Index) -> None:
        """A submission must be in its release's numbers. One's own classes suit any video."""
        for shard in videos.shards:
            if shard.release and self.release:
                self.check(shard.path, shard.release, "use a run of the same release")


def check_range(videos: Index, classes: int) -> None:
    if len(beyond := np.flatnonzero(videos.labels >= classes)):
        number = int(np.searchsorted(videos.label_ends, beyond[0], "right"))
        next(videos.read([number]))  # if the record is damaged, that is the cause
        raise InputError(
            f"{videos.place(number)}: label {videos.labels[beyond[0]]} is outside 0 to "
            f"{classes - 1}; mend it, or use a model with more --classes"
        )


def whose(release: Release) -> str:
    return f"the {release} release" if release else "your own"


def of_videos(labelled: list[Index], classes: int | None) -> Vocabulary:
    """A release's list, unless the videos are not Google's or --classes cannot be that list."""
    highest: dict[Release, int] = {}  # label, for each kind of shard
    for videos in labelled:
        tops = np.zeros(len(videos.shards), videos.labels.dtype)
        np.maximum.at(tops, np.repeat(videos.rows["shard"], videos.rows["labels"]), videos.labels)
        for shard, top in zip(videos.shards, tops.tolist(), strict=True):
            highest[shard.release] = max(top, highest.get(shard.release, 0))
    release = next(filter(None, highest), None)
    if not release:
        if not classes:
            path = labelled[0].shards[0].path
            raise InputError(f"{path}: these videos are of no release; give --classes")
        return Vocabulary(None, classes)
    # Beside one's own videos, Google's count as relabelled only if they keep to one's own labels.
    if classes and highest[release] <= highest.get(None, highest[release]):
        relabelled = classes < CLASSES[release] or highest[release] >= CLASSES[release]
        if relabelled:
            return Vocabulary(None, classes, adopted=(release,))
    return Vocabulary(release, classes or CLASSES[release])


def read_names(path: AnyPath, vocabulary: Vocabulary) -> list[str]:
    """The name of each class, from any of Google's layouts."""
    names: dict[int, str] = {}
    for line, label, name in read_table(path, *NAME_COLUMNS):
        if not re.fullmatch(r"\s*\d{1,9}\s*", label) or int(label) in names:
            raise InputError(f"{path}, line {line}: {label!r} is not a new label number; fix it")
        names[int(label)] = " ".join(CONTROL.sub(" ", name).split())
    if not names:
        raise InputError(f"{path}: no names under the header; give a row for each class")
    size = max(names) + 1
    release = next((release for release in CLASSES if CLASSES[release] == size), None)
    if not release and len(names) == 1000 < size < CLASSES[2018]:  # 2019 names a part of 2018's
        release = 2018
    if vocabulary.release and release:
        vocabulary.check(path, release, "use the model's list")
    elif size != vocabulary.size:
        raise InputError(
            f"{path}: its labels run to {size - 1}, but the model has {vocabulary}; use that list"
        )
    return [names.get(label) or f"topic {label}" for label in range(vocabulary.size)]
