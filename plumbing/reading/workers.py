"""The reading processes, which make the index and the batches."""

import atexit
import copy
import itertools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from yt8m import InputError

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# A forked worker starts at once, with the code that runs here. A spawned one runs the script again.
START = "fork" if sys.platform == "linux" else "spawn"


class Workers:
    """`map(function, jobs)` in `count` processes, which live on from one call to the next."""

    def __init__(self, function: Callable, count: int, pin_memory: bool = False, together: int = 1):
        self.jobs: list[Any] = []
        self.results = DataLoader(
            Calls(function),
            batch_size=together,
            sampler=self.jobs,
            num_workers=count,
            multiprocessing_context=START if count else None,
            persistent_workers=count > 0,
            pin_memory=pin_memory,
            collate_fn=list,  # by default it would convert every field
            worker_init_fn=start_worker,
            generator=torch.Generator(),  # or it would draw from the caller's random numbers
        )

    def map(self, jobs: Iterable[Any]) -> Iterator[Any]:
        self.jobs[:] = jobs
        for result in itertools.chain.from_iterable(self.results):
            if isinstance(result, InputError | OSError):
                raise copy.copy(result)  # or a cycle through the traceback keeps the workers alive
            yield result


@dataclass
class Calls(Dataset[Any]):
    """Errors are returned: raised in a worker, they would reach the user inside a traceback."""

    function: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            result = self.function(job)
            for tensor in filter(torch.is_tensor, result) if get_worker_info() else []:
                tensor.share_memory_()  # left to the queue, a failure would hang the run
            return result
        except (InputError, OSError) as error:
            return error
        except RuntimeError as error:
            if not re.search("shared memory|/torch_", str(error)):
                raise
            return InputError(f"{error}; enlarge /dev/shm (docker --shm-size), or use --workers 0")


def empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """In a worker, `default_collate` makes it in shared memory, which spares a copy."""
    if get_worker_info():
        return default_collate([torch.empty(shape[1:], dtype=dtype)] * shape[0])
    return torch.empty(shape, dtype=dtype)


def start_worker(_number: int) -> None:
    """A worker killed by a signal would make PyTorch raise in the middle of a training step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    atexit.register(finish_sending)


def finish_sending() -> None:
    """A spawned worker aborts if it exits while its queue's thread is still handling a tensor."""
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":  # the others never end
            thread.join(timeout=2)
