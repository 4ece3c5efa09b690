"""Weights are used only with code that computes what they were trained for."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

import models
from plumbing.running import flags, states
from yt8m import AUDIO, RGB, InputError

# The probe: four made-up videos, whose outputs show whether weights still fit the model's code.
NOISE = bytearray(hashlib.shake_128(b"yt8m").digest(4 * 11 * (RGB + AUDIO)))
FRAMES = torch.frombuffer(NOISE, dtype=torch.uint8).view(4, 11, -1)
LENGTHS = torch.tensor([11, 7, 2, 1])
CUDNN = "after a change to the LSTM's cell, take the cuDNN shortcut out of LSTM.forward"
EDITED = f"undo the change to models.py, or train a new run. On a GPU, {CUDNN}"
UNSAVED = (
    "make every layer in models.Model.__init__, from job.settings; keep all that is random in "
    f"parameters or saved buffers; and {CUDNN}"
)
NOT_FINITE = (
    "is not finite; any earlier checkpoint is kept. "
    "Lower --lr or, if you changed the model, see that it reads no padding"
)


def snapshot(model: models.Model, settings: dict) -> dict:
    """The model's part of a checkpoint. It is probed on the CPU, as a later command loads it."""
    weights = states.plain(model.state_dict(), "the model")
    outputs = probe(restore({"settings": settings, "weights": weights}, fix=UNSAVED))
    if not all(output.isfinite().all() for output in outputs):
        raise InputError(f"the model's output {NOT_FINITE}")
    return {"weights": weights, "probe": outputs}


def check_saves(model: models.Model, saved: dict) -> None:
    if not same_outputs(saved["probe"], probe(model)):
        raise InputError(f"the model and its saved copy on the CPU disagree; {UNSAVED}")
    if not same_outputs(saved["probe"], probe(model, order=[3, 1, 0, 2])):
        raise InputError(
            "a video's output changes with its place in the batch; packed frames are sorted by "
            "length, so take a video's outputs from packing.restore_padding"
        )


def restore(saved: dict, device: torch.device | str = "cpu", fix: str = EDITED) -> models.Model:
    """A setting that is newer than the weights takes its default."""
    run = saved.get("path", "this run")
    settings = models.Settings(**flags.fields_of(models.Settings, saved["settings"]))
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        model = models.Model(settings).eval()
    try:
        model.load_state_dict(saved["weights"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{run}: the saved weights do not fit ({cause}); {fix}") from None
    # On the CPU too, since cuDNN alone would not show an edit to the cell.
    for place in dict.fromkeys(["cpu", str(device)]):
        model.to(place)
        if saved.get("probe") and not same_outputs(saved["probe"], probe(model)):
            raise InputError(f"{run}: its model now computes something else; {fix}")
    return model


def unwrap(model: object) -> models.Model:
    """The model inside PyTorch's wrappers, which compute what it does."""
    if isinstance(model, torch.optim.swa_utils.AveragedModel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    model = getattr(model, "_orig_mod", model)  # torch.compile's
    if not isinstance(model, models.Model):
        fix = "give train.load_model(RUN) for a run's folder, or put your layers in models.Model"
        raise InputError(f"a {type(model).__name__} is not a model; {fix}")
    return model


def probe(model: models.Model, order: Sequence[int] = range(4)) -> list[Tensor]:
    """The descriptors and logits of the made-up videos, in float32."""
    frames, lengths = FRAMES[[*order]].to(model.gain.device), LENGTHS[[*order]]
    with evaluating(model), models.in_float32(frames):
        outputs = model.describe(frames, lengths), model(frames, lengths)
    return [output.cpu()[torch.tensor(order).argsort()] for output in outputs]


def same_outputs(then: list[Tensor], now: list[Tensor]) -> bool:
    """Within a hundredth for each video: above rounding on any machine, below a real change."""
    return all(
        old.shape == new.shape and ((old - new).norm(dim=1) <= 0.01 * old.norm(dim=1) + 1e-4).all()
        for old, new in zip(then, now, strict=True)
    )


@contextmanager
def evaluating(model: models.Model) -> Iterator[None]:
    """No dropout and no gradients, for a while."""
    with torch.no_grad(), ExitStack() as afterwards:
        for module in model.modules():
            afterwards.callback(setattr, module, "training", module.training)
        model.eval()
        yield
