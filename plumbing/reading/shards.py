"""From a user's paths to files, each with its split."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from yt8m import AnyPath, InputError

SHARD_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
SPELLINGS = {
    "train": "train|training",
    "validate": "validate|validation|valid|val|eval|evaluation|dev",
    "test": "test|testing",
}
WORDS = {word: split for split, words in SPELLINGS.items() for word in words.split("|")}
WORD = re.compile(rf"(?<![a-z])({'|'.join(WORDS)})(?:set|data|split)?(?![a-z])")
GOOGLES = re.compile("^(train|validate|test)")  # their names run on, as in traina2
TEST_FOLDER = re.compile(r"test(ing)?[_ -]?(set|data|shards|split|\d*)", re.IGNORECASE)
UNSURE = "perhaps test"  # many a folder is a test of something else
NOTHING_THERE = {  # by what the path has in it
    "://": "only local files can be read; copy the shards here, or mount their bucket",
    ",": "no *.tfrecord shards here; check the path. Between several, put spaces, not commas",
    "": "no *.tfrecord shards here; check the path",
}
Paths = AnyPath | Iterable[AnyPath]
Files = dict[str, list[Path]]  # for "train", "validate" and "test"


class Found(NamedTuple):
    path: Path  # as the user spelt it
    splits: frozenset[str]  # that its names give: one, unless there are none or they disagree


def assign(data: Paths, told: dict[str, list[str]], training: bool) -> Files:
    """`told` holds --train, --validate and --test. The shards of `data` go by their names."""
    flagged = {split: find(told.get(split, [])) for split in SPELLINGS}
    files = {split: [path for path, _ in found.values()] for split, found in flagged.items()}
    taken = {*found for found in flagged.values()}
    rest = [found for real, found in find(data, files["train"]).items() if real not in taken]
    beside_train = training and (files["train"] or any("train" in splits for _, splits in rest))
    for path, splits in rest:
        if UNSURE in splits and (len(splits) > 1 or not training):
            splits = splits - {UNSURE} | {"test"}
        if len(splits) > 1 or UNSURE in splits or (beside_train and not splits):
            cause = " and ".join(sorted(splits)) or "no split, and others are for training"
            fix = "give it to --train, --validate or --test"
            raise InputError(f"{path}: its name and folders say {cause}; {fix}")
        files[min(splits, default="train" if training else "test")].append(path)
    return files


def of_one_split(paths: Paths) -> list[Path]:
    found = find(paths).values()
    examples = {" or ".join(sorted(splits)): path for path, splits in found if splits}
    if len(examples) > 1:
        mix = " but ".join(f"{path} is a {split} shard" for split, path in examples.items())
        raise InputError(f"{mix}; give one split at a time, such as FOLDER/train*")
    if not found:
        raise InputError("no shards were given; give a shard, a folder or a glob")
    return [path for path, _ in found]


def find(paths: Paths, beside: Iterable[Path] = ()) -> dict[str, Found]:
    """Each file behind some shards, folders and globs, by its resolved path, in order of name.

    A shard's name counts, and so does each folder that sets it apart from other shards.
    Only if those say nothing do the folders that hold them all, from the given one down.
    """
    listed = [*map(list_files, [paths] if isinstance(paths, str | os.PathLike) else paths)]
    folders = {folder: Path(folder).parts for _, files in listed for folder in dict(files)}
    levels = zip(*folders.values(), *{path.parent.parts for path in beside}, strict=False)
    shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])  # folders above them all
    found: dict[str, Found] = {}
    resolve = functools.cache(os.path.realpath)  # thousands of shards share a folder
    for top, files in listed:
        given = splits_of_folders(Path(os.path.abspath(top)).parts[-1:]) - {UNSURE}
        for folder, name in files:
            real = os.path.join(resolve(folder), name)
            real = resolve(real) if os.path.islink(real) else real
            parts = folders[folder]
            splits = splits_in(name) | splits_of_folders(parts[shared:])
            splits |= {*GOOGLES.findall(name.lower())}
            splits = splits or given | splits_of_folders(parts[len(top.parts) :])
            earlier = found.get(real) or Found(Path(folder, name), splits)
            found[real] = Found(earlier.path, earlier.splits | splits)
    return dict(sorted(found.items(), key=lambda item: (item[1].path.name, str(item[1].path))))


@functools.cache
def splits_of_folders(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(
        UNSURE if split == "test" and not TEST_FOLDER.fullmatch(name) else split
        for name in names
        for split in splits_in(name)
    )


def splits_in(name: str) -> frozenset[str]:
    return frozenset(WORDS[word] for word in WORD.findall(name.lower()))


def list_files(given: AnyPath) -> tuple[Path, list[tuple[str, str]]]:
    """The folder that was given, or that holds what was; and each file's folder and name."""
    pattern, files = os.path.expanduser(given), []
    for match in [pattern] if os.path.lexists(pattern) else expand(pattern):
        if os.path.isdir(match):
            for folder, names in walk(match):
                files += [(folder, name) for name in names if SHARD_NAME.search(name)]
        elif not match.endswith(".json"):  # the download script keeps its plan beside the shards
            files.append(os.path.split(match))
    if not files:
        causes = (cause for sign, cause in NOTHING_THERE.items() if sign in pattern)
        raise InputError(f"{given}: {next(causes)}")
    return next(filter(Path.is_dir, [Path(pattern), *Path(pattern).parents])), files


def walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, hidden ones aside. Links are followed, but never upward."""
    waiting, seen = [(top, set[Path]())], set()
    for folder, above in waiting:
        real = Path(folder).resolve()
        visit = real, splits_of_folders(Path(folder).relative_to(top).parts)
        if real not in above and visit not in seen:
            seen.add(visit)
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
            inside = {entry.path for entry in entries if os.path.isdir(entry)}
            waiting += [(path, above | {real, *real.parents}) for path in sorted(inside)]
            yield folder, [entry.name for entry in entries if entry.path not in inside]


def expand(pattern: str) -> list[str]:
    """As glob.glob, which would skip an unreadable folder in silence, and circle in links."""
    paths = ["."]
    for part in Path(pattern).parts:
        folders, paths = filter(os.path.isdir, paths), []
        for folder in folders:
            if part == "**":
                paths += [inside for inside, _ in walk(folder)]
            elif re.search(r"[*?\[]", part):
                names = fnmatch.filter(os.listdir(folder), part)
                paths += [os.path.join(folder, name) for name in names if not name.startswith(".")]
            else:
                paths += filter(os.path.lexists, [os.path.join(folder, part)])
    return paths
