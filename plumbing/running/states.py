"""Saving and restoring what the loop hands over, as types that load without running code."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from plumbing.terminal import say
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


def of_all(model: nn.Module, kept: dict[str, Any]) -> dict[str, Any]:
    states = {name: plain(state_of(thing, model), name) for name, thing in kept.items()}
    pending = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    return {"kept": states, "gradients": plain(pending, "the model")}


def state_of(thing: Any, model: nn.Module) -> Any:
    state = thing if isinstance(thing, dict) else thing.state_dict()
    if isinstance(thing, Optimizer):  # by the weights' names, since an edit may reorder them
        known = {weight: name for name, weight in model.named_parameters()}
        trained = [*group["params"] for group in thing.param_groups]
        names = {n: known.get(weight, f"#{n}") for n, weight in enumerate(trained)}
        state["state"] = {names.get(n, n): moments for n, moments in state["state"].items()}
        for group in state["param_groups"]:
            group["params"] = [names[n] for n in group["params"]]
    return state


def load_all(saved: dict[str, Any], model: nn.Module, kept: dict[str, Any]) -> None:
    model.load_state_dict(saved["weights"])
    for name, gradient in saved["gradients"].items():
        model.get_parameter(name).grad = gradient.to(model.get_parameter(name).device)
    # Optimisers come first: a schedule sets its optimiser's rate, which loading that would undo.
    for name, thing in sorted(kept.items(), key=lambda item: not isinstance(item[1], Optimizer)):
        if (state := saved["kept"].get(name)) is None:
            say(f"{saved['path']}: this run had no {name}, which starts afresh")
        elif isinstance(thing, Optimizer):  # a group with the same weights keeps its settings
            stored = {tuple(group["params"]): group for group in state["param_groups"]}
            groups = state_of(thing, model)["param_groups"]
            groups = [group | stored.get(tuple(group["params"]), {}) for group in groups]
            thing.load_state_dict(state | {"param_groups": groups})  # names serve as its numbers
        elif isinstance(thing, LambdaLR):  # a function of the step, which may have been edited
            LambdaLR.__init__(thing, thing.optimizer, thing.lr_lambdas, state["last_epoch"] - 1)
            thing._step_count += state["last_epoch"]  # or it may warn of a first step
        elif isinstance(thing, dict):
            thing.update(state)
        elif state:  # a scaler that was idle has none
            thing.load_state_dict(state)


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
