"""train.py's command line. Every field of `models.Settings` and of `Recipe` is a flag."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

import models
import yt8m


@dataclass(frozen=True)
class Recipe:
    """How to train. `choose_recipe` gives the first three."""

    epochs: int
    lr: float
    weight_decay: float
    batch_size: int = 128
    schedule: Literal["linear", "staircase"] = "linear"
    clip: float = 1.0
    head_l2: float = 0.0
    train_crops: int = 1
    train_on_validation: bool = False
    seed: int = 0


def choose_recipe(args: argparse.Namespace, videos: int) -> tuple[Recipe, float]:
    """The recipe and the dropout: the flags, and for the rest what suits that many videos.

    The authors train five epochs at a rate of 0.001, with no dropout or weight decay. So do we,
    nearly, on their five million videos. Fewer need more passes, and more passes need restraint.
    """
    small = min(1, (10_000 / videos) ** 0.5)  # 1 up to 10,000 videos, 0.1 at a million
    crops = args.train_crops or Recipe.train_crops
    epochs = args.epochs or math.ceil(max(5, 40 * small) / crops)
    lr = args.lr or 1e-3 * (1 + small)
    steps = max(1000, epochs * crops * videos / (args.batch_size or Recipe.batch_size))
    restraint = min(1, max(0, (epochs * crops - 5) / 35))  # none up to 5 passes, all from 40 on
    # Decay shrinks the weights in step with decay * lr * steps, so we fix that product. A run
    # under 1,000 steps counts as 1,000, or each of its steps would wipe out too much.
    decay = 0 if args.init else 6 * restraint / (lr * steps)
    chosen: dict[str, Any] = {"epochs": epochs, "lr": lr, "weight_decay": decay}
    dropout = 0.3 * restraint if args.dropout is None else args.dropout
    return Recipe(**chosen | given(args, Recipe)), dropout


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
    "inputs": ("the features that the model sees", None),
    "crop": ("keep one frame in five (Section 4.2)", None),
    "bidirectional": ("read the frames both ways", None),
    "layer_norm": ("layer normalisation inside the cell", None),
    "pooling": ("the last output, three (Figure 2), or three with learnt weights", None),
    "late_fusion": ("an LSTM for each modality, under one LSTM", None),
    "head": ("logistic (default), or a mixture of two experts", None),
    "normalize": ("frames to mean square 1 (default), or to length 1 as the authors do", None),
    "prior_bias": ("start the output bias at the odds of a label (on)", None),
    "dropout": ("on the input and the descriptor; default: by epochs", number(float, 0, 0.95)),
    "epochs": ("default: by data size", number(int, 1, 100_000)),
    "weight_decay": ("decoupled; default: by the run's length", number(float, 0, 1000)),
    "batch_size": ("videos in a step, for each process (128)", number(int, 1, 65_536)),
    "lr": ("the highest learning rate; default: by data size", number(float, 1e-12, math.inf)),
    "schedule": ("up, then down to 0 (default), or the authors' x 0.95 every 4M videos", None),
    "clip": ("the gradient's greatest norm (1)", number(float, 1e-6, math.inf)),
    "head_l2": ("L2 penalty on the head (0; the authors: 1e-8)", number(float, 0, 1)),
    "train_crops": ("crops to train on from each video read (1)", number(int, 1, 5)),
    "train_on_validation": ("train on the validation shards too, but for their last tenth", None),
    "seed": ("(0)", number(int, 0, 2**31)),
}


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train, validate, ensemble and submit on YouTube-8M (Zou et al., 2017).",
        allow_abbrev=False,
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", nargs="+", action="extend", metavar="PATH", help="the shards")
    source.add_argument("--demo", action="store_true", help="a small model on synthetic data")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--model", choices=models.MODELS, help="default: attention, or mlp on video-level shards")
    start("--init", type=Path, metavar="RUN", help="fine-tune this run; --classes gives a new head")
    start("--predict", type=Path, nargs="+", metavar="RUN", help="do not train: average these runs")
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="default: named after the settings, under runs/")
    add("--crops", type=number(int, 1, 5), default=5, help="crops to average in the CSV files (5)")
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
    return parser.parse_args(argv)


def given(args: argparse.Namespace, table: type) -> dict[str, Any]:
    """The fields of a dataclass that were set on the command line."""
    values = {field.name: getattr(args, field.name) for field in fields(table)}
    return {name: value for name, value in values.items() if value is not None}
