"""What a checkpoint holds, reading those of every format, and what makes two runs the same.

Fixed when a run begins:
    settings, recipe            the values of the two dataclasses
    flags                       the names of those that the user set
    identity                    the train shards, the starting weights, and --float32
    code                        a digest of data.py, models.py and train.py; None before format 3
    vocabulary                  its list of classes
    seen videos, seen shards    what it, and all that it started from, was trained on
Changed by training:
    progress, weights, scaler
    optimizer                   {its class: {a weight's name: its state}}, so edits may reorder them
    probe                       the model's output on PROBE; None before format 3
"""

import ast
import functools
import hashlib
import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from plumbing.reading.classes import Vocabulary
from plumbing.reading.index import Index, Shard
from plumbing.reading.splits import Seen, seen_in
from yt8m import AUDIO, CLASSES, LFS_POINTER, LFS_START, RGB, InputError

FORMAT = 3
NAME = "checkpoint.pt"
Saved = dict[str, Any]


def begin(
    settings: Any,
    recipe: Any,
    flags: list[str],
    videos: Index,
    vocabulary: Vocabulary,
    parent: Saved | None,
    float32: bool,
    code: str,
) -> Saved:
    """The fixed part of a new run's checkpoint."""
    seen = seen_in(videos, *([seen_by(parent)] if parent else []))
    shards = [f"{shard.path.name} {shard.checksum:08x}" for shard in videos.shards]
    return {
        "format": FORMAT,
        "settings": asdict(settings),
        "recipe": asdict(recipe),
        "flags": flags,
        "identity": {"train shards": shards, "float32": float32, "init": version_of(parent)},
        "code": code,
        "vocabulary": tuple(vocabulary),
        "seen videos": torch.from_numpy(seen.videos),
        "seen shards": seen.shards,
    }


def read(run: Path, peek: bool = False) -> Saved:
    """A run's checkpoint, in today's layout. To `peek` is to leave its tensors on the disk."""
    path = run if run.is_file() else run / NAME
    if not path.exists():
        raise InputError(f"{run}: no {NAME} here; give a folder that training wrote")
    with path.open("rb") as file:
        if file.read(len(LFS_START)) == LFS_START:
            raise InputError(f"{path}: {LFS_POINTER}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's CRCs
            if not peek and archive.testzip():
                raise ValueError
        saved: Saved = torch.load(path, map_location="cpu", weights_only=True, mmap=peek)
        if saved["format"] <= FORMAT:
            for migrate in [from_format_1, from_format_2][saved["format"] - 1 :]:
                saved = migrate(saved)
            return saved | {"path": run}
    except Exception:  # damage surfaces as any of a dozen errors from zipfile, pickle and torch
        raise InputError(
            f"{path}: damaged, or not a checkpoint of ours; restore it, or name another run folder"
        ) from None
    raise InputError(f"{path}: format {saved['format']} is from a later version; upgrade yt8m")


def is_finished(saved: Saved) -> bool:
    return saved["progress"]["epoch"] >= saved["recipe"]["epochs"]


def seen_by(saved: Saved) -> Seen:
    return Seen(saved["seen videos"].numpy(), saved["seen shards"])


def vocabulary_of(saved: Saved, validation: Index | None = None) -> Vocabulary:
    """Format 1 took some users' shards for a release's: those that it was scored on still count."""
    vocabulary = Vocabulary(*saved["vocabulary"])
    if validation and any(shard.first in saved.get("shards", []) for shard in validation.shards):
        return vocabulary._replace(adopted=(*vocabulary.adopted, None))
    return vocabulary


# A run is its flags, its data and its code.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:8]


def digest_of_run(about: Saved) -> str:
    return digest([about[key] for key in ("settings", "recipe", "identity", "code")])


def version_of(saved: Saved | None) -> str | None:
    """Tells these weights from any others."""
    if not saved:
        return None
    weights = [hashlib.sha256(w.numpy().tobytes()).hexdigest() for w in saved["weights"].values()]
    return digest([saved["settings"], weights])


@functools.cache
def digest_of_code(*sources: bytes) -> str:
    """Blind to comments, docstrings and layout, and to the empty fields that Pythons differ in."""

    def outline(node: Any) -> Any:
        if isinstance(node, list):
            return [outline(child) for child in node if not is_docstring(child)]
        if not isinstance(node, ast.AST):
            return node
        parts = {name: outline(child) for name, child in ast.iter_fields(node)}
        return [type(node).__name__, {k: v for k, v in parts.items() if v not in (None, [])}]

    def is_docstring(node: Any) -> bool:
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

    return digest([outline(ast.parse(source)) for source in sources])


def differences(saved: Saved, about: Saved, videos: Index, parent: Saved | None) -> list[str]:
    """How a stored run's flags and data differ from this command's."""
    identity = about["identity"]
    if saved["format"] == 1:
        identity = identity | format_1_identity(saved, videos.shards, parent)
    was = saved["identity"] | saved["settings"] | saved["recipe"]
    now = identity | about["settings"] | about["recipe"]
    compared = {*identity, *saved["flags"], *about["flags"]}  # other defaults stay as they began
    found = []
    for name in [name for name in now if name in compared and was.get(name) != now[name]]:
        if name == "train shards":
            changed = sorted({key.rsplit(" ", 1)[0] for key in {*was[name]} ^ {*now[name]}})
            found.append(f"the train shards differ ({', '.join(changed[:3]) or 'their order'})")
        elif name == "init":
            found.append("it started from other weights")
        else:
            found.append(f"--{name.replace('_', '-')} was {was.get(name)}, now {now[name]}")
    return found


# The probe: four made-up videos, whose outputs show whether weights still fit the model's code.

NOISE = bytearray(hashlib.shake_128(b"yt8m").digest(4 * 11 * (RGB + AUDIO)))
PROBE = torch.frombuffer(NOISE, dtype=torch.uint8).view(4, 11, -1), torch.tensor([11, 7, 2, 1])


def same_outputs(then: list[torch.Tensor], now: list[torch.Tensor]) -> bool:
    """Within a hundredth for each video: above rounding on any machine, below a real change."""
    for old, new in zip(then, now, strict=True):
        if old.shape != new.shape:
            return False
        if not ((old - new).norm(dim=1) <= 0.01 * old.norm(dim=1) + 1e-4).all():
            return False
    return True


# Earlier formats.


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
