"""The YouTube-8M Kaggle Competition: Challenges and Methods (Zou et al., 2017), top to bottom.

Train on random crops, validate, average over crops and models, and write the submission.
`run` only keeps the books (position, log, checkpoint), and `machine` is the device.
"""

import tempfile
from contextlib import ExitStack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import data
import flags
import gap
import prepare
from flags import Recipe
from index import Index
from machine import Machine, Meter, say
from models import Model
from plumbing import clean_exit
from runs import Run
from splits import Splits
from yt8m import Video

# 1. Train, and validate after each epoch.


def train(model: Model, recipe: Recipe, videos: Splits, run: Run, machine: Machine) -> None:
    optimizer = adam(model, recipe)
    scaler = GradScaler(enabled=machine.dtype == torch.float16)  # or small gradients would vanish
    network = machine.parallel(model)  # the model itself, unless torchrun started several
    training, validation = loaders(model, recipe, videos, machine)

    with run.resuming(optimizer, scaler) as progress:  # where this run stopped, or the start
        for epoch in range(progress.epoch, recipe.epochs):
            # Section 4.2: an order of the videos, and a random start for each one's crop.
            plan = data.plan_epoch(videos.train, recipe.seed, epoch)
            model.train()
            for taken, batch in training.read(plan[progress.position :]):
                run.begin_step()  # may save, or stop for Ctrl-C
                frames, labels = machine.move(batch.frames), machine.move(batch.labels)
                with machine.autocast():
                    logits = network(frames, batch.lengths)  # Figures 1 and 2: (B, classes)
                summed = cross_entropy(logits, labels)
                loss = summed / recipe.batch_size  # so a short batch counts for less
                loss = loss + head_penalty(model, recipe)

                done = run.share_done(plus=taken / 2)  # at mid-step, so that no rate is 0
                lr = learning_rate(recipe, done, progress.videos)
                train_step(loss, model, optimizer, scaler, lr, recipe.clip)

                run.end_step(taken)  # moves `progress` on by that many videos
                if run.log_is_due():  # the authors watched only this: the minibatch's GAP
                    run.log(lr, run.check_finite(summed) / len(labels), gap.gap(logits, labels))

            score = validate(model, validation, machine)
            run.end_epoch(score)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """One yes/no question for each class: -Σ [y log σ(z) + (1 - y) log(1 - σ(z))]."""
    return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")


def head_penalty(model: Model, recipe: Recipe) -> Tensor | float:
    """The authors' only regulariser: λ/2 Σ w² over the classifiers' weights."""
    if not recipe.head_l2:
        return 0.0
    return recipe.head_l2 / 2 * sum(weight.square().sum() for weight in matrices(model.head))


def train_step(
    loss: Tensor, model: Model, optimizer: Optimizer, scaler: GradScaler, lr: float, clip: float
) -> None:
    """Backward, clip, set the learning rate, step. The scaler does nothing but in float16."""
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), clip)
    for group in optimizer.param_groups:
        group["lr"] = lr * group["times_lr"]
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def adam(model: Model, recipe: Recipe) -> Optimizer:
    """The authors' optimiser, with two departures: weight decay, and a faster head."""
    decay, faster = recipe.weight_decay, recipe.head_rate
    biases_and_gains = [weight for weight in model.parameters() if weight.ndim == 1]
    groups = [  # each step shrinks a weight by its rate × decay, which is the same for all matrices
        {"params": matrices(model.encoder), "times_lr": 1, "weight_decay": decay},
        {"params": matrices(model.head), "times_lr": faster, "weight_decay": decay / faster},
        {"params": biases_and_gains, "times_lr": 1, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def matrices(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.ndim > 1]


def learning_rate(recipe: Recipe, done: float, videos: int) -> float:
    """`done` is the share of the run that is over, and `videos` the number trained on so far."""
    if recipe.schedule == "staircase":  # the authors'; it never moves on a partial download
        return recipe.lr * 0.95 ** (videos // 4_000_000)
    return recipe.lr * min(done / 0.05, (1 - done) / 0.95)  # ours: up for 5%, then down to 0


def validate(model: Model, loader: data.Loader, machine: Machine) -> float | None:
    """GAP from each video's first crop alone. The submission will average all five."""
    if not loader.videos.index:
        return None
    _, predictions = predict([model], loader, machine)
    return predictions.gap()


def loaders(
    model: Model, recipe: Recipe, videos: Splits, machine: Machine
) -> tuple[data.Loader, data.Loader]:
    classes, stride = model.settings.classes, model.settings.crop_stride
    training = data.Videos(videos.train, classes, stride, crops=recipe.train_crops)
    validation = data.Videos(videos.validate, classes, stride)
    size, workers, pin = recipe.batch_size, machine.workers, machine.cuda
    return (
        data.Loader(training, size, workers, pin, rank=machine.rank, world=machine.world),
        data.Loader(validation, size, workers, pin),
    )


# 2. Ensemble: average probabilities over crops and over models, the paper's largest gain.


def average_crops(model: Model, frames: Tensor, lengths: Tensor, crops: int | None) -> Tensor:
    """(B, classes) probabilities from the first `crops`. All together cover each frame once."""
    stride = model.settings.crop_stride
    starts = min(crops or stride, stride, frames.shape[1])
    shares = 1 / lengths.clamp(max=starts)  # a video of two frames has only two crops
    average = torch.zeros(len(frames), model.settings.classes, device=frames.device)
    for start in range(starts):
        cropped, kept = data.fixed_crop(frames, lengths, start, stride)
        weights = torch.where(kept > 0, shares, 0).to(frames.device, non_blocking=True)
        average += weights[:, None] * model(cropped, kept.clamp(min=1)).sigmoid()
    return average


@torch.no_grad()
def predict(
    ensemble: list[Model], loader: data.Loader, machine: Machine, crops: int | None = None
) -> tuple[list[str], gap.Predictions]:
    """Each video's id and top 20. It is read once, however many crops and models there are."""
    ensemble = [model.eval() for model in ensemble]
    plan = np.array_split(data.plan_in_order(loader.videos.index), machine.world)[machine.rank]
    already_cropped = loader.videos.stride > 1  # if one crop is all that is wanted
    ids, parts, meter = [], [], Meter()
    with machine.autocast():
        for taken, batch in loader.read(plan):
            machine.stop_if_asked()
            frames = machine.move(batch.frames)
            if already_cropped:
                each = [model(frames, batch.lengths).sigmoid() for model in ensemble]
            else:
                each = [average_crops(model, frames, batch.lengths, crops) for model in ensemble]
            probabilities = torch.stack(each).mean(0)
            ids += batch.ids
            parts.append(gap.best(probabilities, batch.labels))
            meter.videos += taken
            meter.show("predicting", done=meter.videos / len(plan))
    return machine.gather(ids), gap.join(machine.gather(parts))


@torch.no_grad()
def predict_video(model: Model, video: Video) -> np.ndarray:
    """One video's (classes,) probabilities, averaged over its crops. For use from Python."""
    frames = torch.from_numpy(np.hstack([video.rgb, video.audio]))[None].to(model.gain.device)
    lengths = torch.tensor([len(video.rgb)])
    return average_crops(model.eval(), frames, lengths, crops=None)[0].numpy(force=True)


# 3. Score and submit.


def submit(
    job: prepare.Job, split: str, videos: Index, crops: int | None, machine: Machine
) -> None:
    classes = job.ensemble[0].settings.classes
    strides = {model.settings.crop_stride for model in job.ensemble}
    stride = strides.pop() if crops == 1 and len(strides) == 1 else 1  # else read all frames
    dataset = data.Videos(videos, classes, stride, labelled=split == "validate")
    loader = data.Loader(dataset, job.batch_size, machine.workers, pin_memory=machine.cuda)
    ids, predictions = predict(job.ensemble, loader, machine, crops)
    if not job.folder:  # only the first process writes
        return
    with job.folder.open(f"{split}.csv", videos) as file:
        gap.write_submission(file, ids, predictions)
    for line in gap.name_topics(ids, predictions, job.names) if job.names else []:
        say(line)
    report = f"{job.folder.path / split}.csv: {len(ids):,} videos"
    if dataset.labelled:
        baseline = gap.frequency_gap(predictions)
        report += f"  {predictions.summary()}  (label frequencies alone: {baseline:.3f})"
    say(report)


def main(argv: list[str] | None = None) -> None:
    args = flags.parse(argv)
    with clean_exit(), ExitStack() as cleanup:
        machine = cleanup.enter_context(Machine(args.device, args.workers, args.float32).together())
        if args.demo:
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
            data.synthesize(scratch)
            prepare.demo(args, scratch, data.SYNTHETIC_CLASSES)
        job = (prepare.prediction if args.predict else prepare.training)(args, machine, cleanup)
        if job.run:
            train(job.run.model, job.run.recipe, job.videos, job.run, machine)
        for split, videos in ("validate", job.videos.validate), ("test", job.videos.test):
            if videos:
                submit(job, split, videos, args.crops, machine)


if __name__ == "__main__":
    main()
