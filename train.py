"""The YouTube-8M Kaggle Competition: Challenges and Methods (Zou et al., 2017), top to bottom.

    1. the recipe    2. training    3. the ensemble          are the paper
    4. our defaults  5. the command  6. calls from Python     are not

`machine` is the device, and `run` keeps the books: the position, the log and the checkpoint.
An `Index` lists videos on the disk, and `Splits` has one each to train, validate and test on.
"""

import math
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import data
import gap
import models
from models import send, setting
from plumbing.reading import classes, shards, splits, tables
from plumbing.reading.index import Index
from plumbing.reading.splits import Splits
from plumbing.running import checkpoints, flags, folders, runs
from plumbing.running.checkpoints import Saved
from plumbing.running.flags import fields_of
from plumbing.running.machine import Machine, memory
from plumbing.terminal import Meter, clean_exit, say
from yt8m import AnyPath, InputError, Video

# 1. The recipe.

AUTHORS = {  # for five million videos, from their code's branch kunxu; --authors selects it
    "epochs": 5,
    "batch_size": 128,
    "lr": 0.001,
    "schedule": "staircase",  # × 0.95 every 4M videos
    "clip": 1.0,
    "head_l2": 1e-8,
    # On thousands of videos that barely learns. These five are where we depart from it.
    "normalize": "l2",  # ours: frames scaled up, since tiny inputs learn slowly
    "prior_bias": False,  # ours: start at the labels' frequencies, which take long to learn
    "head_rate": 1.0,  # ours: up to 4, since our head's weights start at zero, and may be few
    "dropout": 0.0,  # ours: up to 0.4, since we make more passes over fewer videos
    "weight_decay": 0.0,  # ours: some, for the same reason
}


@dataclass(frozen=True)
class Recipe:
    """How to train. Each field is a flag. `choose_recipe` fills in those that are MISSING."""

    epochs: int = setting(MISSING, "default: by the number of videos", 1, 100_000)
    batch_size: int = setting(MISSING, "videos in a step, for each process (up to 128)", 1, 65_536)
    lr: float = setting(MISSING, "the highest rate; default: by videos and width", 1e-12)
    head_rate: float = setting(MISSING, "the head's rate over --lr; default: by width", 1e-6, 1000)
    weight_decay: float = setting(MISSING, "decoupled; default: by the run's length", 0, 1000)
    schedule: Literal["linear", "staircase"] = setting("linear", "of the rate; see learning_rate")
    clip: float = setting(1.0, "the gradient's greatest norm", 1e-6)
    head_l2: float = setting(0.0, "L2 penalty on the head", 0, 1)
    train_crops: int = setting(1, "crops to train on from each video that is read", 1, 300)
    train_on_validation: bool = setting(False, "all of the validation shards but the last tenth")
    seed: int = setting(0, "of the starting weights, the order, the crops and dropout", 0, 2**31)


# 2. Train, and validate after each epoch.


def train(
    model: models.Model, recipe: Recipe, videos: Splits, run: runs.Run, machine: Machine
) -> None:
    optimizer, scaler = adam(model, recipe), machine.scaler()
    network = machine.parallel(model)  # the model itself, unless torchrun started several
    training, validation = loaders(model, recipe, videos, machine)

    # `progress` is where this run stopped, or zero. Whatever ends the block, the run is saved.
    with run.keeping(model, optimizer, scaler, probe_saved) as progress:
        for epoch in range(progress.epoch, recipe.epochs):
            # Section 4.2: the plan gives each video a place in the order, and a random start.
            # `read` crops it from there (data.random_crops), and pads the crops into a batch.
            plan = data.plan_epoch(videos.train, recipe.seed, epoch)
            model.train()
            for videos_in_step, batch in training.read(plan[progress.position :]):
                run.begin_step()
                frames = send(batch.frames, machine.device)  # (B, T, 1152)
                labels = send(batch.labels, machine.device)  # (B, classes)
                with machine.autocast():  # in 16 bits, where that is faster
                    logits = network(frames, batch.lengths)  # Figures 1 and 2: (B, classes)
                total = cross_entropy(logits, labels)
                loss = total / recipe.batch_size  # every video weighs the same, in any batch
                loss = loss + head_penalty(model, recipe)

                position = progress.position + videos_in_step / 2  # mid-step, so no rate is 0
                done = (epoch + position / len(plan)) / recipe.epochs
                lr = learning_rate(recipe, done, progress.videos)
                train_step(loss, model, optimizer, scaler, lr, recipe.clip)

                batch_gap = partial(gap.gap, logits, labels)  # all that the authors watched
                run.end_step(videos_in_step, lr, total, len(labels), batch_gap)  # moves `progress`

            run.end_epoch(validate(model, validation, machine))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """One yes/no question for each class: -Σ [y log σ(z) + (1 - y) log(1 - σ(z))]."""
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")


def head_penalty(model: models.Model, recipe: Recipe) -> Tensor | float:
    """The authors' only regulariser: λ/2 Σ w² over the classifiers' weights."""
    if not recipe.head_l2:
        return 0.0
    matrices = [weight for weight in model.head.parameters() if weight.ndim > 1]
    return recipe.head_l2 / 2 * sum(weight.square().sum() for weight in matrices)


def learning_rate(recipe: Recipe, done: float, videos: int) -> float:
    """`done` is the share of the run that is over, and `videos` the number trained on so far."""
    if recipe.schedule == "staircase":  # the authors'; it never moves on a partial download
        return recipe.lr * 0.95 ** (videos // 4_000_000)
    return recipe.lr * min(done / 0.05, (1 - done) / 0.95)  # ours: up for 5%, then down to 0


def train_step(
    loss: Tensor, model: nn.Module, optimizer: Optimizer, scaler: GradScaler, lr: float, clip: float
) -> None:
    """Backward, clip, set the learning rate, step. The scaler acts only in float16."""
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    for group in optimizer.param_groups:
        group["lr"] = lr * group["times_lr"]
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def adam(model: models.Model, recipe: Recipe) -> Optimizer:
    """The authors' optimiser, with two departures: weight decay, and a faster head."""
    body, head, biases_and_gains = [], [], []
    for name, weight in model.named_parameters():
        if weight.ndim < 2:
            biases_and_gains.append(weight)
        elif name.startswith("head."):
            head.append(weight)
        else:
            body.append(weight)
    decay, faster = recipe.weight_decay, recipe.head_rate
    groups = [  # the head's decay is divided by its speed-up, so that both parts shrink equally
        {"params": body, "times_lr": 1, "weight_decay": decay},
        {"params": head, "times_lr": faster, "weight_decay": decay / faster},
        {"params": biases_and_gains, "times_lr": 1, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def validate(model: models.Model, loader: data.Loader, machine: Machine) -> float | None:
    """GAP of the watched videos, from their first crop. The submission will average all five."""
    if not loader.videos.index:
        return None
    _, predictions = predict([model], loader, machine, crops=1)
    return predictions.gap()


def train_on_validation(files: shards.Files) -> shards.Files:
    """As the authors did. The last tenth of the shards stays out, so that there is a score."""
    cut = len(files["validate"]) - math.ceil(len(files["validate"]) / 10)
    moved, kept = files["validate"][:cut], files["validate"][cut:]
    return files | {"train": files["train"] + moved, "validate": kept}


WATCHED = 5000  # at most, after each epoch: all the validation videos took the authors ten hours


def loaders(
    model: models.Model, recipe: Recipe, videos: Splits, machine: Machine
) -> tuple[data.Loader, data.Loader]:
    size, stride = model.settings.classes, model.settings.crop_stride
    cropped = data.Videos(videos.train, size, stride, crops=recipe.train_crops)
    training = data.Loader(
        cropped, recipe.batch_size, machine.workers, machine.cuda, machine.rank, machine.world
    )
    every = math.ceil(len(videos.validate) / WATCHED) or 1
    watched = videos.validate.keep(np.arange(len(videos.validate)) % every == 0)
    return training, prediction_loader(data.Videos(watched, size), recipe.batch_size, machine)


# 3. The ensemble: average probabilities over crops and over models, the paper's largest gain.


def probabilities_of(model: models.Model, frames: Tensor, lengths: Tensor) -> Tensor:
    return model(frames, lengths).sigmoid()


def average_crops(
    model: models.Model,
    frames: Tensor,
    lengths: Tensor,
    crops: int | None = None,
    measure: Callable[[models.Model, Tensor, Tensor], Tensor] = probabilities_of,
) -> Tensor:
    """(B, classes): the mean over the first `crops`. All together cover each frame once."""
    T, stride = frames.shape[1], model.settings.crop_stride
    count = min(crops or stride, stride, T)
    real = torch.arange(T) < lengths[:, None]  # (B, T), False for padding
    terms = []
    for crop in data.random_crops(T, draw=0, stride=stride, count=count):  # from frame 0, 1, 2, ...
        kept = real[:, crop].sum(1)  # (B,) the crop's lengths
        # Each crop counts for 1 / count. But a video of two frames has two crops, of a half each.
        share = (kept > 0) / lengths.clamp(max=count)
        measured = measure(model, frames[:, crop], kept.clamp(min=1))
        terms.append(send(share[:, None], frames.device) * measured)
    return torch.stack(terms).sum(0)


def predict(
    ensemble: list[models.Model], loader: data.Loader, machine: Machine, crops: int | None = None
) -> tuple[list[str], gap.Predictions]:
    """Each video's id and top 20. It is read once, however many crops and models there are."""
    ids, parts = [], []
    with evaluating(*ensemble), machine.autocast():
        for batch in in_order(loader, machine):
            each = [average_crops(model, batch.frames, batch.lengths, crops) for model in ensemble]
            probabilities = torch.stack(each).mean(0)
            ids += batch.ids
            parts.append(gap.best(probabilities, batch.labels))
    return machine.gather(ids), gap.join(machine.gather(parts))  # from all of torchrun's processes


def submit(
    ensemble: list[models.Model],
    videos: Splits,
    folder: Path,
    batch_size: int,
    crops: int | None,
    names: list[str],
    machine: Machine,
) -> None:
    """Write validate.csv with its scores, and test.csv for Kaggle."""
    for split, index in ("validate", videos.validate), ("test", videos.test):
        if not index:
            continue
        dataset = data.Videos(index, ensemble[0].settings.classes, labelled=split == "validate")
        loader = prediction_loader(dataset, batch_size, machine)
        ids, predictions = predict(ensemble, loader, machine, crops)
        if machine.rank > 0:  # only the first process writes
            continue
        with folders.writing(folder / f"{split}.csv") as file:
            gap.write_submission(file, ids, predictions)
        for line in gap.name_topics(ids, predictions, names) if names else []:
            say(line)
        line = f"{folder / split}.csv: {len(ids):,} videos"
        if dataset.labelled:
            report, baseline = predictions.report(), gap.frequency_gap(predictions)
            folders.write_json(folder / "scores.json", report)
            line += f"  {gap.SUMMARY.format(**report)}  (label frequencies alone: {baseline:.3f})"
        say(line)


def prediction_loader(videos: data.Videos, batch_size: int, machine: Machine) -> data.Loader:
    """For speed, short clips go up to eight batches at a time."""
    longest = videos.index.rows["frames"].max(initial=1)
    times = int(np.clip(100 // longest, 1, 8))
    return data.Loader(videos, times * batch_size, machine.workers, pin_memory=machine.cuda)


def in_order(loader: data.Loader, machine: Machine) -> Iterator[data.Batch]:
    """This process's share of the videos, with the frames on the device."""
    plan = np.array_split(data.plan_in_order(loader.videos.index), machine.world)[machine.rank]
    meter = Meter()
    for taken, batch in loader.read(plan):
        machine.stop_if_asked()
        yield batch._replace(frames=send(batch.frames, machine.device))
        meter.videos += taken
        meter.show("predicting", done=meter.videos / len(plan))


@contextmanager
def evaluating(*ensemble: models.Model) -> Iterator[None]:
    """No dropout and no gradients, for a while."""
    with torch.no_grad(), ExitStack() as afterwards:
        for model in ensemble:
            afterwards.callback(model.train, model.training)
            model.eval()
        yield


# 4. Our defaults. With 1024 units and five million videos, they are nearly the authors'.


def choose_recipe(
    given: dict[str, Any],
    settings: models.Settings,
    videos: int,
    processes: int = 1,
    fine_tuning: bool = False,
) -> tuple[Recipe, models.Settings]:
    """The flags that were `given`, and for the rest what suits this many videos and units."""
    small = min(1.0, (40_000 / videos) ** (1 / 3))  # 1 up to 40,000 videos, 0.2 at five million
    narrow = min(4.0, (1024 / settings.hidden) ** 0.5)  # 1 at 1024 units, 2 at 256, 4 at 64
    rich = (settings.width / 1152) ** 0.5  # 1 for whole frames, 1/3 for audio alone
    passes, dropout, decay = 14 + 6 * rich, 0.1 + 0.3 * rich, 3.0
    if settings.encoder == "mlp":
        passes, dropout, decay = 20, 0.3, 4.5
    if given.get("schedule") == "staircase":  # it was made for their batches and their one rate
        given = {name: AUTHORS[name] for name in ("batch_size", "head_rate")} | given
    crops = given.get("train_crops", 1)

    # Fewer videos need smaller batches and more passes. Fewer units can take a higher rate.
    batch_size = given.get("batch_size", min(128, max(8, videos // 40)))
    steps_in_a_pass = videos / (batch_size * processes)
    for_400_steps = min(40, 400 / steps_in_a_pass)
    epochs = given.get("epochs", math.ceil(round(max(5, passes * small, for_400_steps)) / crops))
    lr = 0.002 * max(0.5, small) * (1 if fine_tuning else narrow)
    head_rate = max(narrow, 2 * small)

    # More passes need more regularising, and five need none. Over a run, the weights decay by
    # weight_decay × lr × steps, so we fix that product. A low rate or few steps never raise it.
    strength = min(1.0, max(0.0, (epochs * crops - 5) / (passes - 5)))
    steps = max(400, epochs * crops * steps_in_a_pass)
    weight_decay = 0.0 if fine_tuning else strength * decay / (max(lr, given.get("lr", 0)) * steps)

    recipe = Recipe(epochs, batch_size, lr, head_rate, weight_decay)
    settings = replace(settings, dropout=given.get("dropout", strength * dropout))
    return replace(recipe, **fields_of(Recipe, given)), settings


# 5. The command: from its flags to a model, a run and the submission.


def main(argv: list[str] | None = None) -> None:
    with clean_exit():
        fit(*sys.argv[1:] if argv is None else argv)


def fit(*argv: object) -> Path:
    """Do what the command does with these flags. Returns the folder that holds the results."""
    args = flags.parse(list(map(str, argv)), models.MODELS, [models.Settings, Recipe])
    args.given = (AUTHORS if args.authors else {}) | args.given
    models.check_values(models.Settings, args.given)
    models.check_values(Recipe, args.given)
    with Machine(args.device, args.workers, args.float32).working() as machine, ExitStack() as end:
        if args.demo:
            args.data = end.enter_context(tempfile.TemporaryDirectory())
            data.synthesize(args.data)
            narrow = {} if args.init or args.predict else {"hidden": 64}
            args.given = {"classes": data.SYNTHETIC_CLASSES} | narrow | args.given
        files = shards.assign(args.data, args.told, training=not args.predict)
        if args.given.get("train_on_validation") and not args.predict:
            files = train_on_validation(files)
        with machine.first_one_first():
            videos = splits.for_command(files, bool(args.predict), machine.workers)
        return (average_runs if args.predict else train_run)(args, videos, machine)


def train_run(args: Namespace, videos: Splits, machine: Machine) -> Path:
    parent = checkpoints.read(args.init) if args.init else None
    inherited = checkpoints.vocabulary_of(parent) if parent else None
    vocabulary = classes.for_training(videos, args.given.get("classes"), inherited)
    names = tables.read_names(args.names, vocabulary) if args.names else []

    name, given, settings = choose_model(args, videos.train, vocabulary.size, parent)
    recipe, settings = choose_recipe(
        given, settings, len(videos.train), machine.world, bool(parent)
    )
    check_crops(args.given, settings)
    splits.check_readable(videos, settings)

    about = checkpoints.begin(
        settings, recipe, [*given], videos.train, vocabulary, parent, args.float32, code()
    )
    videos = splits.without_seen(videos, checkpoints.seen_by(about))
    with runs.opening(args.out, name, about, videos, parent, machine) as run:
        if run.saved:
            model, recipe = restore(run.saved), Recipe(**fields_of(Recipe, run.about["recipe"]))
        else:
            torch.default_generator.manual_seed(recipe.seed)
            model = models.Model(settings, label_frequencies(videos.train, vocabulary.size))
            if parent and inherited:
                inherit(model, restore(parent), with_head=vocabulary.matches(inherited))
        model = to_device(model, machine)
        train(model, recipe, videos, run, machine)
        submit([model], videos, run.path, recipe.batch_size, args.crops, names, machine)
    return run.path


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


def label_frequencies(videos: Index, size: int) -> Tensor:
    counts = np.bincount(videos.labels, minlength=size).clip(max=len(videos))
    return torch.from_numpy((counts + 1) / (len(videos) + 2))  # as if seen once more, and once not


def inherit(model: models.Model, parent: models.Model, with_head: bool) -> None:
    """Start from the parent's weights. Another list of classes keeps its new head."""
    weights = parent.state_dict().items()
    kept = {name: w for name, w in weights if with_head or not name.startswith("head.")}
    model.load_state_dict(model.state_dict() | kept)


def average_runs(args: Namespace, videos: Splits, machine: Machine) -> Path:
    ensemble, versions, batch_sizes, vocabularies = [], [], [], {}
    for run in args.predict:
        saved = checkpoints.read(run)
        model = restore(saved)
        splits.check_readable(videos, model.settings)
        videos = splits.without_seen(videos, checkpoints.seen_by(saved), needed=not videos.test)
        if not checkpoints.is_finished(saved):
            say(f"{run} has not finished training")
        ensemble.append(to_device(model, machine))
        versions.append(checkpoints.version_of(saved))
        batch_sizes.append(saved["recipe"]["batch_size"])
        vocabularies[run] = checkpoints.vocabulary_of(saved, videos.validate)
    check_used(args.given, ensemble)
    vocabulary = classes.for_prediction(videos, args.given.get("classes"), vocabularies)
    names = tables.read_names(args.names, vocabulary) if args.names else []

    batch_size = args.given.get("batch_size", min(batch_sizes))
    identity = versions, args.crops, args.float32, code()
    with runs.opening_prediction(args.out, identity, videos, machine) as folder:
        submit(ensemble, videos, folder, batch_size, args.crops, names, machine)
    return folder


# 6. Calls from Python, beside `fit`.


def load_model(run: AnyPath) -> models.Model:
    """A run's trained model, on the CPU and ready to predict."""
    return restore(checkpoints.read(Path(run)))


class Found(NamedTuple):
    """N videos in file order, each averaged over its crops."""

    ids: list[str]
    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # (N, classes) bool
    descriptors: np.ndarray  # (N, width)


def predict_shards(
    model: models.Model,
    paths: shards.Paths,
    crops: int | None = None,
    labelled: bool = True,  # False ignores the shards' labels
    batch_size: int = 128,
    workers: int | None = None,
    float32: bool = False,
) -> Found:
    """Predict every record in one split's shards, on the model's device."""
    data.check_counts(crops=crops or 1, batch_size=batch_size)
    size, width = model.settings.classes, model.encoder.width
    with Machine(str(model.gain.device), workers, float32, alone=True).working() as machine:
        videos = splits.one_split(paths, machine.workers)
        splits.check_readable([videos], model.settings)
        classes.for_model(videos, size, getattr(model, "vocabulary", None), labelled)
        check_memory(len(videos), bytes_each=5 * size + 4 * width)
        found = Found(
            ids=[],
            probabilities=np.empty((len(videos), size), np.float32),
            labels=np.empty((len(videos), size), bool),
            descriptors=np.empty((len(videos), width), np.float32),
        )
        dataset = data.Videos(videos, size, labelled=labelled)
        loader = prediction_loader(dataset, batch_size, machine)
        with evaluating(model), machine.autocast():
            for batch in in_order(loader, machine):
                both = average_crops(model, batch.frames, batch.lengths, crops, with_descriptors)
                rows = slice(len(found.ids), len(found.ids) + len(batch.ids))
                found.probabilities[rows], found.descriptors[rows] = np.hsplit(
                    both.numpy(force=True), [size]
                )
                found.labels[rows] = batch.labels.numpy()
                found.ids.extend(batch.ids)
    return found


def with_descriptors(model: models.Model, frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, classes + width): the probabilities, then the head's input, from one pass."""
    inputs = []
    with model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        return torch.cat([probabilities_of(model, frames, lengths), inputs[0]], dim=1)


def predict_video(model: models.Model, video: Video) -> np.ndarray:
    """One video's (classes,) probabilities, averaged over its crops."""
    if video.rgb.dtype.kind != video.audio.dtype.kind:
        raise InputError(f"{video.id}: give rgb and audio both as bytes, or both as floats")
    frames = torch.from_numpy(np.hstack([video.rgb, video.audio]))[None].to(model.gain.device)
    with evaluating(model):
        return average_crops(model, frames, torch.tensor([len(video.rgb)]))[0].numpy(force=True)


# Checks, above all that weights are used only with code that computes what they were trained for.

SOURCE = Path(__file__).read_bytes()  # as it was imported: a run is known by its code


def code() -> str:
    return checkpoints.digest_of_code(data.SOURCE, models.SOURCE, SOURCE)


def rebuild(settings: dict[str, Any], weights: dict[str, Tensor]) -> models.Model:
    """On the CPU. A setting that is newer than the weights takes its default."""
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        model = models.Model(models.Settings(**fields_of(models.Settings, settings)))
    model.load_state_dict(weights)
    return model.eval()


def probe(model: models.Model) -> list[Tensor]:
    """The descriptors and logits of a few made-up videos, in float32."""
    frames, lengths = checkpoints.PROBE
    frames = frames.to(model.gain.device)
    with evaluating(model), torch.autocast(frames.device.type, enabled=False):
        return [model.describe(frames, lengths).cpu(), model(frames, lengths).cpu()]


def probe_saved(model: Any) -> list[Tensor]:
    """The probe as `restore` will find it."""
    return probe(rebuild(asdict(model.settings), model.state_dict()))


def restore(saved: Saved) -> models.Model:
    fix = "undo the change to models.py, or train a new run"
    try:
        model = rebuild(saved["settings"], saved["weights"])
    except (InputError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{saved['path']}: no longer fits the model ({cause}); {fix}") from None
    if saved["probe"] and not checkpoints.same_outputs(saved["probe"], probe(model)):
        raise InputError(f"{saved['path']}: its model now computes something else; {fix}")
    vars(model)["vocabulary"] = checkpoints.vocabulary_of(saved)  # for `predict_shards`
    return model


def to_device(model: models.Model, machine: Machine) -> models.Model:
    """Find out now, not after training, whether a saved copy would compute something else."""
    saved = probe_saved(model)
    if not all(output.isfinite().all() for output in saved):
        raise InputError("the model's output is not finite; see that it reads no padding")
    if not checkpoints.same_outputs(saved, probe(model.to(machine.device))):
        raise InputError(
            f"the model on {machine.device} and its saved copy on the CPU disagree; keep all that "
            "is random in parameters or saved buffers, and after a change to the LSTM's cell, "
            "take the cuDNN shortcut out of LSTM.forward"
        )
    return model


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


def check_memory(videos: int, bytes_each: int) -> None:
    if videos * bytes_each > memory():
        raise InputError(
            f"the arrays for {videos:,} videos need {videos * bytes_each / 1e9:,.0f} GB, more than "
            "this machine has; give fewer shards at a time, or use --predict, which keeps top 20s"
        )


if __name__ == "__main__":
    main()
