"""The command `python yt8m.py PATH...`: what some shards hold, and whether they are whole."""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from plumbing.reading import index, shards
from plumbing.terminal import Meter, Parser, clean_exit, naming_the_file, printable
from yt8m import CLASSES, InputError


def inspect(files: list[shards.Found]) -> int:
    """Read every byte, and print what there is. Returns the number of bad shards."""
    totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    faults: dict[str, list[tuple[Path, InputError]]] = defaultdict(list)
    meter = Meter()
    for number, (path, splits) in enumerate(files, 1):
        try:
            with naming_the_file():
                videos = index.join({path: index.scan(path)})
        except InputError as error:
            cause = re.sub(r"\d+", "", str(error).removeprefix(str(path)))
            faults[cause].append((path, error))
            continue
        shard, rows, labels = videos.shards[0], videos.rows, videos.labels
        origin = "no release"
        if shard.release:
            origin = f"{shard.release} release, {CLASSES[shard.release]} classes"
        counts = {"videos": len(rows), "frames": int(rows["frames"].sum()), "labels": len(labels)}
        split = " or ".join(sorted(splits)) or "other"
        totals[split, shard.level, origin].update(shards=1, **counts)
        meter.videos += len(rows)
        meter.show("reading", number / len(files))
    for (split, level, origin), total in totals.items():
        if level == "video-level":
            del total["frames"]
        amounts = ", ".join(f"{count:,} {what}" for what, count in total.items())
        print(f"{split} ({level}, {origin}): {amounts}")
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
        files = list(shards.find(parser.parse_args().paths).values())
        bad = inspect(files)
        print(f"{len(files) - bad:,} of {len(files):,} shards are whole")
    sys.exit(bad > 0)
