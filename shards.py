"""The files behind a user's paths: finding them, the split that each names, and inspecting them."""

import argparse
import glob
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import index
from machine import Meter, say
from plumbing import AnyPath, InputError, clean_exit, printable
from yt8m import CLASSES

SHARD_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
SPELLINGS = {
    "train": "train|training",
    "validate": "validate|validation|valid|val|eval|evaluation|dev",
    "test": "test|testing",
}
WORDS = {word: split for split, words in SPELLINGS.items() for word in words.split("|")}
FOLDER = re.compile(r"(?:(?:un)?bal(?:anced)?[_-])?([a-z]+?)[_ -]?(?:set|data|shards|split|\d+)?")
Paths = AnyPath | Iterable[AnyPath]


def find(paths: Paths) -> dict[Path, str | None]:
    """Each file behind some shards, folders and globs, once, with the split that it names."""
    found: dict[str, tuple[Path, str | None]] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name, files = os.path.expanduser(given), {}
        for match in [name] if os.path.lexists(name) else expand(name):
            if os.path.isdir(match):
                for folder, names in walk(match):
                    split = split_of_folder(folder, top=match)
                    files |= {Path(folder, n): split for n in names if SHARD_NAME.search(n)}
            elif not match.endswith(".json"):  # the download script keeps its plan beside shards
                folder = os.path.dirname(match)
                files[Path(match)] = split_of_folder(folder, top=folder)
        if not files:
            raise InputError(f"{given}: {why_nothing(name)}")
        for file, split in files.items():
            found.setdefault(os.path.abspath(file), (file, split_of_name(file.name) or split))
    return dict(sorted(found.values(), key=lambda pair: (pair[0].name, str(pair[0]))))


def walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, hidden ones aside. Links are followed, but not up or twice."""

    def refuse(error: OSError) -> None:
        raise error

    seen, above = set(), Path(top).resolve().parents
    for folder, inside, names in os.walk(top, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in seen or real in above:
            inside.clear()
            continue
        seen.add(real)
        inside[:] = sorted(name for name in inside if not name.startswith("."))
        yield folder, [name for name in names if not name.startswith(".")]


def expand(pattern: str) -> list[str]:
    """glob's own `**` would circle for ever in links that lead up the tree."""
    before, any_depth, after = pattern.partition(f"**{os.sep}")
    if not any_depth:
        return glob.glob(pattern)
    folders = [folder for top in glob.glob(before or ".") for folder, _ in walk(top)]
    return [hit for folder in folders for hit in expand(os.path.join(glob.escape(folder), after))]


def why_nothing(name: str) -> str:
    if "://" in name:
        return "only local files can be read; copy the shards here, or mount their bucket"
    if "," in name and not os.path.exists(name):
        return "no such file; put spaces between several paths, not commas"
    return "no *.tfrecord shards here; check the path"


def split_of_name(name: str) -> str | None:
    """Google's names run on, as in traina2. Any other spelling must be a word of its own."""
    name = name.lower()
    named = {WORDS[word] for word in re.findall("[a-z]+", name) if word in WORDS}
    named |= {split for split in SPELLINGS if name.startswith(split)}
    return named.pop() if len(named) == 1 else None


def split_of_folder(folder: str, top: str) -> str | None:
    """From the nearest folder that is named for a split, up to the one that was given."""
    depth = len(Path(folder).relative_to(top).parts)
    for name in Path(os.path.abspath(folder)).parts[::-1][: depth + 1]:
        if (match := FOLDER.fullmatch(name.lower())) and match[1] in WORDS:
            return WORDS[match[1]]
    return None


def inspect(files: dict[Path, str | None]) -> int:
    """Read every byte, and print what there is. Returns the number of bad shards."""
    totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    faults: dict[str, list[tuple[Path, str]]] = defaultdict(list)
    meter = Meter()
    for number, (path, split) in enumerate(files.items(), 1):
        try:
            videos = index.scan(path, skimming=False)
        except InputError as error:
            cause = re.sub(r"\d+", "", str(error).removeprefix(str(path)))
            faults[cause].append((path, str(error)))
            continue
        shard, rows, labels = videos.shards[0], videos.rows, videos.labels
        origin = "no release"
        if shard.release:
            origin = f"{shard.release} release, {CLASSES[shard.release]} classes"
        counts = {"videos": len(rows), "frames": int(rows["frames"].sum()), "labels": len(labels)}
        totals[split or "other", shard.level, origin].update(shards=1, **counts)
        meter.videos += len(rows)
        meter.show("reading", number / len(files))
    for (split, level, origin), total in totals.items():
        if level == "video-level":
            del total["frames"]
        amounts = ", ".join(f"{count:,} {what}" for what, count in total.items())
        say(f"{split} ({level}, {origin}): {amounts}")
    for (_, message), *others in faults.values():
        print(printable(f"error: {message}"), file=sys.stderr)
        if others:
            names = " ".join(str(path) for path, _ in others[:20]) + " ..." * (len(others) > 20)
            print(printable(f"  and {len(others):,} more like it: {names}"), file=sys.stderr)
    return sum(map(len, faults.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Say what shards hold and whether they are whole.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a shard, a folder or a glob")
    with clean_exit():
        files = find(parser.parse_args().paths)
        bad = inspect(files)
        say(f"{len(files) - bad:,} of {len(files):,} shards are whole")
    sys.exit(bad > 0)
