"""From flags to a job. All that can be refused is refused here, before any training."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import data
import models
from plumbing.reading import classes, shards, splits, tables
from plumbing.reading.splits import Splits
from plumbing.running import checkpoints, code, flags, folders, runs, weights
from plumbing.running.flags import fields_of
from plumbing.running.job import Job
from plumbing.running.machine import Machine
from plumbing.terminal import say
from yt8m import InputError


class Script(NamedTuple):
    """What train.py decides before a job can open."""

    file: str
    recipe: type  # its dataclass
    authors: dict[str, Any]
    choose_recipe: Callable[..., tuple[Any, models.Settings]]
    train_on_validation: Callable[[shards.Files], shards.Files]


@contextmanager
def job(argv: tuple[object, ...], script: Script) -> Iterator[Job]:
    args = flags.parse(argv, script.recipe)
    args.code = None if args.predict else code.digest_of(script.file)  # before indexing takes hours
    implied = dict(script.authors) if args.authors else {}
    if args.demo:
        implied |= {"classes": data.SYNTHETIC_CLASSES, "hidden": 64}
    if args.init or args.predict:  # a run keeps its width
        implied.pop("hidden", None)
    args.given = implied | args.given
    with Machine(args.options, by_command=args.by_command).working() as machine, ExitStack() as end:
        if args.demo:
            args.data = end.enter_context(tempfile.TemporaryDirectory())
            data.synthesize(args.data)
        files = shards.assign(args.data, args.told, training=not args.predict)
        if args.given.get("train_on_validation") and not args.predict:
            files = script.train_on_validation(files)
        with machine.first_one_first():
            videos = splits.for_command(files, bool(args.predict), machine.workers)
        kind = predicting if args.predict else training
        yield end.enter_context(kind(args, script, videos, machine))


@contextmanager
def training(args: Namespace, script: Script, videos: Splits, machine: Machine) -> Iterator[Job]:
    parent = checkpoints.read(args.init) if args.init else None
    theirs = checkpoints.vocabulary_of(parent) if parent else None
    vocabulary = classes.for_training(videos, args.given.get("classes"), theirs)
    names = tables.read_names(args.names, vocabulary) if args.names else []
    inherited = weights.restore(parent).state_dict() if parent else {}
    if theirs and not vocabulary.matches(theirs):  # another list of classes gets a new head
        inherited = {name: w for name, w in inherited.items() if not name.startswith("head.")}

    name, given, base = choose_model(args, videos, parent)
    values = fields_of(models.Settings, base | given | {"classes": vocabulary.size})
    settings, size = models.Settings(**values), len(videos.train)
    recipe, settings = script.choose_recipe(given, settings, size, machine.world, bool(parent))
    check_crops(args.given, settings)
    splits.check_readable(videos, settings)

    about = checkpoints.of_data(videos.train, vocabulary, parent, args.options.float32)
    about |= {"settings": asdict(settings), "recipe": asdict(recipe)}
    about |= {"flags": [*given], "command": args.command, "code": args.code}
    begun = args.out and (args.out / checkpoints.NAME).exists()  # then it keeps its shards
    if parent and not begun:
        checkpoints.seen_by(parent).trained_on(videos.train)  # for its check of the ids
    videos = checkpoints.seen_by(about).left_out_of(videos)
    digest = checkpoints.digest_of_run(about)
    known_code = args.code if args.by_command and not args.out else ""
    with folders.taken(args.out, name, machine, digest, known_code) as folder:
        saved, trained = {}, []
        if (folder / checkpoints.NAME).exists():
            saved = checkpoints.read(folder)
            checkpoints.check_same(saved, about, videos.train, parent)
            about |= {key: about[key] | saved[key] for key in ("settings", "recipe")}
            model = weights.restore(saved, machine.device if saved["finished"] else "cpu")
            settings, trained = model.settings, [model] if saved["finished"] else []
            recipe = script.recipe(**fields_of(script.recipe, about["recipe"]))
        if machine.rank == 0:
            (folder / f"{folders.MARK}{digest}").write_text(known_code)
        stride, crops = settings.crop_stride, recipe.train_crops
        cropped = data.Videos(videos.train, settings.classes, stride, crops, training=True)
        with folders.fresh(folder, machine):
            run = runs.Run(folder, about, saved, cropped, machine)
            announce(videos, folder, finished=bool(trained))
            with run.saving_on_faults(args.by_command):
                yield Job(videos, settings, recipe, machine, folder, trained, names, inherited, run)


@contextmanager
def predicting(args: Namespace, script: Script, videos: Splits, machine: Machine) -> Iterator[Job]:
    ensemble, recipes, vocabularies = [], [], {}
    for run in args.predict:
        saved = checkpoints.read(run)
        ensemble.append(weights.restore(saved, machine.device))
        splits.check_readable(videos, ensemble[-1].settings)
        vocabularies[run] = checkpoints.vocabulary_of(saved, videos.validate)
        videos = checkpoints.seen_by(saved).left_out_of(videos, needed=not videos.test)
        if not saved["finished"]:
            say(f"{run} has not finished training")
        recipes.append(script.recipe(**fields_of(script.recipe, saved["recipe"])))
    check_kept(args.given, [vars(model.settings) for model in ensemble])
    vocabulary = classes.for_prediction(videos, args.given.get("classes"), vocabularies)
    names = tables.read_names(args.names, vocabulary) if args.names else []
    batch_size = args.given.get("batch_size", min(recipe.batch_size for recipe in recipes))
    settings, recipe = ensemble[0].settings, replace(recipes[0], batch_size=batch_size)

    if args.out and (args.out / checkpoints.NAME).exists():
        raise InputError(f"{args.out} holds a run, and its own scores; use another --out")
    with folders.taken(args.out, "predict", machine) as folder, folders.fresh(folder, machine):
        if machine.rank == 0:
            folders.write_json(folder / "settings.json", {"command": args.command})
        yield Job(videos, settings, recipe, machine, folder, ensemble, names, {}, None)


def choose_model(args: Namespace, videos: Splits, parent: dict | None) -> tuple[str, dict, dict]:
    """The model's name, the flags with those that the name stands for, and its other settings."""
    if parent:
        check_kept(args.given, [parent["settings"]], "dropout", "prior_bias", "crop", "stride")
        return "fine-tuned", args.given, parent["settings"] | {"prior_bias": True}
    means_only = args.given.get("encoder") == "mlp" or videos.train.shards[0].level == "video-level"
    name = args.model or ("mlp" if means_only else "attention")
    return name, models.MODELS[name] | args.given, {"inputs": videos.train.inputs()}


def announce(videos: Splits, folder: Path, finished: bool) -> None:
    counts = [f"{len(v):,} {k} ({len(v.shards):,} shards)" for k, v in videos._asdict().items()]
    say(f"videos: {', '.join(counts)}")
    if not videos.validate:
        say("there is nothing to validate on, so no GAP will come; --validate names such shards")
    if finished:
        say(f"{folder} is finished, so this trains nothing; to train further, use --init {folder}")


def check_kept(given: dict[str, Any], runs: list[dict[str, Any]], *may_change: str) -> None:
    """A flag must agree with the settings of one of the runs."""
    for name in (runs[0].keys() & given.keys()) - {"classes", *may_change}:
        if all(settings[name] != given[name] for settings in runs):
            cause = f"this cannot change a run's {name} to {given[name]}"
            raise InputError(f"{cause}: it has {name} {runs[0][name]}; drop the flag")


def check_crops(given: dict[str, Any], settings: models.Settings) -> None:
    if "stride" in given and not settings.crop:
        raise InputError("--stride needs a model that crops; choose one, or add --crop to an LSTM")
    if given.get("train_crops", 1) > settings.crop_stride:
        raise InputError("--train-crops needs a model that crops, with at least that --stride")
