"""What a class number means: which list of classes a run or a shard uses."""

from typing import NamedTuple

from plumbing.reading.index import Index
from plumbing.reading.splits import Splits
from yt8m import CLASSES, AnyPath, InputError, Release

MISLED = "if its ids mislead us, say so with"


class Vocabulary(NamedTuple):
    release: Release  # whose list it is; None for a user's own
    size: int
    # Shards that look otherwise but use this list: one's own videos after fine-tuning a release's
    # head on them (None), or a release's videos under new labels.
    adopted: tuple[Release, ...] = ()

    def __str__(self) -> str:
        return f"{self.size} classes of {whose(self.release)}"

    def matches(self, other: Vocabulary) -> bool:
        return (self.release, self.size) == (other.release, other.size)

    def check(self, path: AnyPath, theirs: Release, fix: str) -> None:
        if theirs != self.release and theirs not in self.adopted:
            raise InputError(f"{path}: uses the classes of {whose(theirs)}, not the {self}; {fix}")

    def check_labels(self, videos: Index, fix: str) -> None:
        for shard in videos.shards:
            if shard.labelled:
                self.check(shard.path, shard.release, fix)
        videos.check_labels(self.size)

    def check_release(self, videos: Index, unless: str = "") -> None:
        """One release's classes do not suit another's videos. One's own suit any."""
        for shard in videos.shards:
            if shard.release and self.release:
                self.check(shard.path, shard.release, f"keep to one release{unless}")


def whose(release: Release) -> str:
    return f"the {release} release" if release else "your own"


def suggested(looks: tuple[Release, ...], classes: int | None) -> Vocabulary | None:
    """What the user says wins: a number of --classes that is not Google's makes them their own."""
    release = next(filter(None, looks), None)
    if release and (not classes or (classes in CLASSES.values() and classes >= CLASSES[release])):
        return Vocabulary(release, classes or CLASSES[release])
    return Vocabulary(None, classes, adopted=looks) if classes else None


def for_training(videos: Splits, classes: int | None, parent: Vocabulary | None) -> Vocabulary:
    """The list that --classes, --init or the shards give, checked against all the splits."""
    labelled = [shard for shard in videos.train.shards + videos.validate.shards if shard.labelled]
    looks = tuple(dict.fromkeys(shard.release for shard in labelled))  # as their ids suggest
    vocabulary = suggested(looks, classes)
    fix = "give --classes for a list of your own, or write Google's labels with release="
    if parent and not classes:
        vocabulary, fix = parent, "give --classes for a new head"
        if not any(looks):  # the parent's head, on one's own videos
            vocabulary = parent._replace(adopted=(*parent.adopted, None))
    if not vocabulary:
        path = videos.train.shards[0].path
        raise InputError(f"{path}: these videos are of no release; give --classes")
    vocabulary.check_labels(videos.train, fix)
    vocabulary.check_labels(videos.validate, fix)
    if not classes:
        vocabulary.check_release(videos.test, f", or {MISLED} --classes {vocabulary.size}")
    return vocabulary


def for_prediction(
    videos: Splits, classes: int | None, runs: dict[AnyPath, Vocabulary]
) -> Vocabulary:
    """The list that the runs share, checked against the shards."""
    first, shared = next(iter(runs.items()))
    for run, theirs in runs.items():
        if not theirs.matches(shared):
            fix = "average runs with the same classes"
            raise InputError(f"{first} has {shared} but {run} has {theirs}; {fix}")
        if classes == theirs.size:  # the user says that the labels are the run's
            theirs.check_release(videos.validate)
            videos.validate.check_labels(classes)
        else:
            unless = f", or {MISLED} --classes {theirs.size}"
            theirs.check_labels(videos.validate, f"use its own run, give it to --test{unless}")
            theirs.check_release(videos.test, unless)
    return shared


def for_reading(videos: Index, classes: int | None, otherwise: int) -> int:
    """The number of classes where there is no run: as told, else the release's."""
    vocabulary = suggested(tuple(shard.release for shard in videos.shards), classes)
    if vocabulary:
        vocabulary.check_release(videos)
    size = vocabulary.size if vocabulary else otherwise
    videos.check_labels(size)
    return size
