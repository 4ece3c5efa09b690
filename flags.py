"""train.py's command line. Every field of `models.Settings` and of `Recipe` is a flag."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

import models
import yt8m
from plumbing import Parser

SPLITS = "train", "validate", "test"


@dataclass(frozen=True)
class Recipe:
    """How to train. `choose_recipe` gives the first five."""

    epochs: int
    batch_size: int
    lr: float
    head_rate: float
    weight_decay: float
    schedule: Literal["linear", "staircase"] = "linear"
    clip: float = 1.0
    head_l2: float = 0.0
    train_crops: int = 1
    train_on_validation: bool = False
    seed: int = 0


# The flags whose defaults depend on the data, the number of processes or our version.
CHOSEN = ["epochs", "batch_size", "lr", "head_rate", "weight_decay", "dropout"]
CHOSEN += ["inputs", "prior_bias", "tuned_start"]
# Passes, dropout and decay * lr * steps. Audio alone, a ninth of a frame, needs less restraint.
USUAL = {"mlp": (20, 0.3, 4.5), "lstm": (12, 0.4, 3)}
USUAL_ON_AUDIO = {"mlp": (16, 0.3, 3), "lstm": (12, 0.1, 1)}


def choose_recipe(
    args: argparse.Namespace, settings: models.Settings, videos: int, processes: int = 1
) -> tuple[Recipe, models.Settings]:
    """The recipe and the settings: the flags, and for the rest what suits this model and data.

    The authors train 1024 units for five epochs at a rate of 0.001, with no dropout or weight
    decay. So do we, nearly, on their five million videos. Fewer videos need more passes, more
    passes need restraint, and fewer units can take a higher rate.
    """
    usual = USUAL_ON_AUDIO if settings.inputs == "audio" else USUAL
    usual_passes, usual_dropout, usual_decay = usual[settings.encoder]
    authors = args.schedule == "staircase"  # their optimiser has one rate, and batches of 128
    small = min(1, (40_000 / videos) ** 0.25)  # 1 up to 40,000 videos, 0.3 at five million
    narrow = min(4, (1024 / settings.hidden) ** 0.5)  # 2 at 256 units, 4 at 64
    crops = args.train_crops or Recipe.train_crops

    batch_size = args.batch_size or (128 if authors else min(128, max(8, videos // 40)))
    steps_in_a_pass = videos / (batch_size * processes)
    passes = max(5, usual_passes * small, min(40, 400 / steps_in_a_pass))  # 400 steps, if it can
    epochs = args.epochs or math.ceil(passes / crops)
    lr = args.lr or 2e-3 * max(0.5, small) * (1 if args.init else narrow)

    restraint = min(1, max(0, (epochs * crops - 5) / (usual_passes - 5)))  # none up to 5 passes
    # Decay shrinks the weights in step with decay * lr * steps, so we fix that product. A run
    # under 400 steps counts as 400, or each of its steps would wipe out too much.
    steps = max(400, epochs * crops * steps_in_a_pass)
    decay = 0 if args.init else usual_decay * restraint / (lr * steps)
    # Given the steps, the MLP on pictures does better if it finds the labels' odds by itself.
    prior_bias = settings.encoder == "lstm" or usual is USUAL_ON_AUDIO or steps < 700
    settings = replace(settings, dropout=usual_dropout * restraint, prior_bias=prior_bias)
    recipe = Recipe(epochs, batch_size, lr, 1 if authors else narrow, weight_decay=decay)
    return replace(recipe, **given(args, Recipe)), replace(settings, **given(args, models.Settings))


def number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return value

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d\d?)?", text):
        raise argparse.ArgumentTypeError(f"{text} is not cpu, cuda or cuda:N")
    return text


FIELDS = {  # name: (help, the type of a number)
    "classes": ("default: those of --init, else the release's", number(int, 1, yt8m.MAX_CLASSES)),
    "encoder": ("an LSTM on the frames, or an MLP on their mean", None),
    "hidden": ("units in a layer (1024); scales late fusion's widths", number(int, 1, 8192)),
    "layers": ("LSTM layers (2), or the MLP's hidden layers (1)", number(int, 1, 16)),
    "inputs": ("the features that the model sees; default: what the shards have", None),
    "crop": ("keep one frame in --stride (Section 4.2)", None),
    "stride": ("of the crop (5)", number(int, 1, 300)),
    "bidirectional": ("read the frames both ways", None),
    "layer_norm": ("layer normalisation inside the cell", None),
    "pooling": ("the last output, three (Figure 2), or three with learnt weights", None),
    "points": ("outputs to pool (3; the last output is the case of 1)", number(int, 1, 300)),
    "late_fusion": ("an LSTM for each modality, under one LSTM", None),
    "head": ("logistic (default), or a mixture of two experts", None),
    "normalize": ("frames to mean square 1 (default), or to length 1 as the authors do", None),
    "prior_bias": ("start each output bias at its label's odds; default: by model", None),
    "tuned_start": ("start the LSTM's gates as running means (on, for scaled frames)", None),
    "dropout": ("on the input, and the MLP's output; default: by epochs", number(float, 0, 0.95)),
    "epochs": ("default: by data size", number(int, 1, 100_000)),
    "weight_decay": ("decoupled; default: by the run's length", number(float, 0, 1000)),
    "batch_size": ("videos in a step, for each process (up to 128)", number(int, 1, 65_536)),
    "lr": ("the highest rate; default: by data size and width", number(float, 1e-12, math.inf)),
    "head_rate": ("the head's rate over --lr; default: by width", number(float, 1e-6, 1000)),
    "schedule": ("up, then down to 0 (default), or the authors' x 0.95 every 4M videos", None),
    "clip": ("the gradient's greatest norm (1)", number(float, 1e-6, math.inf)),
    "head_l2": ("L2 penalty on the head (0; the authors: 1e-8)", number(float, 0, 1)),
    "train_crops": ("crops to train on from each video read (1)", number(int, 1, 300)),
    "train_on_validation": ("train on the validation shards too, but for their last tenth", None),
    "seed": ("(0)", number(int, 0, 2**31)),
}


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(
        description="Train, validate, ensemble and submit on YouTube-8M (Zou et al., 2017).",
        allow_abbrev=False,
    )
    add = parser.add_argument
    paths: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "PATH"}
    add("--data", **paths, help="shards, folders or globs, whose names give their splits")
    for split in SPLITS:
        add(f"--{split}", **paths, help=f"shards to {split} on, whatever their names")
    add("--demo", action="store_true", help="a small model on synthetic data")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--model", choices=models.MODELS, help="default: attention, or mlp on video-level shards")
    start("--init", type=Path, metavar="RUN", help="fine-tune this run; --classes gives a new head")
    start("--predict", type=Path, nargs="+", metavar="RUN", help="do not train: average these runs")
    add("--out", type=Path, metavar="DIR", help="default: named after the settings, under runs/")
    add("--crops", type=number(int, 1, 300), help="crops to average in the CSV files (all)")
    add("--names", type=Path, metavar="FILE", help="label names, to show topics by name")
    add("--device", type=device, help="cpu, cuda or cuda:N; default: cuda if there is one")
    add("--workers", type=number(int, 0, 256), help="reading processes (up to 8 for a GPU, else 0)")
    add("--float32", action="store_true", help="no mixed precision")
    for title, table in ("changes to the model", models.Settings), ("training", Recipe):
        add = parser.add_argument_group(title).add_argument
        for field in fields(table):
            flag, (text, kind) = "--" + field.name.replace("_", "-"), FIELDS[field.name]
            if field.type is bool:
                add(flag, action=argparse.BooleanOptionalAction, help=text)
            elif kind:
                add(flag, type=kind, metavar="N", help=text)
            else:
                add(flag, choices=get_args(field.type), help=text)
    args = parser.parse_args(argv)
    if args.demo == any([args.data, args.train, args.validate, args.test]):
        parser.error("give either shards, with --data PATH, or --demo")
    return args


def given(args: argparse.Namespace, table: type) -> dict[str, Any]:
    """The fields of a dataclass that were set on the command line."""
    values = {field.name: getattr(args, field.name) for field in fields(table)}
    return {name: value for name, value in values.items() if value is not None}
