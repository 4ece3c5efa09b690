"""The reading processes, which make the index and the batches."""

import atexit
import copy
import math
import os
import random
import signal
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from yt8m import InputError

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Loader:
    """Reads a batch of some `data.Videos` for each step of a plan."""

    def __init__(
        self,
        videos: Any,
        batch_size: int,  # for each process
        workers: int = 0,
        pin_memory: bool = False,
        rank: int = 0,  # under torchrun, this is one of `world` processes that share each step
        world: int = 1,
        seeded: bool = False,
    ) -> None:
        self.videos, self.rank, self.world = videos, rank, world
        self.step_size = math.ceil(batch_size / videos.crops) * world
        read = partial(seeded_batch, videos) if seeded else videos.batch
        self.workers = Workers(read, workers, pin_memory)

    def read(self, plan: np.ndarray) -> Iterator[tuple[int, Any]]:
        """For each step: how many videos all the processes take, and our batch."""
        steps = self.steps(plan)
        batches = self.workers.map([self.our_share(step) for step in steps])
        return zip(map(len, steps), batches, strict=True)

    def steps(self, plan: np.ndarray) -> list[np.ndarray]:
        return list(self.videos.steps(plan, self.step_size, at_least=self.world))

    def our_share(self, step: np.ndarray) -> np.ndarray:
        """Every process must step: one that gets no video repeats the first."""
        ours = np.array_split(step, self.world)[self.rank]
        return ours if len(ours) else step[:1]


@dataclass
class Epochs:
    """Each `for` loop over this reads the next epoch's plan."""

    videos: Any
    batch_size: int
    workers: int
    plan_of: Callable[[int], np.ndarray]
    begun: int = 0

    def __iter__(self) -> Iterator[Any]:
        plan, self.begun = self.plan_of(self.begun), self.begun + 1
        return (batch for _, batch in Loader(self.videos, self.batch_size, self.workers).read(plan))


def seeded_batch(videos: Any, plan: np.ndarray) -> Any:
    """An edit's random numbers then depend on the plan, whichever worker reads it."""
    seed_cpu(zlib.crc32(plan.tobytes()))
    return videos.batch(plan)


def seed_cpu(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class Workers:
    """`map(function, jobs)` in `count` processes, which live on from one call to the next."""

    def __init__(self, function: Callable[[Any], Any], count: int, pin_memory: bool = False):
        self.jobs: list[Any] = []
        self.results = DataLoader(
            Calls(function),
            batch_size=None,
            sampler=self.jobs,
            num_workers=count,
            persistent_workers=count > 0,
            pin_memory=pin_memory,
            collate_fn=hand_over,
            worker_init_fn=start_worker,
            generator=torch.Generator(),  # or it would draw from the caller's random numbers
        )

    def map(self, jobs: list[Any]) -> Iterator[Any]:
        self.jobs[:] = jobs
        for result in self.results:
            if isinstance(result, InputError | OSError):
                raise copy.copy(result)  # or a cycle through the traceback keeps the workers alive
            yield result


class Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.function(job)
        except (InputError, OSError) as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback


def empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """In a worker, `default_collate` makes it in shared memory, which spares a copy."""
    try:
        if get_worker_info():
            return default_collate([torch.empty(shape[1:], dtype=dtype)] * shape[0])
        return torch.empty(shape, dtype=dtype)
    except RuntimeError as error:
        raise out_of_memory(error) from None


def hand_over(result: Any) -> Any:
    """Tensors go to shared memory here: left to the queue, a failure would hang the run."""
    if get_worker_info() and isinstance(result, tuple):
        try:
            for tensor in filter(torch.is_tensor, result):
                tensor.share_memory_()
        except RuntimeError as error:
            return out_of_memory(error)
    return result


def out_of_memory(error: RuntimeError) -> InputError:
    fix = "enlarge /dev/shm (docker --shm-size), or use --workers 0"
    return InputError(f"{error}; {fix if get_worker_info() else 'lower --batch-size'}")


def start_worker(_number: int) -> None:
    """A worker killed by a signal would make PyTorch raise in the middle of a training step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    atexit.register(finish_sending)


def finish_sending() -> None:
    """A spawned worker aborts if it exits while its queue's thread is still handling a tensor."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(timeout=2)
