"""Reading a checkpoint of any released format, and telling whether a command continues its run."""

import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import torch

import flags
from index import Shard
from plumbing import InputError
from splits import Seen
from vocabulary import Vocabulary
from yt8m import CLASSES

FORMAT = 2
NAME = "checkpoint.pt"
Saved = dict[str, Any]


def read(run: Path) -> Saved:
    """A run's checkpoint, in today's format."""
    path = run if run.is_file() else run / NAME
    if not path.exists():
        raise InputError(f"{run}: no {NAME} here; give a folder that training wrote")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's CRCs
            if archive.testzip():
                raise ValueError
        saved: Saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] <= FORMAT:
            return from_format_1(saved) if saved["format"] == 1 else saved
    except PermissionError:
        raise
    except Exception:  # damage surfaces as any of a dozen errors from zipfile, pickle and torch
        raise InputError(
            f"{path}: damaged, or not a checkpoint of ours; restore it, or name another run folder"
        ) from None
    raise InputError(f"{path}: format {saved['format']} is from a later version; upgrade yt8m")


def vocabulary_of(saved: Saved) -> Vocabulary:
    return Vocabulary(*saved["vocabulary"])


def seen_by(saved: Saved) -> Seen:
    return Seen(saved["seen videos"].numpy(), saved["seen shards"])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def version_of(saved: Saved) -> str:
    """Tells these weights from any others."""
    weights = [hashlib.sha256(w.numpy().tobytes()).hexdigest() for w in saved["weights"].values()]
    return digest([saved["settings"], weights])


def check_same_run(folder: Path, saved: Saved, identity: Saved, values: Saved) -> None:
    """`values` are this command's settings and recipe, with the defaults filled in."""
    old, found = saved["identity"], []
    old_values = old | saved["settings"] | saved["recipe"]
    for name, now in (identity | values).items():
        was = old_values.get(name)
        if was == now or (name in flags.CHOSEN and old[name] is None and identity[name] is None):
            continue  # a default stays as it was chosen when the run began
        if name == "train shards":
            changed = sorted({key.rsplit(" ", 1)[0] for key in {*was} ^ {*now}}) or ["their order"]
            found.append(f"the train shards differ ({', '.join(changed[:3])})")
        elif name == "init":
            found.append("it started from other weights")
        else:
            found.append(f"--{name.replace('_', '-')} was {was}, now {now}")
    if found:
        raise InputError(f"{folder} holds another run: {'; '.join(found)}. Use another --out")


# Format 1 had no --stride, --points, --head-rate or --tuned-start, and knew shards, not videos.


def from_format_1(old: Saved) -> Saved:
    identity, progress = old["identity"], old["progress"]
    added = {"stride": 5, "points": 1 if old["settings"]["pooling"] == "last" else 3}
    defaults = {"batch_size": 128, "inputs": "both", "prior_bias": True}
    not_given = {name: None for name, value in defaults.items() if identity[name] == value}
    release, size = old["release"], old["settings"]["classes"]
    relabelled = release and size < CLASSES[release]
    adopted = (release, None) if identity["init"] else (release,)
    trained_on = identity["train shards"] + identity["inherited shards"]
    kept = {name: progress[name] for name in ("epoch", "step", "videos", "seconds", "log")}
    return old | {
        "identity": identity | added | not_given | {"head_rate": None, "tuned_start": None},
        "settings": old["settings"] | added | {"tuned_start": False},
        "recipe": old["recipe"] | {"head_rate": 1.0},
        "vocabulary": (None if relabelled else release, size, adopted),
        "shards": [int(key[-8:], 16) for key in identity["validate shards"]],
        "seen videos": torch.zeros(0, dtype=torch.int64),
        "seen shards": [int(key[-8:], 16) for key in trained_on],
        "progress": kept,  # with no position: an epoch that was begun starts again
        "version": f"{digest(identity)} at step {progress['step']}",
    }


def format_1_identity(saved: Saved, shards: list[Shard], parent: Saved | None) -> Saved:
    """The train shards and the starting weights of this command, as format 1 would name them."""
    keys = []
    for shard in shards:
        name = shard.path.name
        editions = {f"{name} {shard.path.stat().st_size}", f"{name} {shard.checksum}"}
        changed = saved["progress"]["epoch"] and editions.isdisjoint(saved["editions"])
        keys.append(f"{name} {'changed' if changed else format(shard.first, '08x')}")
    return {"train shards": keys, "init": parent and parent.get("version", "later")}
