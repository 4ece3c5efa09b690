"""Checkpoints of earlier formats, brought to today's layout."""

import hashlib
import json
from typing import Any

import torch

from plumbing.reading.index import Shard
from yt8m import CLASSES

Saved = dict[str, Any]


def digest(value: object) -> str:
    """Checkpoints store these: never change it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:8]


def migrate(saved: Saved) -> Saved:
    for step in [from_format_1, from_format_2, from_format_3][saved["format"] - 1 :]:
        saved = step(saved)
    return saved


def from_format_3(old: Saved) -> Saved:
    """It kept one optimiser's moments and a scaler, and its schedule had no state."""
    kept = {name: {"state": state, "param_groups": []} for name, state in old["optimizer"].items()}
    kept |= {"GradScaler": old["scaler"], "LambdaLR": {"last_epoch": old["progress"]["step"]}}
    finished = old["progress"]["epoch"] >= old["recipe"]["epochs"]
    return old | {"kept": kept, "gradients": {}, "finished": finished}


def from_format_2(old: Saved) -> Saved:
    """Its identity held every flag too, and Adam's state went by position."""
    flags = [name for name, value in old["identity"].items() if value is not None]
    weights = {name: weight for name, weight in old["weights"].items() if name != "gain"}
    matrices_first = sorted(weights, key=lambda name: weights[name].ndim == 1)
    state = {matrices_first[n]: moments for n, moments in old["optimizer"]["state"].items()}
    return old | {"flags": flags, "optimizer": {"AdamW": state}, "code": None, "probe": None}


def from_format_1(old: Saved) -> Saved:
    """It had no --stride, --points or --head-rate, and knew shards, not videos."""
    identity, progress = old["identity"], old["progress"]
    added = {"stride": 5, "points": 1 if old["settings"]["pooling"] == "last" else 3}
    defaults = {"batch_size": 128, "inputs": "both", "prior_bias": True}
    not_given = {name: None for name, value in defaults.items() if identity[name] == value}
    release, size = old["release"], old["settings"]["classes"]
    relabelled = release and size < CLASSES[release]
    adopted = (release, None) if identity["init"] else (release,)
    trained_on = identity["train shards"] + identity["inherited shards"]
    kept = {name: progress[name] for name in ("epoch", "step", "videos", "seconds", "log")}
    return (
        old
        | {
            "identity": identity | added | not_given,
            "settings": old["settings"]
            | added
            | {"tuned_start": False},  # as `version_of` saw them
            "recipe": old["recipe"] | {"head_rate": 1.0},
            "vocabulary": (None if relabelled else release, size, adopted),
            "shards": [int(key[-8:], 16) for key in identity["validate shards"]],
            "seen videos": torch.zeros(0, dtype=torch.int64),
            "seen shards": [int(key[-8:], 16) for key in trained_on],
            "progress": kept,  # with no position: an epoch that was begun starts again
            "version": f"{digest(identity)} at step {progress['step']}",
        }
    )


def format_1_identity(saved: Saved, shards: list[Shard], parent: Saved | None) -> Saved:
    """The train shards and the starting weights of this command, as format 1 would name them."""
    keys = []
    for shard in shards:
        name = shard.path.name
        editions = {f"{name} {shard.path.stat().st_size}", f"{name} {shard.checksum}"}
        changed = saved["progress"]["epoch"] and editions.isdisjoint(saved["editions"])
        keys.append(f"{name} {'changed' if changed else format(shard.first, '08x')}")
    return {"train shards": keys, "init": parent and parent.get("version", "later")}
