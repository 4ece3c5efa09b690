"""The files behind a user's paths: finding them, the split that each names, and inspecting them."""

import fnmatch
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import index
from machine import Meter, say
from plumbing import AnyPath, InputError, Parser, clean_exit, explain, printable
from yt8m import CLASSES

SHARD_NAME = re.compile(r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?$", re.IGNORECASE)
SPELLINGS = {
    "train": "train|training",
    "validate": "validate|validation|valid|val|eval|evaluation|dev",
    "test": "test|testing",
}
WORDS = {word: split for split, words in SPELLINGS.items() for word in words.split("|")}
TEST_FOLDER = re.compile(r"test(ing)?[_ -]?(set|data|shards|split|\d*)", re.IGNORECASE)
Paths = AnyPath | Iterable[AnyPath]


def find(paths: Paths) -> dict[Path, str | None]:
    """Each file behind some shards, folders and globs, once, with the split that it names."""
    found: dict[str, tuple[Path, str | None]] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name, files = os.path.expanduser(given), []
        top = Path(name)  # the outermost folder whose name may give a split
        while not top.is_dir() and top != top.parent:
            top = top.parent
        for match in [name] if os.path.lexists(name) else expand(name):
            if os.path.isdir(match):
                for folder, names in walk(match):
                    files += [(folder, file) for file in names if SHARD_NAME.search(file)]
            elif not match.endswith(".json"):  # the download script keeps its plan beside shards
                files.append(os.path.split(match))
        if not files:
            raise InputError(f"{given}: {why_nothing(name)}")
        inherited = {folder: split_of_path(Path(folder), top) for folder in dict(files)}
        for folder, file in files:
            path = Path(folder, file)
            found.setdefault(
                os.path.abspath(path), (path, split_of_name(file) or inherited[folder])
            )
    return dict(sorted(found.values(), key=lambda pair: (pair[0].name, str(pair[0]))))


def walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its files, hidden ones aside. Links are followed, but never upward."""

    def refuse(error: OSError) -> None:
        raise error

    seen, above = set(), Path(top).resolve().parents
    for folder, inside, names in os.walk(top, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        visit = real, split_of_path(Path(folder), Path(top))
        leads_up = real in above or (
            folder != top and Path(folder).parent.resolve().is_relative_to(real)
        )
        if leads_up or visit in seen:
            inside.clear()
            continue
        seen.add(visit)
        inside[:] = sorted(name for name in inside if not name.startswith("."))
        yield folder, [name for name in names if not name.startswith(".")]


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


def why_nothing(name: str) -> str:
    if "://" in name:
        return "only local files can be read; copy the shards here, or mount their bucket"
    if "," in name and not os.path.exists(name):
        return "no such file; put spaces between several paths, not commas"
    return "no *.tfrecord shards here; check the path"


def split_of_name(name: str) -> str | None:
    """Google's names run on, as in traina2. Any other spelling must be a word of its own."""
    named = splits_in(name) | {split for split in SPELLINGS if name.lower().startswith(split)}
    return named.pop() if len(named) == 1 else None


def splits_in(name: str) -> set[str]:
    return {WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in WORDS}


def split_of_path(folder: Path, top: Path) -> str | None:
    """From the nearest folder that names one. Many a folder is a test of something else."""
    depth = len(folder.parts) - len(top.parts)
    for name in Path(os.path.abspath(folder)).parts[::-1][: depth + 1]:
        named = splits_in(name)
        if len(named) == 1 and (named != {"test"} or TEST_FOLDER.fullmatch(name)):
            return named.pop()
    return None


def inspect(files: dict[Path, str | None]) -> int:
    """Read every byte, and print what there is. Returns the number of bad shards."""
    totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    faults: dict[str, list[tuple[Path, str]]] = defaultdict(list)
    meter = Meter()
    for number, (path, split) in enumerate(files.items(), 1):
        try:
            videos = index.scan(path, skimming=False)
        except (InputError, OSError) as error:
            message = f"{path}: {explain(error)}" if isinstance(error, OSError) else str(error)
            cause = re.sub(r"\d+", "", message.removeprefix(str(path)))
            faults[cause].append((path, message))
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
    parser = Parser(description="Say what shards hold and whether they are whole.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a shard, a folder or a glob")
    with clean_exit():
        files = find(parser.parse_args().paths)
        bad = inspect(files)
        say(f"{len(files) - bad:,} of {len(files):,} shards are whole")
    sys.exit(bad > 0)
