"""What a checkpoint holds, reading one, and what makes two runs the same.

Fixed when a run begins:
    settings, recipe            the values of the two dataclasses
    command, flags              as it was given, and the names of the settings in it
    identity                    the train shards, the starting weights, and --float32
    code                        see code.py; None before format 3
    vocabulary                  its list of classes
    seen videos, seen shards    what it, and all that it started from, was trained on
Changed by training:
    progress, finished
    weights                     of the model in training, and at the end of the one it returned
    gradients                   any that an edit has accumulated, and not yet stepped with
    kept                        the states of the optimiser and the rest; see states.py
    probe                       see weights.py; None before format 3
"""

import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plumbing.reading.classes import Vocabulary
from plumbing.reading.index import Index, Shard
from plumbing.reading.splits import Seen
from plumbing.running.machine import is_out_of_memory
from plumbing.terminal import naming_the_file, say
from yt8m import CLASSES, LFS_POINTER, LFS_START, InputError

Saved = dict[str, Any]
FORMAT = 4
NAME = "checkpoint.pt"
# Before format 4, a schedule written with numpy left its numbers in the log.
NUMPY_NUMBERS: list[Any] = [np.float64().__reduce__()[0], np.dtype, np.dtypes.Float64DType]


def of_data(videos: Index, vocabulary: Vocabulary, parent: Saved | None, float32: bool) -> Saved:
    """What a new run's checkpoint says of its videos and its start."""
    seen = (seen_by(parent) if parent else Seen()).adding(videos)
    shards = [f"{shard.path.name} {shard.checksum:08x}" for shard in videos.shards]
    identity = {"train shards": shards, "float32": float32, "init": parent and version_of(parent)}
    about = {"format": FORMAT, "identity": identity, "vocabulary": tuple(vocabulary)}
    return about | {"seen videos": torch.from_numpy(seen.prints), "seen shards": []}


def read(run: Path) -> Saved:
    """A run's checkpoint, in today's layout."""
    path = run if run.is_file() else run / NAME
    if not path.exists():
        raise InputError(f"{run}: no {NAME} here; give a folder that training wrote")
    with naming_the_file(), path.open("rb") as file:
        if file.read(len(LFS_START)) == LFS_START:
            raise InputError(f"{path}: {LFS_POINTER}")
    cause = "damaged, or not a checkpoint of ours; restore it, or name another run folder"
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the CRCs
                raise zipfile.BadZipFile
        cause = "whole, but not a checkpoint of ours; name a run"
        with torch.serialization.safe_globals(NUMPY_NUMBERS):
            saved: Saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] <= FORMAT:
            return migrate(saved) | {"path": run}
    except Exception as error:  # any of a dozen, from zipfile, pickle, torch or a missing key
        cause = "out of memory while loading it; free some" if is_out_of_memory(error) else cause
        raise InputError(f"{path}: {cause}") from None
    raise InputError(f"{path}: format {saved['format']} is from a later version; upgrade yt8m")


def seen_by(saved: Saved) -> Seen:
    prints = np.append(saved["seen videos"].numpy(), np.array(saved["seen shards"], np.int64))
    return Seen(own=not vocabulary_of(saved).release, prints=np.sort(prints, kind="stable"))


def vocabulary_of(saved: Saved, validation: Index | None = None) -> Vocabulary:
    """Format 1 took some users' shards for a release's: those that it was scored on still count."""
    vocabulary = Vocabulary(*saved["vocabulary"])
    if validation and any(shard.first in saved.get("shards", []) for shard in validation.shards):
        return vocabulary._replace(adopted=(*vocabulary.adopted, None))
    return vocabulary


def digest_of_run(about: Saved) -> str:
    """Of its flags and its data."""
    return digest([about[key] for key in ("settings", "recipe", "identity")])


def version_of(saved: Saved) -> str:
    """Tells these weights from any others."""
    weights = [hashlib.sha256(w.numpy().tobytes()).hexdigest() for w in saved["weights"].values()]
    return digest([saved["settings"], weights])


def check_same(saved: Saved, about: Saved, videos: Index, parent: Saved | None) -> None:
    """Whether this command may go on with a stored run."""
    path = saved["path"]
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
    if found:
        raise InputError(f"{path} holds another run: {'; '.join(found)}. Use another --out")
    if saved["code"] not in (None, about["code"]):
        if saved["finished"]:
            raise InputError(
                f"{path} was trained by other code: train.py or a file that it imports has "
                f"changed. Use another --out to train anew, or --predict {path} to use its weights"
            )
        say(f"{path}: the code has changed since this run stopped, and it goes on with the new")


def digest(value: object) -> str:
    """Checkpoints store these: never change it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:8]


# Earlier formats, brought to today's layout.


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
    settings = old["settings"] | added | {"tuned_start": False}  # as `version_of` saw them
    return old | {
        "identity": identity | added | not_given,
        "settings": settings,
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
