"""Where a run happens: the device, its precision, the other processes, signals and the terminal."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from plumbing import InputError, printable

Value = TypeVar("Value")
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
CLEAR_BELOW, CURSOR_UP = "\x1b[J", "\x1b[A"


class Machine:
    def __init__(
        self, device: str | None = None, workers: int | None = None, float32: bool = False
    ) -> None:
        self.rank, self.world = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.local_rank = int(os.getenv("LOCAL_RANK", "0"))
        neighbours = int(os.getenv("LOCAL_WORLD_SIZE", "1"))  # processes on this machine
        name = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if name == "cuda":  # under torchrun, each process has its own
            name = f"cuda:{self.local_rank}"
        elif name != "cpu" and neighbours > 1:
            raise InputError(f"--device {name} would put all processes on one GPU; leave it out")
        self.device = torch.device(name)
        self.cuda = self.device.type == "cuda"
        if self.cuda:
            if self.device.index >= torch.cuda.device_count():
                raise InputError(f"PyTorch sees no GPU {self.device}; use --device cpu")
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = not float32
            self.dtype = torch.float16  # autocast gives cuDNN's LSTM float16, whatever is asked
        else:  # emulated, bfloat16 is slower than float32; PyTorch can tell from 2.11 on
            native = torch.__version__ >= "2.11" and torch.cpu.get_capabilities().get("avx512_bf16")
            self.dtype = torch.bfloat16 if native else torch.float32
        if float32:
            self.dtype = torch.float32
        if workers is None:  # a CPU's cores are better spent on the model
            workers = max(1, min(8, usable_cores() // neighbours - 1)) if self.cuda else 0
        self.workers = workers
        self.stopping = self.agreed_to_end = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def seed(self, *numbers: int) -> None:
        """Make this process's random numbers depend on `numbers` and its rank alone."""
        generator = torch.default_generator
        if self.cuda:
            generator = torch.cuda.default_generators[self.device.index]
        generator.manual_seed(hash((*numbers, self.rank)) % 2**63)

    def parallel(self, model: nn.Module) -> nn.Module:
        """The model, made to average its gradients with those of the other processes."""
        if self.world == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def share(self, value: Value) -> list[Value]:
        """Every process's value, in every process. If one of them has failed, all fail here."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)  # through the CPU: it does not wait for the GPU
        for shared in values:
            if isinstance(shared, InputError):
                self.agreed_to_end = True
                raise shared if self.rank == 0 else SystemExit(1)  # one message is enough
        return values

    def gather(self, values: list[Value]) -> list[Value]:
        """Every process's list, end to end."""
        return [value for theirs in self.share(values) for value in theirs]

    @contextmanager
    def first_one_first(self) -> Iterator[None]:
        """One process on each machine goes ahead, and the others find its work in the cache."""
        if self.local_rank:
            self.share(None)
        yield
        if not self.local_rank:
            self.share(None)

    @contextmanager
    def together(self) -> Iterator[Self]:
        """Join the other processes. An InputError reaches them at their next `share`."""
        if self.world > 1:  # indexing may keep a process waiting for hours
            backend = "cpu:gloo,cuda:nccl" if self.cuda else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=1))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
        try:
            yield self
            self.share(None)
            self.agreed_to_end = True
        except InputError as error:
            if not self.agreed_to_end:
                self.share(error)
            raise
        except torch.OutOfMemoryError:
            advice = "lower --batch-size; if training had ended, give that to --predict RUN"
            raise InputError(f"{self.device} is out of memory; {advice}") from None
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise InputError(f"{error} Run again, with fewer --workers if memory ran out") from None
        finally:
            if self.world > 1 and self.agreed_to_end:  # alone, under NCCL, this would block
                dist.destroy_process_group()

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """A signal only sets `stopping`, so that no step is left half done."""

        def request_stop(number: int, _frame: object) -> None:
            self.stopping = True
            if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
                signal.signal(number, signal.SIG_DFL)

        usual = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        for number, handler in usual.items():
            if (number.name, handler) != ("SIGHUP", signal.SIG_IGN):  # as nohup leaves it
                signal.signal(number, request_stop)
        try:
            yield
        except (RuntimeError, OSError, EOFError):
            self.stop_if_asked()  # the same signal ended a worker, a process or the terminal
            raise
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    def stop_if_asked(self) -> None:
        if self.stopping:
            raise KeyboardInterrupt

    def agree_to_go_on(self) -> None:
        """Before a step, which needs every process."""
        if any(self.share(self.stopping)):
            self.agreed_to_end = True
            raise KeyboardInterrupt


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def say(text: str, passing: bool = False) -> None:
    """Print a line, in the first process only. On a terminal, the next replaces a `passing` one."""
    if os.getenv("RANK", "0") != "0":
        return
    text, terminal, end = printable(text), sys.stdout.isatty(), "\n"
    if terminal and passing:  # go back to where the line began, even if it wrapped
        end = "\r" + CURSOR_UP * ((len(text) - 1) // shutil.get_terminal_size().columns)
    print(CLEAR_BELOW * terminal + text, end=end, flush=True)


class Meter:
    """The progress line: redrawn in place on a terminal, elsewhere printed every ten seconds."""

    def __init__(self, done: float = 0.0) -> None:
        self.done_at_start = done
        self.began = self.shown_at = time.perf_counter()
        self.videos, self.waited = 0, 0.0

    def show(self, text: str, done: float, always: bool = False) -> None:
        now = time.perf_counter()
        due = always or now - self.shown_at > (0.2 if sys.stdout.isatty() else 10)
        if due and done > self.done_at_start:
            self.shown_at, seconds = now, now - self.began
            left = round(seconds * (1 - done) / (done - self.done_at_start))
            text += f"  {self.videos / seconds:,.0f} videos/s  {timedelta(seconds=left)} left"
            if self.waited > 0.2 * seconds:
                text += f"  waiting for data {self.waited / seconds:.0%}"
            say(text, passing=not always)
