"""Where a run happens: the device, its precision, the other processes under torchrun, signals."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import data
from plumbing import InputError

Value = TypeVar("Value")
CLEAR_BELOW, CURSOR_UP = "\x1b[J", "\x1b[A"


class Machine:
    def __init__(
        self, device: str | None = None, workers: int | None = None, float32: bool = False
    ) -> None:
        self.rank, self.world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        neighbours = int(os.getenv("LOCAL_WORLD_SIZE", "1"))  # processes on this machine
        name = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if name == "cuda":  # under torchrun, each process has its own
            name += ":" + os.getenv("LOCAL_RANK", "0")
        elif name != "cpu" and neighbours > 1:
            raise InputError(f"--device {name} would put all processes on one GPU; leave it out")
        self.device = torch.device(name)
        self.cuda = self.device.type == "cuda"
        if self.cuda:
            if self.device.index >= torch.cuda.device_count():
                raise InputError(f"PyTorch sees no GPU {self.device}; use --device cpu")
            torch.cuda.set_device(self.device)
            self.dtype = torch.float16  # autocast gives cuDNN's LSTM float16, whatever is asked
        else:  # emulated, bfloat16 is slower than float32
            native = torch.cpu.get_capabilities().get("avx512_bf16")
            self.dtype = torch.bfloat16 if native else torch.float32
        if float32:
            self.dtype = torch.float32
        # A CPU's cores are better spent on the model; a GPU leaves them free for reading.
        cores = (os.cpu_count() or 1) // neighbours
        self.workers = max(1, min(8, cores - 1)) * self.cuda if workers is None else workers
        self.failed = self.stopping = False

    @property
    def readers(self) -> int:
        return self.world * max(1, self.workers)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def seed(self, *numbers: int) -> None:
        """Make this process's random numbers depend on `numbers` and its rank alone."""
        generator = torch.default_generator
        if self.cuda:
            generator = torch.cuda.default_generators[self.device.index]
        generator.manual_seed(hash((*numbers, self.rank)) % 2**63)

    def say(self, text: str, passing: bool = False) -> None:
        """Print a line. On a terminal, the next one takes the place of a `passing` one."""
        if self.rank:
            return
        terminal, end = sys.stdout.isatty(), "\n"
        if terminal and passing:  # go back to where the line began, even if it wrapped
            end = "\r" + CURSOR_UP * ((len(text) - 1) // shutil.get_terminal_size().columns)
        print(CLEAR_BELOW * terminal + text, end=end, flush=True)

    def parallel(self, model: nn.Module) -> nn.Module:
        """The model, made to average its gradients with those of the other processes."""
        if self.world == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )

    def read(self, epoch: data.Epoch) -> Generator[data.Batch, None, None]:
        """This process's part of an epoch. Pinned memory lets a copy to the GPU run unattended."""
        ours = replace(epoch, rank=self.rank, world=self.world)
        return data.read(ours, self.workers, pin=self.cuda, shield=True)

    def share(self, value: Value) -> list[Value]:
        """Every process's value, in every process. If one of them has failed, all fail here."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)  # through the CPU: it does not wait for the GPU
        for shared in values:
            if isinstance(shared, InputError):
                self.failed = True
                raise shared if self.rank == 0 else SystemExit(1)  # one message is enough
        return values

    @contextmanager
    def together(self) -> Iterator[Self]:
        """Join the other processes. An InputError reaches them at their next `share`."""
        if self.world > 1:  # shards are uneven: one process may wait hours for another's validation
            backend = "cpu:gloo,cuda:nccl" if self.cuda else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=1))
            self.workers = min(self.share(self.workers))  # all must deal the shards alike
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
        try:
            yield self
            self.share(None)
        except InputError as error:
            if not self.failed:
                self.share(error)
            raise
        except torch.OutOfMemoryError:
            advice = "train with a lower --batch-size, or predict with --device cpu"
            raise InputError(f"{self.device} is out of memory; {advice}") from None
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise InputError(f"{error} Run again, with fewer --workers if memory ran out") from None
        finally:
            if self.world > 1:
                dist.destroy_process_group()

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM set `stopping` and act only at the end: no step is left half done."""

        def request_stop(*_: object) -> None:
            self.stopping = True

        usual = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)
        if any(self.share(self.stopping)):
            raise KeyboardInterrupt


class Meter:
    """The progress line: redrawn in place on a terminal, elsewhere printed every ten seconds."""

    def __init__(self, machine: Machine, done: float = 0.0) -> None:
        self.machine, self.done_at_start = machine, done
        self.began = self.shown_at = time.perf_counter()
        self.videos, self.waited = 0, 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began

    def show(self, text: str, done: float, always: bool = False) -> None:
        now = time.perf_counter()
        if always or now - self.shown_at > (0.2 if sys.stdout.isatty() else 10):
            self.shown_at, seconds = now, now - self.began
            left = round(seconds * max(0, 1 - done) / (done - self.done_at_start))
            text += f"  {self.videos / seconds:,.0f} videos/s  {timedelta(seconds=left)} left"
            if self.waited > 0.2 * seconds:
                text += f"  waiting for data {self.waited / seconds:.0%}"
            self.machine.say(text, passing=not always)
