"""The bodies of train.py's calls from Python. It hands over its `average_crops`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
from models import Model, send
from plumbing.reading import classes, shards, splits
from plumbing.running import checkpoints, flags, job, weights
from plumbing.running.machine import Machine
from plumbing.terminal import say
from yt8m import AnyPath, InputError, Video, as_stored, check_range


class Found(NamedTuple):
    """N videos in file order, each averaged over its crops."""

    ids: list[str]
    probabilities: np.ndarray  # (N, classes)
    labels: np.ndarray  # (N, classes) bool
    descriptors: np.ndarray  # (N, width)
    trained_on: np.ndarray  # (N,) bool: leave these out of a score


def load_model(run: AnyPath) -> Model:
    saved = checkpoints.read(flags.path(run))
    model = weights.restore(saved)
    vars(model).update(vocabulary=checkpoints.vocabulary_of(saved), seen=checkpoints.seen_by(saved))
    return model


def predict_shards(
    model: Model,
    paths: shards.Paths,
    labelled: bool,
    batch_size: int,
    options: flags.Options,
    average_crops: Callable[..., Tensor],
) -> Found:
    check_range("batch_size", batch_size, 1)
    model = weights.unwrap(model)
    size, width = model.settings.classes, model.encoder.width
    options = replace(options, device=str(model.gain.device))
    with Machine(options, alone=True).working() as machine, weights.evaluating(model):
        videos = splits.one_split(paths, machine.workers)
        splits.check_readable([videos], model.settings)
        if labelled and (vocabulary := vars(model).get("vocabulary")):  # unless it was never saved
            vocabulary.check_release(videos, f", or {classes.MISLED} labelled=False")
        if labelled:
            videos.check_labels(size, fix="use a model with its classes, or give labelled=False")
        check_memory(len(videos), bytes_each=5 * size + 4 * width)
        found = Found(
            ids=[],
            probabilities=np.empty((len(videos), size), np.float32),
            labels=np.empty((len(videos), size), bool),
            descriptors=np.empty((len(videos), width), np.float32),
            trained_on=vars(model).get("seen", splits.Seen()).trained_on(videos),
        )
        if count := found.trained_on.sum():
            say(f"{count:,} of {len(videos):,} videos were trained on; `trained_on` marks them")
        for batch in job.InOrder(data.Videos(videos, size, labelled=labelled), batch_size, machine):
            frames = send(batch.frames, machine.device)
            with machine.autocast(model):
                both = average_crops(model, frames, batch.lengths, options.crops, with_descriptors)
            rows = slice(len(found.ids), len(found.ids) + len(batch.ids))
            found.probabilities[rows] = both[:, :size].numpy(force=True)
            found.descriptors[rows] = both[:, size:].numpy(force=True)
            found.labels[rows] = batch.labels.numpy()
            found.ids.extend(batch.ids)
    return found


def with_descriptors(model: Model, frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, classes + width): the probabilities, then the head's input, from one pass."""
    inputs = []
    with model.head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        return torch.cat([model(frames, lengths).sigmoid(), inputs[0]], dim=1)


def predict_video(model: Model, video: Video, average_crops: Callable[..., Tensor]) -> np.ndarray:
    model = weights.unwrap(model)
    try:
        video = as_stored(video)
    except ValueError as error:
        raise InputError(f"{video.id}: {error}") from None
    frames = torch.from_numpy(np.hstack([video.rgb, video.audio]))[None].to(model.gain.device)
    with weights.evaluating(model):
        return average_crops(model, frames, torch.tensor([len(video.rgb)]))[0].numpy(force=True)


def check_memory(videos: int, bytes_each: int) -> None:
    """Windows needs no check: it refuses at once what it cannot give."""
    needed = videos * bytes_each
    if os.name != "nt" and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InputError(
            f"the arrays for {videos:,} videos need {needed / 1e9:,.0f} GB, more than this machine "
            "has; give fewer shards at a time, or use --predict, which keeps top 20s"
        )
