"""The YouTube-8M Kaggle Competition: Challenges and Methods (Zou et al., 2017), top to bottom.

    1. the recipe    2. training    3. the ensemble    4. our defaults    5. calls from Python

The models (Figures 1 and 2) are in models.py, the crop (Section 4.2) in data.py, GAP in gap.py.
Two helpers come from plumbing/, which you can skip. `job` is what the flags ask for: videos,
settings, a recipe and a device. `run` keeps the position, the log and the checkpoint.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import plumbing  # noqa: F401  before PyTorch, whose threads it sets up

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import data
import gap
import models
from models import send, setting
from plumbing.reading.shards import Files, Paths
from plumbing.running import calls, opening
from plumbing.running.flags import BY_COMMAND, Options, fields_of
from plumbing.running.job import Job
from plumbing.terminal import clean_exit
from yt8m import AnyPath, InputError, Video

# 1. The recipe.

AUTHORS = {  # from their code's branch kunxu. --authors selects it in place of our defaults
    "hidden": 1024,
    "epochs": 5,
    "batch_size": 128,
    "lr": 0.001,
    "schedule": "staircase",  # × 0.95 every 4M videos
    "clip": 1.0,
    "head_l2": 1e-8,
    # The rest switch off what we add for small datasets; docs/paper.md has every difference.
    "normalize": "l2",  # our default scales frames up, since tiny inputs learn slowly
    "prior_bias": False,  # our default starts at the labels' frequencies, which are slow to learn
    "head_rate": 1.0,  # our default is higher, since a narrow model's head has few weights
    "dropout": 0.0,  # our default is up to 0.4, since we make more passes over fewer videos
    "weight_decay": 0.0,  # and we have some, for the same reason
}


@dataclass(frozen=True)
class Recipe:
    """Each field is a flag: setting(default, help, low, high). `choose_recipe` fills MISSING."""

    epochs: int = setting(MISSING, "default: by the number of videos", 1, 100_000)
    batch_size: int = setting(MISSING, "for each process; default: 8 to 128 videos", 1, 65_536)
    lr: float = setting(MISSING, "at its highest; default: by videos, batch and width", 1e-12)
    head_rate: float = setting(MISSING, "the head's rate / --lr; default: 1 or more", 1e-6, 1000)
    weight_decay: float = setting(MISSING, "decoupled; default: by the run's length", 0, 1000)
    schedule: Literal["linear", "staircase"] = setting("linear", "of the rate; see learning_rate")
    clip: float = setting(1.0, "the gradient's greatest norm", 1e-6)
    head_l2: float = setting(0.0, "L2 penalty on the head", 0, 1)
    train_crops: int = setting(1, "crops to train on from each video that is read", 1, 300)
    train_on_validation: bool = setting(False, "all of the validation shards but the last tenth")
    seed: int = setting(0, "of the starting weights, the order, the crops and dropout", 0, 2**31)


# 2. Train, validate after each epoch, and submit.


def fit(*argv: object) -> Path:
    """Do what the command does with these flags. Returns the folder that holds the results."""
    script = opening.Script(__file__, Recipe, AUTHORS, choose_recipe, train_on_validation)
    with opening.job(argv, script) as job:
        ensemble = job.trained or [job.save(train(job))]  # --predict brings trained models
        for split in job.splits:  # write validate.csv with its scores, then test.csv
            job.submit(split, *predict(ensemble, job, split, job.machine.options.crops))
    return job.folder


def train(job: Job) -> nn.Module:
    recipe, videos, device = job.recipe, job.videos.train, job.machine.device

    torch.default_generator.manual_seed(recipe.seed)
    model = models.Model(job.settings, prior(job))
    model.load_state_dict(job.inherited, strict=False)  # none, unless --init fine-tunes a run
    model.to(device)
    network = job.machine.parallel(model)  # the model itself, unless torchrun started several

    optimizer = adam(model, recipe)
    # job.at(step) is the share of the run that is done, and the number of videos seen.
    schedule = LambdaLR(optimizer, lambda step: learning_rate(recipe, *job.at(step)) / recipe.lr)
    dtype = job.machine.precision(model)  # 16 bits, where that is faster
    scaler = GradScaler(device.type, init_scale=1024, enabled=dtype == torch.float16)

    # These are saved as we go. When a stopped run continues, all else starts afresh.
    with job.keeping(model, optimizer, schedule, scaler) as run:
        for epoch in run.epochs():
            model.train()
            # Section 4.2: the plan gives each video a place in the order, and a random start.
            # If the model crops, a batch holds every fifth frame from there (data.Videos.batch).
            for batch in run.batches(data.plan_epoch(videos, recipe.seed, epoch)):
                frames = send(batch.frames, device)  # (B, T, 1152) as stored, and padded
                labels = send(batch.labels, device).float()  # (B, classes)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    logits = network(frames, batch.lengths)  # Figures 1 and 2: (B, classes)
                loss = cross_entropy(logits, labels) / recipe.batch_size  # even in a smaller batch
                loss = loss + head_penalty(model, recipe)
                train_step(loss, model, optimizer, scaler, recipe.clip)
                schedule.step()
                run.log(loss, logits, batch.labels)  # the batch's GAP is all the authors watched
            run.end_epoch(validate(model, job))
    return model  # this is what is saved, and what is scored


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """One yes/no question for each class: -Σ [y log σ(z) + (1 - y) log(1 - σ(z))]."""
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")


def head_penalty(model: models.Model, recipe: Recipe) -> Tensor | float:
    """The authors' only regulariser: λ/2 Σ w² over the classifiers' weights."""
    if not recipe.head_l2:
        return 0.0
    matrices = [weight for weight in model.head.parameters() if weight.ndim > 1]
    return recipe.head_l2 / 2 * sum(weight.square().sum() for weight in matrices)


def train_step(
    loss: Tensor, model: nn.Module, optimizer: Optimizer, scaler: GradScaler, clip: float
) -> None:
    """Backward, clip, step. In float16, the scaler keeps small gradients from vanishing."""
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def adam(model: models.Model, recipe: Recipe) -> Optimizer:
    """The authors' optimiser, with two departures: weight decay, and a faster head."""
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
    body = [weight for name, weight in matrices.items() if not name.startswith("head.")]
    head = [weight for name, weight in matrices.items() if name.startswith("head.")]
    biases_and_gains = [weight for weight in model.parameters() if weight.ndim < 2]
    decay, faster = recipe.weight_decay, recipe.head_rate
    groups = [  # the head's decay is divided by its speed-up, so that both parts shrink equally
        {"params": body, "weight_decay": decay},
        {"params": head, "weight_decay": decay / faster, "lr": recipe.lr * faster},
        {"params": biases_and_gains, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, recipe.lr, fused=True)


def learning_rate(recipe: Recipe, done: float, videos: int) -> float:
    """`done` is the share of the run that is over, and `videos` the number trained on so far."""
    if recipe.schedule == "staircase":  # the authors'; it never moves on a partial download
        return recipe.lr * 0.95 ** (videos // 4_000_000)
    return recipe.lr * min(done / 0.05, (1 - done) / 0.95)  # ours: up for 5%, then down to 0


def validate(model: models.Model, job: Job) -> float | None:
    """GAP of up to 5,000 validation videos, on one crop. A full pass took the authors 10 hours."""
    if not job.videos.validate:
        return None
    _, predictions = predict([model], job, "sample", crops=1)
    return predictions.gap()


def train_on_validation(files: Files) -> Files:
    """For its flag, as the authors did. The last tenth stays out, so that there is a score."""
    if len(files["validate"]) < 2:
        raise InputError("--train-on-validation needs two validation shards or more; drop the flag")
    cut = len(files["validate"]) - math.ceil(len(files["validate"]) / 10)
    moved, kept = files["validate"][:cut], files["validate"][cut:]
    return files | {"train": files["train"] + moved, "validate": kept}


# 3. The ensemble: average probabilities over models and over crops, the paper's largest gain.


@torch.no_grad()
def predict(
    ensemble: list[models.Model], job: Job, split: str, crops: int | None = None
) -> tuple[list[str], gap.Predictions]:
    """Each video's id and top 20. It is read once, however many crops and models there are."""
    ids, parts = [], []
    for batch in job.in_order(split):
        frames, each = send(batch.frames, job.machine.device), []
        for model in ensemble:
            with job.machine.autocast(model):
                each.append(average_crops(model.eval(), frames, batch.lengths, crops))
        probabilities = torch.stack(each).mean(0)  # (B, classes)
        ids += batch.ids
        parts.append(gap.best(probabilities, batch.labels))
    return job.machine.gather(ids), gap.join(job.machine.gather(parts))  # from every process


def probabilities_of(model: models.Model, frames: Tensor, lengths: Tensor) -> Tensor:
    return model(frames, lengths).sigmoid()


def average_crops(
    model: models.Model,
    frames: Tensor,
    lengths: Tensor,
    crops: int | None = None,
    measure: Callable[[models.Model, Tensor, Tensor], Tensor] = probabilities_of,
) -> Tensor:
    """(B, classes): the mean of model(frames[:, s::5]).sigmoid() over the starts s < `crops`."""
    (B, T, _), stride = frames.shape, model.settings.crop_stride
    if stride == 1:
        return measure(model, frames, lengths)
    count = min(crops or stride, stride, T)
    places = [torch.arange(T)[crop] for crop in data.random_crops(T, 0, stride, count)]
    kept = torch.stack([(at < lengths[:, None]).sum(1) for at in places], 1)  # (B, count) lengths
    at = send(pad_sequence(places, batch_first=True).flatten(), frames.device)
    cropped = frames.index_select(1, at).view(B * count, -1, frames.shape[2])  # one batch of all
    measured = measure(model, cropped, kept.flatten().clamp(min=1)).view(B, count, -1)
    # Each crop counts for 1 / count. But a video of two frames has two crops, of a half each.
    shares = (kept > 0) / (kept > 0).sum(1, keepdim=True)
    return (send(shares[..., None], frames.device) * measured).sum(1)


# 4. Our defaults, fitted on small datasets and not in the paper. On five million videos,
# their width, epochs, batch and highest rate are the authors'.


def choose_recipe(
    given: dict[str, Any],
    settings: models.Settings,
    videos: int,
    processes: int = 1,
    fine_tuning: bool = False,
) -> tuple[Recipe, models.Settings]:
    """The flags that were `given`, and for the rest what suits this much data."""
    if given.get("schedule") == "staircase":  # it was made for their width, batches and one rate
        given = {name: AUTHORS[name] for name in ("hidden", "batch_size", "head_rate")} | given
    new_lstm = settings.encoder != "mlp" and not fine_tuning
    if new_lstm and "hidden" not in given:
        scale = min(1.0, videos * settings.classes / 1.5e10)  # 1 for all of YouTube-8M
        settings = replace(settings, hidden=64 * math.ceil(16 * scale**0.2))  # 256 on AudioSet

    small = min(1.0, (40_000 / videos) ** (1 / 3))  # 1 up to 40,000 videos, 0.2 at five million
    narrow = min(4.0, (1024 / settings.hidden) ** 0.5)  # 1 at 1024 units, 2 at 256, 4 at 64
    rich = (settings.width / 1152) ** 0.5  # 1 for whole frames, 1/3 for audio alone
    passes, dropout, decay = 14 + 6 * rich, 0.1 + 0.3 * rich, 3.0
    if settings.encoder == "mlp":
        passes, dropout, decay = 20, 0.3, decay * (1 + rich)

    # Fewer videos need smaller batches and more passes. Fewer units can take a higher rate.
    crops = given.get("train_crops", 1)
    batch_size = given.get("batch_size", min(128, max(8, videos // 40)))
    epochs = given.get("epochs", math.ceil(round(max(5, passes * small)) / crops))
    lr, head_rate = 0.002 * max(0.5, small) * (1 if fine_tuning else narrow), narrow
    if new_lstm and "lr" not in given and "head_rate" not in given:
        calm = min(1.0, batch_size / 128) ** 0.75  # noisy steps harm an LSTM, but not its head
        lr, head_rate = lr * calm, head_rate / calm

    # More passes need more regularising, and five need none. Over a run, the weights decay by
    # weight_decay × lr × steps, so we fix that product. A low rate or few steps never raise it.
    strength = min(1.0, max(0.0, (epochs * crops - 5) / (passes - 5)))
    steps = max(400, epochs * crops * videos / (batch_size * processes))
    weight_decay = 0.0 if fine_tuning else strength * decay / (max(lr, given.get("lr", 0)) * steps)

    recipe = Recipe(epochs, batch_size, lr, head_rate, weight_decay)
    settings = replace(settings, dropout=given.get("dropout", strength * dropout))
    return replace(recipe, **fields_of(Recipe, given)), settings


def prior(job: Job) -> Tensor:
    """(classes,) probabilities for the head to start at: how often each label occurs."""
    videos, settings = job.videos.train, job.settings
    counts = np.bincount(videos.labels, minlength=settings.classes).clip(max=len(videos))
    logits = torch.from_numpy((counts + 1) / (len(videos) + 2)).logit()  # never quite 0 or 1
    if settings.encoder == "mlp":  # it does better if it learns as much of that as it has time to
        logits /= 1 + job.recipe.lr * job.steps * settings.width * settings.hidden / 1e6
    return logits.sigmoid()


# 5. Calls from Python, beside `fit`, and the command.


def load_model(run: AnyPath) -> models.Model:
    """A run's trained model, on the CPU and ready to predict."""
    return calls.load_model(run)


def predict_shards(
    model: models.Model,
    paths: Paths,
    crops: int | None = None,
    labelled: bool = True,  # False ignores the shards' labels
    batch_size: int = 128,
    workers: int | None = None,
    float32: bool = False,
) -> calls.Found:
    """Predict every record in one split's shards, on the model's device."""
    options = Options(crops=crops, workers=workers, float32=float32)
    return calls.predict_shards(model, paths, labelled, batch_size, options, average_crops)


def predict_video(model: models.Model, video: Video) -> np.ndarray:
    """One video's (classes,) probabilities, averaged over its crops."""
    return calls.predict_video(model, video, average_crops)


def main(argv: list[str] | None = None) -> None:
    with clean_exit():
        fit(BY_COMMAND, *sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    main()
