"""Weights are used only with code that computes what they were trained for."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import models
from plumbing.running import checkpoints
from plumbing.running.checkpoints import Saved
from plumbing.running.flags import fields_of
from plumbing.running.machine import Machine
from yt8m import AUDIO, RGB, InputError

# The probe: four made-up videos, whose outputs show whether weights still fit the model's code.
NOISE = bytearray(hashlib.shake_128(b"yt8m").digest(4 * 11 * (RGB + AUDIO)))
FRAMES = torch.frombuffer(NOISE, dtype=torch.uint8).view(4, 11, -1)
LENGTHS = torch.tensor([11, 7, 2, 1])


def restore(saved: Saved) -> models.Model:
    fix = "undo the change to models.py, or train a new run"
    try:
        model = rebuild(saved["settings"], saved["weights"])
    except InputError as error:
        raise InputError(f"{saved['path']}: no longer fits the model ({error}); {fix}") from None
    if saved["probe"] and not same_outputs(saved["probe"], probe(model)):
        raise InputError(f"{saved['path']}: its model now computes something else; {fix}")
    # For `predict_shards`:
    vars(model).update(vocabulary=checkpoints.vocabulary_of(saved), seen=checkpoints.seen_by(saved))
    return model


def rebuild(settings: dict[str, Any], weights: dict[str, Tensor]) -> models.Model:
    """On the CPU. A setting that is newer than the weights takes its default."""
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        model = models.Model(models.Settings(**fields_of(models.Settings, settings)))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(" ".join(str(error).split())[:200]) from None
    return model.eval()


def saved_copy(model: models.Model) -> models.Model:
    try:
        return rebuild(asdict(model.settings), model.state_dict())
    except InputError as error:
        fix = "make every layer in models.Model.__init__, from its settings"
        raise InputError(f"the model could not be loaded again ({error}); {fix}") from None


def unwrap(model: nn.Module) -> models.Model:
    """The model inside PyTorch's wrappers, which compute what it does."""
    if isinstance(model, AveragedModel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    model = getattr(model, "_orig_mod", model)  # torch.compile's
    if not isinstance(model, models.Model):
        raise InputError(f"a run saves a models.Model, not {type(model).__name__}; edit that class")
    return model


def to_device(model: models.Model, machine: Machine) -> models.Model:
    on_the_cpu = probe(model)
    check_agreement(on_the_cpu, model.to(machine.device))
    return model


def check_agreement(saved: list[Tensor], model: models.Model) -> None:
    """Whether the model computes what its saved copy does."""
    if not all(output.isfinite().all() for output in saved):
        raise InputError("the model's output is not finite; see that it reads no padding")
    if not same_outputs(saved, now := probe(model)):
        raise InputError(
            f"the model on {model.gain.device} and its saved copy on the CPU disagree; keep all "
            "that is random in parameters or saved buffers, and after a change to the LSTM's "
            "cell, take the cuDNN shortcut out of LSTM.forward"
        )
    if not same_outputs(now, probe(model, order=[3, 1, 0, 2])):
        raise InputError(
            "a video's output changes with its place in the batch; packed frames are sorted by "
            "length, so take a video's outputs from packing.restore_padding"
        )


def probe(model: models.Model, order: Sequence[int] = range(4)) -> list[Tensor]:
    """The descriptors and logits of the made-up videos, in float32."""
    frames, lengths = FRAMES[[*order]].to(model.gain.device), LENGTHS[[*order]]
    with evaluating(model), models.in_float32(frames):
        outputs = model.describe(frames, lengths), model(frames, lengths)
    return [output.cpu()[torch.tensor(order).argsort()] for output in outputs]


def same_outputs(then: list[Tensor], now: list[Tensor]) -> bool:
    """Within a hundredth for each video: above rounding on any machine, below a real change."""
    for old, new in zip(then, now, strict=True):
        if old.shape != new.shape:
            return False
        if not ((old - new).norm(dim=1) <= 0.01 * old.norm(dim=1) + 1e-4).all():
            return False
    return True


@contextmanager
def evaluating(model: models.Model) -> Iterator[None]:
    """No dropout and no gradients, for a while."""
    with torch.no_grad(), ExitStack() as afterwards:
        for module in model.modules():
            afterwards.callback(setattr, module, "training", module.training)
        model.eval()
        yield
