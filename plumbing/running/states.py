"""Saving and restoring what the loop hands over, as types that load without running code."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from yt8m import InputError


def by_name(things: Iterable[Any]) -> dict[str, Any]:
    """Each under its class's name, so that an edit may add one or change their order."""
    named = {}
    for thing in things:
        name = type(thing).__name__
        if not (isinstance(thing, dict) or hasattr(thing, "load_state_dict")):
            raise InputError(f"a run cannot keep a {name}; put it in a dict, and keep that")
        while name in named:
            name += "'"
        named[name] = thing
    return named


def state_of(thing: Any, model: nn.Module) -> Any:
    state = thing if isinstance(thing, dict) else thing.state_dict()
    if isinstance(thing, Optimizer):  # by the weights' names, since an edit may reorder them
        names = names_in(thing, model)
        groups = [g | {"params": [names[n] for n in g["params"]]} for g in state["param_groups"]]
        state = {"state": {names[n]: s for n, s in state["state"].items()}, "param_groups": groups}
    return plain(state, type(thing).__name__)


def load(thing: Any, state: Any, model: nn.Module) -> None:
    if isinstance(thing, Optimizer):
        names, groups = names_in(thing, model), thing.state_dict()["param_groups"]
        stored = {tuple(group["params"]): group for group in state["param_groups"]}
        for group in groups:
            then = stored.get(tuple(names[n] for n in group["params"]), {})
            group |= then | {"params": group["params"]}
        moments = {
            n: state["state"][name] for n, name in enumerate(names) if name in state["state"]
        }
        thing.load_state_dict({"state": moments, "param_groups": groups})
    elif isinstance(thing, LambdaLR):  # a function of the step, which may have been edited
        LambdaLR.__init__(thing, thing.optimizer, thing.lr_lambdas, state["last_epoch"] - 1)
        thing._step_count += state["last_epoch"]  # or it may warn of a first step
    elif isinstance(thing, dict):
        thing.update(state)
    elif state:  # a scaler that was idle has none
        thing.load_state_dict(state)


def names_in(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {weight: name for name, weight in model.named_parameters()}
    trained = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [names.get(weight, f"#{n}") for n, weight in enumerate(trained)]


def plain(value: Any, owner: str) -> Any:
    """With its tensors on the CPU, and numpy's numbers as Python's."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        items = {plain(key, owner): plain(item, owner) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if type(value) in (list, tuple):
        return type(value)(plain(item, owner) for item in value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(
        f"{owner} holds a {type(value).__name__}, and loading that could run code; "
        "keep only tensors, numbers, text, lists and dicts in it"
    )
