"""From the flags and the shards to a run that is ready to train, or an ensemble to predict with."""

import math
import time
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import data
import flags
import runs
import splits
from flags import Recipe
from machine import Machine
from models import MODELS, Model, Settings
from plumbing import InputError
from splits import Splits


def demo(args: Namespace, scratch: Path) -> None:
    """Write synthetic shards, and fill in the flags for a small run on them."""
    data.synthesize(scratch)
    small = {"classes": data.SYNTHETIC_CLASSES, "hidden": 64, "epochs": 10, "batch_size": 32}
    vars(args).update(small | flags.given(args, Settings) | flags.given(args, Recipe))
    args.data = [scratch]
    args.out = args.out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))


def training(args: Namespace, shards: Splits, machine: Machine) -> runs.Run:
    if args.train_on_validation:  # as the authors did; the last tenth stays out, to be scored
        kept = math.ceil(len(shards["validate"]) / 10)
        shards["train"] += shards["validate"][:-kept]
        shards["validate"] = shards["validate"][-kept:]
    if not shards["train"]:
        raise InputError(f"{args.data[0]}: no shards to train on; name them train*, or --predict")
    labelled, changes = shards["train"] + shards["validate"], flags.given(args, Settings)
    release, parent = splits.release_of(labelled), None
    if args.init:
        name, parent = "fine-tuned", runs.read_checkpoint(args.init)
        settings = inherit_settings(args.init, parent["settings"], changes)
        if not args.classes:
            splits.check_fit(labelled, args.init, parent["release"], settings.classes)
            release = parent["release"]
        hold_out(shards, args.init, parent, machine)
    else:
        name = args.model or ("mlp" if labelled[0].level == "video-level" else "attention")
        changes["classes"] = args.classes or splits.count_classes(labelled)
        settings = Settings(**MODELS[name] | changes)
    splits.check_level(labelled, settings.encoder)
    recipe, dropout = flags.choose_recipe(args, splits.estimate_videos(shards["train"]))
    if recipe.train_crops > 1 and not settings.crop:
        raise InputError("--train-crops needs a model that crops; add --crop or choose another")

    torch.manual_seed(recipe.seed)
    model = Model(replace(settings, dropout=dropout))
    if parent:  # other classes get a new head
        same = (release, settings.classes) == (parent["release"], parent["settings"]["classes"])
        weights = {k: w for k, w in parent["weights"].items() if same or not k.startswith("head.")}
        model.load_state_dict(model.state_dict() | weights)

    identity = {  # what makes two runs the same; a default that rests on an estimate stays None
        **asdict(settings),
        **asdict(recipe),
        **{flag: vars(args)[flag] for flag in ("epochs", "lr", "weight_decay", "dropout")},
        **{f"{split} shards": [shard.key for shard in shards[split]] for split in shards},
        "float32": args.float32,
        "init": parent and runs.version_of(parent),
        "inherited shards": trained_on(parent) if parent else [],
    }
    folder = args.out or Path("runs", f"{name}-{runs.digest(identity | {'test shards': []})}")
    return runs.Run(folder, identity, labelled, release, model, recipe, machine)


def inherit_settings(run: Path, theirs: dict[str, Any], changes: dict[str, Any]) -> Settings:
    for name, value in changes.items():
        if name not in ("classes", "dropout", "crop") and value != theirs[name]:
            raise InputError(f"{run} has {name} {theirs[name]}, which --init keeps; drop the flag")
    return Settings(**theirs | changes)


def trained_on(saved: dict[str, Any]) -> list[str]:
    return sorted({*saved["identity"]["train shards"], *saved["identity"]["inherited shards"]})


def hold_out(shards: Splits, run: Path, saved: dict[str, Any], machine: Machine) -> None:
    """After --train-on-validation, most validation shards would flatter a run: drop those."""
    seen = set(trained_on(saved))
    held_out = [shard for shard in shards["validate"] if shard.key not in seen]
    if left_out := len(shards["validate"]) - len(held_out):
        machine.say(f"leaving out {left_out} validation shards that {run} was trained on")
    shards["validate"] = held_out


def ensemble(folders: list[Path], shards: Splits, machine: Machine) -> tuple[list[Model], str]:
    """The runs' models and a name for their predictions. Leaves only held-out `shards`."""
    if not (wanted := shards["validate"] + shards["test"]):
        raise InputError(f"{shards['train'][0].path}: train* shards are not predicted; rename it")
    models, versions, kinds = [], [], {}
    for run in folders:
        saved = runs.read_checkpoint(run)
        models.append(model := runs.restore_model(saved))
        versions.append(runs.version_of(saved))
        release, classes = saved["release"], model.settings.classes
        kinds[release, classes] = f"{run} has {classes} classes ({release or 'no'} release)"
        if len(kinds) > 1:
            raise InputError(f"{' but '.join(kinds.values())}; average runs with the same classes")
        splits.check_level(wanted, model.settings.encoder)
        splits.check_fit(shards["validate"], run, release, classes)
        if saved["progress"]["epoch"] < saved["recipe"]["epochs"]:
            machine.say(f"{run} has not finished training")
        hold_out(shards, run, saved, machine)
        if not shards["validate"] + shards["test"]:
            raise InputError(f"{wanted[0].path}: {run} was trained on it; give held-out shards")
    return models, runs.digest([versions, [(shard.key, shard.size) for shard in wanted]])


def prediction(args: Namespace, shards: Splits, machine: Machine) -> tuple[list[Model], Path]:
    if args.out and (args.out / runs.CHECKPOINT).exists():
        raise InputError(f"{args.out} holds a run, whose CSVs would be lost; use another --out")
    models, name = ensemble(args.predict, shards, machine)
    folder = args.out or Path("runs", f"predict-{name}-{args.crops}")
    folder.mkdir(parents=True, exist_ok=True)  # if it cannot be written, say so before the work
    return models, folder
