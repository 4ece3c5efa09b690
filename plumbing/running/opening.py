"""From flags to a job. All that can be refused is refused here, before any training."""

import shlex
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import data
import models
from plumbing.reading import classes, shards, splits, tables
from plumbing.reading.index import Index
from plumbing.reading.splits import Splits
from plumbing.reading.workers import Loader
from plumbing.running import checkpoints, code, flags, folders, weights
from plumbing.running.checkpoints import NAME, Saved
from plumbing.running.flags import fields_of
from plumbing.running.job import Job
from plumbing.running.machine import IS_COMMAND, Machine
from plumbing.running.runs import Run
from plumbing.terminal import clean_exit, say
from yt8m import InputError


class Script(NamedTuple):
    """What train.py decides before a job can open."""

    file: str
    recipe: type  # its dataclass
    authors: dict[str, Any]
    choose_recipe: Callable[..., tuple[Any, models.Settings]]
    train_on_validation: Callable[[shards.Files], shards.Files]


@contextmanager
def as_command() -> Iterator[None]:
    with clean_exit(), ExitStack() as end:
        end.callback(IS_COMMAND.reset, IS_COMMAND.set(True))
        yield


@contextmanager
def job(argv: Iterable[object], script: Script) -> Iterator[Job]:
    args = flags.parse(argv, script.recipe)
    args.command = shlex.join(["python", "train.py", *args.words])
    args.code = None if args.predict else code.digest_of(script.file)  # before indexing takes hours
    implied = dict(script.authors) if args.authors else {}
    if args.demo:
        implied |= {"classes": data.SYNTHETIC_CLASSES, "hidden": 64}
    if args.init or args.predict:  # a run keeps its width
        implied.pop("hidden", None)
    args.given = implied | args.given
    with Machine(args.options).working() as machine, ExitStack() as end:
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

    name, given, settings = choose_model(args, videos.train, vocabulary.size, parent)
    size = len(videos.train)
    recipe, settings = script.choose_recipe(given, settings, size, machine.world, bool(parent))
    check_crops(args.given, settings)
    splits.check_readable(videos, settings)

    float32 = args.options.float32
    about = checkpoints.begin(settings, recipe, videos.train, vocabulary, parent, float32)
    about |= {"flags": [*given], "command": args.command, "code": args.code}
    begun = args.out and (args.out / NAME).exists()  # then it must keep its shards as they are
    if parent and theirs and not begun:  # check the ids
        splits.trained_on(videos.train, checkpoints.seen_by(parent), own=not theirs.release)
    videos = splits.without_seen(videos, checkpoints.seen_by(about), own=not vocabulary.release)
    mark = folders.Mark(checkpoints.digest_of_run(about), args.code, IS_COMMAND.get())
    with folders.taken(args.out, name, machine, mark) as folder, ExitStack() as end:
        saved, trained = {}, []
        if (folder / NAME).exists():
            saved = checkpoints.read(folder)
            checkpoints.check_same(saved, about, videos.train, parent)
            about |= {key: about[key] | saved[key] for key in ("settings", "recipe")}
            model = weights.restore(saved)
            settings = model.settings
            recipe = script.recipe(**fields_of(script.recipe, about["recipe"]))
            trained = [weights.to_device(model, machine)] if saved["finished"] else []
        if machine.rank == 0:
            (folder / mark.name).write_text(args.code if mark.by_command and not args.out else "")
        end.enter_context(folders.fresh(folder, machine))
        run = Run(folder, about, saved, training_loader(videos, settings, recipe, machine), machine)
        announce(videos, folder, finished=bool(trained))
        try:
            yield Job(videos, settings, recipe, machine, folder, trained, names, inherited, run)
        except BaseException as fault:
            if type(fault) is not KeyboardInterrupt:  # that one, unlike Stop, may have cut a step
                with machine.deferring_signals():
                    run.save()
            if isinstance(fault, KeyboardInterrupt):
                again = "run the same command again" if mark.by_command else f"add --out {folder}"
                raise KeyboardInterrupt(f"interrupted; to continue, {again}") from None
            raise


@contextmanager
def predicting(args: Namespace, script: Script, videos: Splits, machine: Machine) -> Iterator[Job]:
    ensemble, recipes, vocabularies = [], [], {}
    for run in args.predict:
        saved = checkpoints.read(run)
        model = weights.restore(saved)
        splits.check_readable(videos, model.settings)
        vocabularies[run] = checkpoints.vocabulary_of(saved, videos.validate)
        seen, own = checkpoints.seen_by(saved), not vocabularies[run].release
        videos = splits.without_seen(videos, seen, own, needed=not videos.test)
        if not saved["finished"]:
            say(f"{run} has not finished training")
        ensemble.append(weights.to_device(model, machine))
        recipes.append(script.recipe(**fields_of(script.recipe, saved["recipe"])))
    check_used(args.given, ensemble)
    vocabulary = classes.for_prediction(videos, args.given.get("classes"), vocabularies)
    names = tables.read_names(args.names, vocabulary) if args.names else []
    batch_size = args.given.get("batch_size", min(recipe.batch_size for recipe in recipes))
    settings, recipe = ensemble[0].settings, replace(recipes[0], batch_size=batch_size)

    if args.out and (args.out / NAME).exists():
        raise InputError(f"{args.out} holds a run, and its own scores; use another --out")
    with folders.taken(args.out, "predict", machine) as folder, folders.fresh(folder, machine):
        if machine.rank == 0:
            folders.write_json(folder / "settings.json", {"command": args.command})
        yield Job(videos, settings, recipe, machine, folder, ensemble, names)


def choose_model(
    args: Namespace, videos: Index, size: int, parent: Saved | None
) -> tuple[str, dict[str, Any], models.Settings]:
    """The model's name, the flags with those that the name stands for, and its settings."""
    if parent:
        name, given = "fine-tuned", args.given
        base = fields_of(models.Settings, parent["settings"]) | {"prior_bias": True}
        check_kept(args.init, base, given)
    else:
        means_only = args.given.get("encoder") == "mlp" or videos.shards[0].level == "video-level"
        name = args.model or ("mlp" if means_only else "attention")
        base, given = {"inputs": videos.inputs()}, models.MODELS[name] | args.given
    settings: dict[str, Any] = base | fields_of(models.Settings, given) | {"classes": size}
    return name, given, models.Settings(**settings)


def training_loader(
    videos: Splits, settings: models.Settings, recipe: Any, machine: Machine
) -> Loader:
    stride, crops = settings.crop_stride, recipe.train_crops
    cropped = data.Videos(videos.train, settings.classes, stride, crops, training=True)
    place = machine.workers, machine.cuda, machine.rank, machine.world
    return Loader(cropped, recipe.batch_size, *place, seeded=True)


def announce(videos: Splits, folder: Path, finished: bool) -> None:
    counts = [f"{len(v):,} {k} ({len(v.shards):,} shards)" for k, v in videos._asdict().items()]
    say(f"videos: {', '.join(counts)}")
    if not videos.validate:
        say("there is nothing to validate on, so no GAP will come; --validate names such shards")
    if finished:
        say(f"{folder} is finished, so this trains nothing; to train further, use --init {folder}")


def check_kept(run: Path, settings: dict[str, Any], given: dict[str, Any]) -> None:
    may_change = {"classes", "dropout", "prior_bias", "crop", "stride"}
    for name in (settings.keys() & given.keys()) - may_change:
        if given[name] != settings[name]:
            cause = f"{run} has {name} {settings[name]}, which --init keeps"
            raise InputError(f"{cause}; drop the flag that asks for {given[name]}")


def check_used(given: dict[str, Any], ensemble: list[models.Model]) -> None:
    for name, value in fields_of(models.Settings, given).items():
        if name != "classes" and all(getattr(m.settings, name) != value for m in ensemble):
            raise InputError(f"--predict cannot change a run's {name} to {value}; drop the flag")


def check_crops(given: dict[str, Any], settings: models.Settings) -> None:
    if "stride" in given and not settings.crop:
        raise InputError("--stride needs a model that crops; choose one, or add --crop to an LSTM")
    if given.get("train_crops", 1) > settings.crop_stride:
        raise InputError("--train-crops needs a model that crops, with at least that --stride")
