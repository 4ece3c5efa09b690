"""The command lines. Each field of the dataclasses that train.py hands over becomes a flag."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from plumbing.terminal import Parser
from yt8m import MAX_CLASSES

PATHS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "PATH"}


def parse(argv: list[str], models: Iterable[str], tables: list[type]) -> argparse.Namespace:
    """The result's `given` has the fields that were set, and `told` the shards of each split."""
    parser = Parser(
        description="Train, validate, ensemble and submit on YouTube-8M (Zou et al., 2017).",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--data", **PATHS, help="shards, folders or globs, whose names give their splits")
    for split in "train", "validate", "test":
        add(f"--{split}", **PATHS, help=f"shards to {split} on, whatever their names")
    add("--demo", action="store_true", help="a small model on synthetic data")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--model", choices=models, help="default: attention, or mlp on video-level shards")
    start("--init", type=Path, metavar="RUN", help="fine-tune it; other --classes get a new head")
    start("--predict", type=Path, nargs="+", metavar="RUN", help="do not train: average these runs")
    add("--authors", action="store_true", help="the authors' recipe; other flags override it")
    add("--out", type=Path, metavar="DIR", help="default: under runs/, by flags, data and code")
    add("--crops", type=Count(1, 300), help="crops to average in the CSV files (all)")
    add("--names", type=Path, metavar="FILE", help="label names, to show topics by name")
    add("--device", type=device, help="cpu, cuda or cuda:N; default: cuda if there is one")
    add("--workers", type=Count(0, 256), help="reading processes (up to 8 for a GPU, else 0)")
    add("--float32", action="store_true", help="no mixed precision")
    for table in tables:
        add_fields(parser.add_argument_group(table.__name__.lower()), table)

    args = parser.parse_args(argv)
    args.told = {"train": args.train, "validate": args.validate, "test": args.test}
    if args.demo == any([args.data, *args.told.values()]):
        parser.error("give either shards, with --data PATH, or --demo")
    names = [field.name for table in tables for field in fields(table)]
    args.given = {name: vars(args)[name] for name in names if vars(args)[name] is not None}
    return args


def add_fields(group: Any, table: type) -> None:
    for field in fields(table):
        help = field.metadata.get("help", "")
        if field.type is not bool and field.default is not MISSING and "default" not in help:
            help += f" ({field.default})"
        options = get_args(field.type) or [field.type]  # the first of `float | None` is its type
        if options[0] is bool:
            kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.type) is Literal:
            kind = {"type": type(options[0]), "choices": options}
        else:
            kind = {"type": options[0], "metavar": "NAME" if options[0] is str else "N"}
        group.add_argument(
            "--" + field.name.replace("_", "-"), help=help.replace("%", "%%"), **kind
        )


def fields_of(table: type, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that are fields of this dataclass."""
    return {field.name: values[field.name] for field in fields(table) if field.name in values}


def parse_scoring(argv: list[str] | None) -> argparse.Namespace:
    """gap.py's."""
    parser = Parser(description="Score a Kaggle submission against its shards.")
    add = parser.add_argument
    add("file", metavar="FILE.csv")
    add("--data", **PATHS, help="labelled shards, whose names give their splits")
    add("--validate", **PATHS, help="shards to score against, whatever their names")
    add("--train", **PATHS, help="shards whose videos are left out")
    add("--classes", type=Count(1, MAX_CLASSES), help="of the model; default: the release's")
    args = parser.parse_args(argv)
    if not args.data + args.validate:
        parser.error("give labelled shards, with --data PATH")
    args.told = {"train": args.train, "validate": args.validate}
    return args


class Count:
    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def __call__(self, text: str) -> int:
        if not (text.isdecimal() and self.low <= int(text) <= self.high):
            raise argparse.ArgumentTypeError(f"give a number from {self.low} to {self.high}")
        return int(text)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", text):
        raise argparse.ArgumentTypeError(f"{text} is not cpu, cuda or cuda:N")
    return text
