"""The YouTube-8M Kaggle Competition: Challenges and Methods (Zou et al., 2017), top to bottom.

Train on random crops, validate, average over crops and models, and write the submission.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import flags
import gap
import prepare
import splits
import yt8m
from machine import Machine, Meter
from models import Model
from plumbing import clean_exit
from runs import Run
from splits import Shard, Splits


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(argv)
    with (
        clean_exit(),
        tempfile.TemporaryDirectory() as scratch,
        Machine(args.device, args.workers, args.float32).together() as machine,
    ):
        if args.demo:
            prepare.demo(args, Path(scratch))
        shards = splits.assign(splits.survey(args.data), "test" if args.predict else "train")
        if args.predict:  # both branches leave only held-out shards in shards["validate"]
            ensemble, folder = prepare.prediction(args, shards, machine)
        else:
            run = prepare.training(args, shards, machine)
            ensemble, folder = [run.model], run.folder
        names = yt8m.read_names(args.names, ensemble[0].settings.classes) if args.names else []

        if not args.predict:
            train(run, shards, machine)
        for split in "validate", "test":
            if shards[split]:
                predictions = predict(ensemble, shards[split], args.crops, split, machine)
                if machine.rank == 0:
                    submit(predictions, folder / f"{split}.csv", names, machine)


# 1. Train, and validate after each epoch.


def train(run: Run, shards: Splits, machine: Machine) -> None:
    machine.say(run.describe(shards))
    network = machine.parallel(run.model)  # the model itself, unless torchrun started several
    try:
        while run.progress.epoch < run.recipe.epochs:
            with machine.deferring_signals():
                train_epoch(run, network, shards["train"], machine)
                run.save()
            if shards["validate"]:
                score = predict([run.model], shards["validate"], 1, "validate", machine).gap()
                run.progress.log[-1]["validation_gap"] = score
                note = " (one crop)" if run.model.settings.crop else ""
                machine.say(f"epoch {run.progress.epoch + 1}: validation GAP {score:.5f}{note}")
            run.next_epoch()
    finally:
        run.save()  # whatever ends the run, the training so far is kept


def train_epoch(run: Run, network: nn.Module, shards: list[Shard], machine: Machine) -> None:
    settings, recipe, progress = run.model.settings, run.recipe, run.progress
    files, total = [shard.path for shard in shards], sum(shard.size for shard in shards)
    if not progress.taken:  # otherwise we are resuming inside this epoch
        progress.taken, progress.finished = data.new_epoch(files, machine.readers)
    crops = recipe.train_crops if settings.crop else 0  # Section 4.2: random cropping
    seed = f"{recipe.seed} {progress.epoch}"  # new crops and a new order in each epoch
    epoch = data.Epoch(
        files, settings.classes, progress.taken, progress.finished, recipe.batch_size, crops, seed
    )
    network.train()
    with closing(run.steps(epoch, total)) as steps:  # between the steps, it logs and saves
        for batch, done in steps:
            lr = learning_rate(recipe, done, progress.videos)
            run.logits = train_step(run, network, batch, lr, machine)


def learning_rate(recipe: flags.Recipe, done: float, videos: int) -> float:
    """`done` is the share of the run that is over."""
    if recipe.schedule == "staircase":  # the authors'; it never moves on a partial download
        return recipe.lr * 0.95 ** (videos // 4_000_000)
    return recipe.lr * max(0, min(done / 0.05, (1 - done) / 0.95))  # ours: up for 5%, then down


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
    loss = run.loss / recipe.batch_size * bool(batch.ids)  # an idle process adds nothing
    if recipe.head_l2:
        squares = sum(w.square().sum() for w in run.model.head.parameters() if w.ndim > 1)
        loss = loss + recipe.head_l2 * squares / 2

    scaler.scale(loss).backward()  # the scaler acts only in float16, where small gradients vanish
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
    for group in optimizer.param_groups:
        group["lr"] = lr
    scaler.step(optimizer)  # Adam
    scaler.update()
    optimizer.zero_grad()
    return logits


# 2. Ensemble: average probabilities over crops and over models, the paper's largest gain.


def average_crops(model: Model, frames: Tensor, lengths: Tensor, crops: int) -> Tensor:
    """(B, classes) probabilities. The five crops together cover each frame once."""
    if not model.settings.crop:
        return model(frames, lengths).sigmoid()
    total = torch.zeros(len(frames), model.settings.classes, device=frames.device)
    for start in range(min(crops, frames.shape[1])):
        cropped, kept = data.fixed_crop(frames, lengths, start)
        weight = (kept > 0) / lengths.clamp(max=crops)  # a video of two frames has only two crops
        weight = weight.to(frames.device, non_blocking=True)
        total += model(cropped, kept.clamp(min=1)).sigmoid() * weight[:, None]
    return total


@torch.no_grad()
def predict(
    ensemble: list[Model], shards: list[Shard], crops: int, split: str, machine: Machine
) -> gap.Predictions:
    """Each video's top 20. A shard is read once, however many crops and models there are."""
    ensemble = [model.to(machine.device).eval() for model in ensemble]
    files, classes = [shard.path for shard in shards], ensemble[0].settings.classes
    groups = data.new_epoch(files, machine.readers)
    epoch = data.Epoch(files, classes, *groups, labelled=split != "test")
    parts, meter = [], Meter(machine)
    done, total = 0.0, sum(shard.size for shard in shards) / machine.world
    with machine.autocast(), closing(machine.read(epoch)) as batches:
        for batch in batches:
            frames = batch.frames.to(machine.device, non_blocking=True)
            each = [average_crops(model, frames, batch.lengths, crops) for model in ensemble]
            parts.append(gap.keep_best(batch.ids, torch.stack(each).mean(0), batch.labels))
            done, meter.videos = done + batch.size / total, meter.videos + len(batch.ids)
            meter.show(f"predicting {split}", done)
    return gap.join(part for theirs in machine.share(parts) for part in theirs)


# 3. Score and submit.


def submit(predictions: gap.Predictions, path: Path, names: list[str], machine: Machine) -> None:
    gap.write_submission(path, predictions)
    if names:
        machine.say("\n".join(gap.name_topics(predictions, names)))
    score = f"  {predictions.summary()}" if len(predictions.truths) else ""
    machine.say(f"{path}: {len(predictions.ids):,} videos{score}")


if __name__ == "__main__":
    main()
