"""The YouTube-8M Kaggle Competition: Challenges and Methods (Zou et al., 2017), top to bottom.

Train on random crops, validate, average over crops and models, and write the submission.
"""

import argparse
import math
import signal
import tempfile
import time
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import flags
import gap
import models
import runs
import splits
import yt8m
from flags import Recipe
from machine import Machine, Meter
from models import Model, Settings
from plumbing import InputError, clean_exit
from runs import Report, Run
from splits import Shard


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    with clean_exit(), tempfile.TemporaryDirectory() as scratch:
        machine = Machine(args.device, args.workers, args.float32)
        with machine.together():
            if args.demo:
                set_up_demo(args, Path(scratch))
            shards = splits.assign(splits.survey(args.data), "test" if args.predict else "train")
            if args.predict:
                ensemble, folder = runs.open_ensemble(args.predict, shards, args.crops, args.out)
                names = read_names(args.names, ensemble[0])
            else:
                run = set_up(args, shards, machine)
                ensemble, folder = [run.model], run.folder
                names = read_names(args.names, run.model)
                train(run, shards, machine)
            for split in "validate", "test":
                if shards[split]:
                    predictions = predict(ensemble, shards[split], args.crops, split, machine)
                    if machine.rank == 0:
                        submit(predictions, folder / f"{split}.csv", names, machine)


# 1. Choose the model and the recipe.


def set_up(args: argparse.Namespace, shards: dict[str, list[Shard]], machine: Machine) -> Run:
    if args.train_on_validation:  # as the authors did; the last tenth stays out, to be scored
        kept = math.ceil(len(shards["validate"]) / 10)
        shards["train"] += shards["validate"][:-kept]
        shards["validate"] = shards["validate"][-kept:]
    if not shards["train"]:
        raise InputError(
            f"{args.data[0]}: no shards to train on; name them train*, or use --predict"
        )
    labelled = shards["train"] + shards["validate"]
    changes, choices = flags.given(args, Settings), flags.given(args, Recipe)
    release, name, parent = splits.release_of(labelled), "fine-tuned", None
    if args.init:
        parent = runs.read_checkpoint(args.init)
        settings = runs.inherit_settings(parent, changes, args.init)
        if not args.classes:
            splits.check_fit(labelled, args.init, parent["release"], settings.classes)
            release = release or parent["release"]
    else:
        name = args.model or ("mlp" if labelled[0].level == "video-level" else "attention")
        classes = args.classes or splits.count_classes(labelled)
        settings = Settings(**models.MODELS[name] | changes | {"classes": classes})
    splits.check_level(labelled, settings.encoder)
    recipe, dropout = choose_recipe(splits.estimate_videos(shards["train"]), choices, bool(parent))
    if recipe.train_crops > 1 and not settings.crop:
        raise InputError("--train-crops needs a model that crops; add --crop or choose another")

    torch.manual_seed(recipe.seed)
    model = Model(replace(settings, dropout=changes.get("dropout", dropout)))
    if parent:  # new classes get a new head
        same = (release, settings.classes) == (parent["release"], parent["settings"]["classes"])
        runs.inherit_weights(model, parent, head=same)
    identity = runs.identify(args, settings, recipe, shards, parent)
    folder = args.out or Path("runs", f"{name}-{runs.digest(identity)}")
    return Run(folder, identity, labelled, release, model, recipe, machine)


def choose_recipe(videos: int, choices: dict[str, Any], fine_tuning: bool) -> tuple[Recipe, float]:
    """Fill in what no flag gave: the recipe and the dropout.

    The authors train five epochs with no dropout or weight decay, which suits five million videos.
    A partial download needs more passes and more restraint, so all three follow from its size.
    """
    small = min(1, (10_000 / videos) ** 0.5)  # 1 up to 10,000 videos, 0.1 at a million
    recipe = Recipe(**{"epochs": 1, "weight_decay": 0.0} | choices)
    epochs = choices.get("epochs", math.ceil(max(5, 50 * small) / recipe.train_crops))
    steps = max(1000, epochs * recipe.train_crops * videos / recipe.batch_size)
    decay = 0 if fine_tuning else 6 / (recipe.lr * steps)  # the same total shrinkage in any run
    return Recipe(**{"epochs": epochs, "weight_decay": decay} | choices), 0.4 * small


def learning_rate(recipe: Recipe, done: float, videos: int) -> float:
    """`done` is the share of the run that is over."""
    if recipe.schedule == "staircase":  # the authors'; it never moves on a partial download
        return recipe.lr * 0.95 ** (videos // 4_000_000)
    return recipe.lr * max(0, min(done / 0.05, (1 - done) / 0.95))  # ours: up for 5%, then down


# 2. Train.


def train(run: Run, shards: dict[str, list[Shard]], machine: Machine) -> None:
    parameters = sum(weight.numel() for weight in run.model.parameters())
    machine.say(
        f"{run.folder}: {parameters:,} parameters, {run.model.settings.classes} classes, "
        f"{run.recipe.epochs} epochs on {machine.device} in {str(machine.dtype).split('.')[1]}"
        + f", continuing after {run.progress.videos:,} videos"
        * bool(run.progress.videos)
    )
    network = machine.parallel(run.model)
    try:
        while run.progress.epoch < run.recipe.epochs:
            with machine.deferring_signals():
                train_epoch(run, network, shards["train"], machine)
            run.save()
            if shards["validate"]:
                score = predict([run.model], shards["validate"], 1, "validate", machine).gap()
                run.progress.log[-1]["validation_gap"] = score
                note = " (one crop)" * run.model.settings.crop
                machine.say(f"epoch {run.progress.epoch + 1}: validation GAP {score:.5f}{note}")
            run.next_epoch()
    finally:
        run.save()  # whatever ends the run, the training so far is kept


def train_epoch(run: Run, network: nn.Module, shards: list[Shard], machine: Machine) -> None:
    settings, recipe, now = run.model.settings, run.recipe, run.progress
    files, total = [shard.path for shard in shards], sum(shard.size for shard in shards)
    if not now.taken:
        now.taken, now.finished = data.new_epoch(files, machine.readers)
    crops = recipe.train_crops if settings.crop else 0  # Section 4.2
    epoch = data.Epoch(
        files, recipe.batch_size, crops, settings.classes, f"{recipe.seed} {now.epoch}",
        now.taken.copy(), now.finished.copy(), rank=machine.rank, world=machine.world,
    )  # fmt: skip
    # A process whose shards have run out steps on with the others, and adds nothing to the loss.
    idle = data.nothing(settings.classes)
    meter = Meter(machine, (now.epoch + now.size / total) / recipe.epochs)
    network.train()
    with closing(data.read(epoch, machine.workers, machine.cuda, shield=True)) as batches:
        while not all(now.finished):
            with meter.waiting():
                batch = next(batches, idle)
            reports = machine.share(Report(len(batch.ids), *batch[-3:], machine.stop_requested))
            size = sum(report.size for report in reports)
            done = (now.epoch + (now.size + size / 2) / total) / recipe.epochs
            lr = learning_rate(recipe, done, now.videos)
            logits = train_step(run, network, batch, lr, machine)
            now.advance(reports)
            meter.videos += sum(report.videos for report in reports)
            if runs.row_is_due(now):  # the only time that we wait for the device
                row = run.record(lr, len(batch.ids), gap.gap(logits, batch.labels))
                text = "epoch {epoch}/{0}  loss {loss:.2f}  batch GAP {batch_gap:.3f}"
                meter.show(text.format(recipe.epochs, **row), done, always=all(now.finished))
            if any(report.stop for report in reports):
                raise KeyboardInterrupt
            if time.monotonic() - run.saved_at > runs.SAVE_SECONDS:
                run.save()


def train_step(
    run: Run, network: nn.Module, batch: data.Batch, lr: float, machine: Machine
) -> Tensor:
    recipe, optimizer, scaler = run.recipe, run.optimizer, run.scaler
    machine.seed(recipe.seed, run.progress.step)  # a resumed run drops out the same units
    frames = batch.frames.to(machine.device, non_blocking=True)  # still bytes
    labels = batch.labels.to(machine.device, non_blocking=True).float()
    with machine.autocast():
        logits: Tensor = network(frames, batch.lengths)  # (B, classes)
    # One yes/no question for each class: summed over the classes, averaged over a full batch.
    run.loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
    loss = run.loss / recipe.batch_size * bool(batch.ids)
    if recipe.head_l2:
        squares = sum(w.square().sum() for w in run.model.head.parameters() if w.ndim > 1)
        loss = loss + recipe.head_l2 * squares / 2
    scaler.scale(loss).backward()  # the scaler acts only in float16, where small gradients vanish
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
    for group in optimizer.param_groups:
        group["lr"] = lr
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return logits


# 3. Ensemble: average probabilities over crops and over models, the paper's largest gain.


def average_crops(model: Model, frames: Tensor, lengths: Tensor, crops: int) -> Tensor:
    """(B, classes) probabilities. The five crops together cover each frame once."""
    if not model.settings.crop:
        return model(frames, lengths).sigmoid()
    total = torch.zeros(len(frames), model.settings.classes, device=frames.device)
    for start in range(min(crops, frames.shape[1])):
        cropped, left = data.fixed_crop(frames, lengths, start)
        share = (left > 0) / lengths.clamp(max=crops)  # a video of two frames has only two crops
        share = share.to(frames.device, non_blocking=True)
        total += model(cropped, left.clamp(min=1)).sigmoid() * share[:, None]
    return total


@torch.no_grad()
def predict(
    ensemble: list[Model], shards: list[Shard], crops: int, split: str, machine: Machine
) -> gap.Predictions:
    """Each video's top 20. A shard is read once, however many crops and models there are."""
    ensemble = [model.to(machine.device).eval() for model in ensemble]
    files, parts = [shard.path for shard in shards], []
    epoch = data.Epoch(
        files, 128, 0, ensemble[0].settings.classes, "", *data.new_epoch(files, machine.readers),
        shuffle=False, labelled=split != "test", rank=machine.rank, world=machine.world,
    )  # fmt: skip
    meter = Meter(machine)
    done, total = 0.0, sum(shard.size for shard in shards) / machine.world
    with machine.autocast():  # around the whole loop, it converts each weight only once
        for batch in data.read(epoch, machine.workers, machine.cuda):
            frames = batch.frames.to(machine.device, non_blocking=True)
            each = [average_crops(model, frames, batch.lengths, crops) for model in ensemble]
            parts.append(gap.keep_best(batch.ids, torch.stack(each).mean(0), batch.labels))
            done, meter.videos = done + batch.size / total, meter.videos + len(batch.ids)
            meter.show(f"predicting {split}", done)
    return gap.join(part for theirs in machine.share(parts) for part in theirs)


# 4. Score and submit.


def submit(predictions: gap.Predictions, path: Path, names: list[str], machine: Machine) -> None:
    gap.write_submission(path, predictions)
    if names:
        for id, labels, scores in zip(*(column[:5] for column in predictions[:3]), strict=True):
            topics = (
                f"{names[label]} {p:.2f}" for label, p in zip(labels[:5], scores, strict=False)
            )
            machine.say(f"{id}: {', '.join(topics)}")
    if names and len(predictions.truths):
        precision = predictions.by_class(at_least=5) or predictions.by_class(at_least=1)
        ranked = [
            f"{names[c]} {precision[c]:.2f}" for c in sorted(precision, key=precision.__getitem__)
        ]
        machine.say(f"best topics by average precision: {', '.join(ranked[::-1][:5])}")
        machine.say(f"worst topics by average precision: {', '.join(ranked[:5])}")
    score = f"  {predictions.summary()}" if len(predictions.truths) else ""
    machine.say(f"{path}: {len(predictions.ids):,} videos{score}")


def read_names(path: Path | None, model: Model) -> list[str]:
    return yt8m.read_names(path, model.settings.classes) if path else []


def set_up_demo(args: argparse.Namespace, scratch: Path) -> None:
    data.synthesize(scratch)
    small = {"classes": data.SYNTHETIC_CLASSES, "hidden": 64, "epochs": 10, "batch_size": 32}
    vars(args).update(
        small | flags.given(args, Settings) | flags.given(args, Recipe), data=[scratch]
    )
    args.out = args.out or Path("runs", f"demo-{time.strftime('%Y%m%d-%H%M%S')}")


if __name__ == "__main__":
    main()
