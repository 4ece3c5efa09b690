"""The flags of train.py. Each field of a dataclass of settings becomes one."""

import argparse
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import models
from models import check_values, setting
from plumbing.terminal import Parser

PATHS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "PATH"}
BY_COMMAND = object()  # first among the flags, it says that nothing has run before `train.main`


@dataclass(frozen=True)
class Options:
    """How to compute, and how many crops to predict from."""

    crops: int | None = setting(None, "crops to average in the CSV files; default: all", 1, 300)
    device: str | None = setting(None, "cpu, cuda or cuda:N; default: cuda if there is one")
    workers: int | None = setting(None, "reading processes; default: up to 8 for a GPU", 0, 256)
    float32: bool = setting(False, "no mixed precision")

    def __post_init__(self) -> None:
        check_values(Options, vars(self))


def parse(argv: tuple[Any, ...], recipe: type) -> argparse.Namespace:
    """The result's `given` has the settings that were set, and `told` the shards of each split."""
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
    start("--model", choices=models.MODELS, help="default: attention, or mlp on video-level shards")
    start("--init", type=path, metavar="RUN", help="fine-tune it; other --classes get a new head")
    start("--predict", type=path, nargs="+", metavar="RUN", help="do not train: average these runs")
    add("--authors", action="store_true", help="the authors' recipe; other flags override it")
    add("--out", type=path, metavar="DIR", help="default: the next of runs/MODEL-1, -2, ...")
    add("--names", type=path, metavar="FILE", help="label names, to show topics by name")
    add_fields(parser, Options)
    for table in models.Settings, recipe:
        add_fields(parser.add_argument_group(table.__name__.lower()), table)

    by_command = any(arg is BY_COMMAND for arg in argv)
    words = list[str]()
    for arg in argv[by_command:]:
        words += map(str, arg if isinstance(arg, Iterable) and not isinstance(arg, str) else [arg])
    args = parser.parse_args(words)
    args.command, args.by_command = shlex.join(["python", "train.py", *words]), by_command
    args.told = {"train": args.train, "validate": args.validate, "test": args.test}
    if args.demo == any([args.data, *args.told.values()]):
        parser.error("give either shards, with --data PATH, or --demo")
    if args.device and not re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", args.device):
        parser.error(f"--device {args.device} is not cpu, cuda or cuda:N")
    values = {name: value for name, value in vars(args).items() if value is not None}
    args.options = Options(**fields_of(Options, values))
    args.given = fields_of(models.Settings, values) | fields_of(recipe, values)
    check_values(models.Settings, args.given)
    check_values(recipe, args.given)
    return args


def fields_of(table: type, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values that are fields of this dataclass."""
    return {each.name: values[each.name] for each in fields(table) if each.name in values}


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
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, help=help.replace("%", "%%"), **kind)


def path(text: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(text))
