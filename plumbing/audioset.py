"""The command `python -m plumbing.audioset`, which fetches AudioSet's bal_train and eval.

Google's file names differ only in letter case, which macOS and Windows ignore. So we never
unpack the archive: we join its shards end to end, which gives a shard again.
"""

import gzip
import os
import tarfile
import tempfile
import zlib
from http.client import HTTPException
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.request import urlopen

from plumbing.terminal import Meter, Parser, clean_exit, say
from yt8m import InputError, read_records

GOOGLE = "https://storage.googleapis.com/us_audioset/youtube_corpus/v1"
NAMES = "class_labels_indices.csv"
SHARDS = {"bal_train": 4070, "eval": 4062}  # in Google's archive
JOINED = 5  # shards that we write for each
FAULTS = OSError, EOFError, HTTPException, tarfile.TarError, zlib.error


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Write AudioSet's bal_train and eval, and its names: 65 MB.")
    add = parser.add_argument
    add("archive", nargs="?", default=f"{GOOGLE}/features/features.tar.gz", help="a file or a URL")
    add("--names", default=f"{GOOGLE}/csv/{NAMES}", help="likewise, if the archive has no list")
    add("--out", type=Path, default=Path("audioset"), metavar="DIR")
    with clean_exit():
        args = parser.parse_args(argv)
        if args.out.exists():
            raise InputError(f"{args.out}: already there; remove it, or use another --out")
        with tempfile.TemporaryDirectory(prefix=".audioset-", dir=args.out.parent) as scratch:
            fetch(args.archive, args.names, Path(scratch, "audioset"))
            Path(scratch, "audioset").rename(args.out)


def fetch(archive: str, names: str, folder: Path) -> None:
    try:
        splits, listed = read_archive(archive)
    except FAULTS as error:
        fix = "try again, or download features.tar.gz yourself and give its path"
        raise InputError(f"{archive}: not read to its end ({error}); {fix}") from None
    for split, shards in splits.items():
        if not shards:
            raise InputError(f"{archive}: it has no {split}; give AudioSet's features.tar.gz")
        (folder / split).mkdir(parents=True)
        ordered, clips = [shards[name] for name in sorted(shards)], 0
        size = -(-len(ordered) // JOINED)
        for number, part in enumerate(batched(ordered, size, strict=False)):
            path = folder / split / f"{number}.tfrecord"
            path.write_bytes(b"".join(part))
            clips += sum(1 for _ in read_records(path))  # which checks their CRCs
        say(f"{split}: {clips:,} clips")
    try:
        if not listed:
            with opened(names) as file:
                listed = file.read()
        (folder / NAMES).write_bytes(listed)
    except FAULTS as error:  # the clips took long to get, and training needs no names
        say(f"{names}: not read ({error}); to use --names, download it yourself")


def read_archive(source: str) -> tuple[dict[str, dict[str, bytes]], bytes]:
    """Each split's shards by name, and the list of names if it is there."""
    splits: dict[str, dict[str, bytes]] = {split: {} for split in SHARDS}
    names, meter = b"", Meter()
    with opened(source) as file, gzip.open(file) as stream, tarfile.open(None, "r|", stream) as tar:
        for member in tar:
            path, contents = PurePosixPath(member.name), member.isfile() and tar.extractfile(member)
            if contents and path.name == NAMES:
                names = contents.read()
            elif contents and path.parent.name in splits and path.match("[!.]*.tfrecord"):
                splits[path.parent.name][path.name] = contents.read()
            counts = {split: len(shards) for split, shards in splits.items()}
            meter.note(f"{member.offset >> 20:,} MiB read, {sum(counts.values()):,} shards found")
            if counts == SHARDS:  # the rest is unbal_train
                return splits, names
        while stream.read(1 << 20):  # only gzip's own end shows that nothing was cut off
            pass
    return splits, names


def opened(source: str) -> IO[bytes]:
    if source.startswith(("http://", "https://")):
        return urlopen(source, timeout=60)
    return open(os.path.expanduser(source), "rb")


if __name__ == "__main__":
    main()
