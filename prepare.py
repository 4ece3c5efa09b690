"""From the flags to a job: the checked videos, the output folder, and a run or an ensemble."""

from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import checkpoints
import flags
import runs
import splits
import vocabulary
from checkpoints import Saved
from flags import Recipe
from folder import Folder
from index import Index
from machine import Machine, say
from models import MODELS, Model, Settings
from plumbing import InputError
from splits import Splits
from vocabulary import Vocabulary


class Job(NamedTuple):
    videos: Splits  # `validate` has only held-out videos
    ensemble: list[Model]
    batch_size: int
    names: list[str]  # of the classes, if --names gave them
    folder: Folder | None  # only the first process writes
    run: runs.Run | None = None  # None with --predict


def demo(args: Namespace, shards: str, classes: int) -> None:
    """Fill in the flags for a small run on synthetic shards."""
    small = {"classes": classes} if args.init else {"classes": classes, "hidden": 64}
    vars(args).update({} if args.predict else small | flags.given(args, Settings))
    args.data = [shards]


def survey(args: Namespace, machine: Machine) -> Splits:
    told = {split: vars(args)[split] for split in flags.SPLITS}
    files = splits.assign(args.data, told, training=not args.predict)
    some = next(path for paths in files.values() for path in paths)
    if args.predict:
        if not files["validate"] + files["test"]:
            raise InputError(f"{some}: train shards are not predicted; give it to --test")
        files["train"] = []
    elif args.train_on_validation:
        files = splits.train_on_validation(files)
    if not args.predict and not files["train"]:
        raise InputError(f"{some}: no shards to train on; name them with --train, or use --predict")
    with machine.first_one_first():
        return splits.survey(files)


def open_folder(path: Path, machine: Machine, cleanup: ExitStack) -> Folder | None:
    folder = cleanup.enter_context(closing(Folder(path))) if machine.rank == 0 else None
    machine.share(None)  # the others read it only once it is ours
    return folder


def check_submissions(folder: Folder | None, videos: Splits) -> None:
    for name, split in ("validate.csv", videos.validate), ("test.csv", videos.test):
        if folder and split:
            folder.check(name, split)


# Training.


def training(args: Namespace, machine: Machine, cleanup: ExitStack) -> Job:
    """A new run or, if the folder holds this same one, that run."""
    videos = survey(args, machine)
    parent = checkpoints.read(args.init) if args.init else None
    classes = choose_classes(args, videos, parent)
    name, settings = choose_settings(args, videos.train, classes.size, parent)
    check_fit(videos, settings)
    recipe, settings = flags.choose_recipe(args, settings, len(videos.train), machine.world)
    if recipe.train_crops > settings.crop_stride:
        raise InputError(
            "--train-crops needs a model that crops, with a --stride at least as large"
        )
    names = vocabulary.read_names(args.names, classes) if args.names else []
    seen = splits.seen_in(videos.train, *([checkpoints.seen_by(parent)] if parent else []))
    videos = videos._replace(validate=videos.validate.keep(splits.held_out(videos.validate, seen)))

    values = asdict(settings) | asdict(recipe)
    identity = {  # what makes two commands the same run
        **values,
        **{flag: vars(args)[flag] for flag in flags.CHOSEN},
        "train shards": [f"{s.path.name} {s.checksum:08x}" for s in videos.train.shards],
        "float32": args.float32,
        "init": parent and checkpoints.version_of(parent),
    }
    path = args.out or Path("runs", f"{name}-{checkpoints.digest(identity)}")
    folder = open_folder(path, machine, cleanup)
    saved = checkpoints.read(path) if (path / checkpoints.NAME).exists() else {}
    if saved:
        old_way = saved["format"] == 1
        named = checkpoints.format_1_identity(saved, videos.train.shards, parent) if old_way else {}
        checkpoints.check_same_run(path, saved, identity | named, values)
        if folder and old_way:  # format 1 kept no ledger
            folder.adopt(log_header=",".join(runs.COLUMNS))
        model, recipe = runs.restore_model(saved), Recipe(**saved["recipe"])
    else:
        torch.manual_seed(recipe.seed)
        model = new_model(settings, videos.train, classes, parent)
    if folder:
        folder.check("log.csv")
    check_submissions(folder, videos)

    about = {
        "format": checkpoints.FORMAT,
        "identity": identity,
        "settings": asdict(model.settings),
        "recipe": asdict(recipe),
        "vocabulary": tuple(classes),
        "seen videos": torch.from_numpy(seen.videos),
        "seen shards": seen.shards,
    }
    model = model.to(machine.device)
    run = runs.Run(path, folder, model, recipe, len(videos.train), about, saved, machine)
    if len(set(machine.share((checkpoints.digest(identity), run.progress.step)))) > 1:
        raise InputError(f"{path}: the machines see different files; use a shared drive")
    run.write_settings()
    announce(run, videos)
    return Job(videos, [model], recipe.batch_size, names, folder, run)


def choose_classes(args: Namespace, videos: Splits, parent: Saved | None) -> Vocabulary:
    shards = videos.train.shards + videos.validate.shards
    if parent and not args.classes:
        classes = checkpoints.vocabulary_of(parent)
        if not any(shard.release for shard in shards):  # the run's head, on one's own videos
            classes = classes._replace(adopted=(*classes.adopted, None))
        fix = "give --classes for a new head, and keep your own classes apart from Google's"
    else:
        classes = vocabulary.of_videos([videos.train, videos.validate], args.classes)
        fix = (
            "train on your own classes alone, with --classes, or, if your labels are Google's, "
            "write your videos with release="
        )
    classes.check_labels(videos.train, fix)
    classes.check_labels(videos.validate, fix)
    classes.check_test(videos.test)
    return classes


def choose_settings(
    args: Namespace, videos: Index, classes: int, parent: Saved | None
) -> tuple[str, Settings]:
    changes = flags.given(args, Settings) | {"classes": classes}
    if parent:
        name, base = "fine-tuned", parent["settings"]
        for flag in changes.keys() - {"classes", "dropout", "prior_bias", "crop", "stride"}:
            if changes[flag] != base[flag]:
                raise InputError(
                    f"{args.init} has {flag} {base[flag]}, which --init keeps; drop the flag"
                )
    else:
        means_only = args.encoder == "mlp" or videos.shards[0].level == "video-level"
        name = args.model or ("mlp" if means_only else "attention")
        base = {"inputs": videos.inputs()} | MODELS[name]
    settings = Settings(**base | changes)
    if args.stride and not settings.crop:
        raise InputError("--stride needs a model that crops; choose one, or add --crop to an LSTM")
    return name, settings


def check_fit(videos: Splits, settings: Settings) -> None:
    for split in filter(None, videos):
        path, has = split.shards[0].path, split.inputs()
        if settings.encoder == "lstm" and split.shards[0].level == "video-level":
            raise InputError(
                f"{path}: video-level shards have no frames for an LSTM to read; "
                "use frame-level shards, or the model mlp"
            )
        if {settings.inputs, has} == {"visual", "audio"}:
            raise InputError(
                f"{path}: these videos have only {has} features, and the model reads only "
                f"{settings.inputs} ones; use other videos, or a model with --inputs {has}"
            )


def new_model(
    settings: Settings, videos: Index, classes: Vocabulary, parent: Saved | None
) -> Model:
    counts = np.bincount(videos.labels, minlength=classes.size).clip(max=len(videos))
    frequencies = (counts + 1) / (len(videos) + 2)  # as if each label were seen once more, and not
    model = Model(settings, torch.from_numpy(frequencies))
    if parent:  # other classes get a new head
        same = classes.matches(checkpoints.vocabulary_of(parent))
        weights = {k: w for k, w in parent["weights"].items() if same or not k.startswith("head.")}
        model.load_state_dict(model.state_dict() | weights)
    return model


def announce(run: runs.Run, videos: Splits) -> None:
    counts = [
        f"{len(v):,} {name} ({len(v.shards):,} shards)" for name, v in videos._asdict().items()
    ]
    say(f"videos: {', '.join(counts)}")
    if not videos.validate:
        say("there is nothing to validate on, so no GAP will come; --validate names such shards")
    if run.progress.epoch == run.recipe.epochs:
        say(
            f"{run.path} is finished, so this trains nothing; "
            f"to train further, use --init {run.path}"
        )
        return
    parameters = sum(weight.numel() for weight in run.model.parameters())
    precision = str(run.machine.dtype).removeprefix("torch.")
    resumed = f", continuing after {run.progress.videos:,} videos" if run.progress.videos else ""
    say(
        f"{run.path}: {parameters:,} parameters, {run.model.settings.classes} classes, "
        f"{run.recipe.epochs} epochs on {run.machine.device} in {precision}{resumed}"
    )


# Predicting.


def prediction(args: Namespace, machine: Machine, cleanup: ExitStack) -> Job:
    videos = survey(args, machine)
    ensemble: list[Model] = []
    versions, batch_sizes = [], []
    for run in args.predict:
        saved = checkpoints.read(run)
        model, theirs = runs.restore_model(saved), checkpoints.vocabulary_of(saved)
        if any(shard.first in saved.get("shards", []) for shard in videos.validate.shards):
            theirs = theirs._replace(adopted=(*theirs.adopted, None))  # format 1 was scored on it
        if not ensemble:
            classes = theirs
        elif not classes.matches(theirs):
            raise InputError(
                f"{args.predict[0]} has {classes} but {run} has {theirs}; "
                "average runs with the same classes"
            )
        check_fit(videos, model.settings)
        theirs.check_labels(videos.validate, "use a run with its classes, or give it to --test")
        theirs.check_test(videos.test)
        held_out = splits.held_out(videos.validate, checkpoints.seen_by(saved))
        videos = videos._replace(validate=videos.validate.keep(held_out))
        if saved["progress"]["epoch"] < saved["recipe"]["epochs"]:
            say(f"{run} has not finished training")
        ensemble.append(model.to(machine.device))
        versions.append(checkpoints.version_of(saved))
        batch_sizes.append(saved["recipe"]["batch_size"])
    names = vocabulary.read_names(args.names, classes) if args.names else []

    shards = [[shard.checksum for shard in split.shards] for split in videos]
    path = args.out or Path("runs", f"predict-{checkpoints.digest([versions, shards, args.crops])}")
    if (path / checkpoints.NAME).exists():
        raise InputError(f"{path} holds a run, whose CSVs would be lost; use another --out")
    folder = open_folder(path, machine, cleanup)
    check_submissions(folder, videos)
    return Job(videos, ensemble, args.batch_size or min(batch_sizes), names, folder)
