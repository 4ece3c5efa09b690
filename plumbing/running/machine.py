"""Where a run happens: the device, its precision, the other processes, and signals."""

import atexit
import os
import random
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import models
from plumbing.reading.workers import START, STOP_SIGNALS
from plumbing.running.flags import Options
from plumbing.terminal import naming_the_file, say
from yt8m import InputError

OUT_OF_MEMORY = (
    "out of memory; lower --batch-size or --hidden. "
    "If training had ended, give the lower --batch-size to --predict RUN"
)
WORKER_DIED = (
    "Run again, with fewer --workers if memory ran out. "
    "A script of your own must do its work under `if __name__ == '__main__':`"
)


class Stop(KeyboardInterrupt):
    """A signal asked us to stop, and no step is half done."""


class Machine:
    def __init__(self, options: Options, alone: bool = False, by_command: bool = False) -> None:
        """`alone` ignores torchrun."""
        self.options = options
        place = (0, 1, 0, 1) if alone else place_among_processes()
        self.rank, self.world, self.local_rank, neighbours = place
        name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if name == "cuda":  # under torchrun, each process has its own
            name = f"cuda:{self.local_rank}"
        elif name != "cpu" and neighbours > 1:
            raise InputError(f"--device {name} would put all processes on one GPU; leave it out")
        self.device = torch.device(name)
        self.cuda = self.device.type == "cuda"
        gpus = torch.cuda.device_count() if self.cuda and torch.cuda.is_available() else 0
        if self.cuda and self.device.index >= gpus:
            fix = "choose a build for your card and driver from the README's table"
            raise InputError(f"PyTorch can use no GPU {self.device}; {fix}, or use --device cpu")
        # A CPU's cores are better spent on the model. And to spawn, a script needs a main guard.
        cores = os.process_cpu_count() or 1
        spare = max(1, min(8, cores // neighbours - 1))
        unasked = spare if self.cuda and (by_command or START == "fork") else 0
        self.workers = unasked if options.workers is None else options.workers
        self.stopping = self.agreed_to_end = False

    def precision(self, model: nn.Module) -> torch.dtype:
        return torch.float32 if self.options.float32 else fast_precision(self.device, model)

    def autocast(self, model: nn.Module) -> torch.autocast:
        dtype = self.precision(model)
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    def seed(self, *numbers: int) -> None:
        """Make this process's random numbers depend on `numbers` and its rank alone."""
        seed = hash((*numbers, self.rank)) % 2**63
        seed_cpu(seed)
        if self.cuda:
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    @contextmanager
    def working(self) -> Iterator[Self]:
        """Set PyTorch up, and afterwards leave it as it was. Faults of size become InputErrors."""
        with ExitStack() as stack:
            if self.cuda:
                stack.enter_context(torch.cuda.device(self.device))
            backends: Any = torch.backends
            cudnn = backends.cudnn
            for switch in cudnn.rnn, cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul:
                stack.callback(set_precision, switch, switch.fp32_precision)
                switch.fp32_precision = "ieee"  # where we ask for float32, we mean it
            stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
            backends.mha.set_fastpath_enabled(False)  # a Transformer's fails in a CPU's autocast
            stack.enter_context(torch.random.fork_rng([self.device.index] if self.cuda else []))
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            try:
                with self.together(), naming_the_file():
                    yield self
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise InputError(OUT_OF_MEMORY) from None
                if str(error).startswith("DataLoader worker"):
                    raise InputError(f"{error} {WORKER_DIED}") from None
                raise

    # Several processes, as torchrun starts them.

    @contextmanager
    def together(self) -> Iterator[None]:
        """Join the other processes. An InputError reaches them at their next `share`."""
        if self.world > 1 and not dist.is_initialized():
            if self.rank == 0:
                say(f"waiting for all {self.world} processes to start")
            backend = "cpu:gloo,cuda:nccl" if self.cuda else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=1))  # indexing may take hours
        atexit.unregister(leave_group)  # the group lives on between calls of `train.fit`
        try:
            yield
            self.share(None)
            self.agreed_to_end = True
        except InputError as error:
            if not self.agreed_to_end:
                self.share(error)
            raise
        finally:
            if self.world > 1 and self.agreed_to_end:  # alone, under NCCL, this would block
                atexit.register(leave_group)

    def parallel(self, model: nn.Module) -> nn.Module:
        """The model, made to average its gradients with those of the other processes."""
        if self.world == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def share(self, value: object) -> list:
        """Every process's value, in every process. If one of them has failed, all fail here."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)  # through the CPU: it does not wait for the GPU
        for shared in values:
            if isinstance(shared, InputError):
                self.agreed_to_end = True
                raise shared if self.rank == 0 else SystemExit(1)  # one message is enough
        return values

    def ours(self, plan: np.ndarray) -> np.ndarray:
        return np.array_split(plan, self.world)[self.rank]

    def gather(self, values: list) -> list:
        """Every process's list, end to end."""
        return [*theirs for theirs in self.share(values)]

    @contextmanager
    def first_one_first(self) -> Iterator[None]:
        """One process on each machine goes ahead, and the others find its work in the cache."""
        if self.local_rank:
            self.share(None)
        yield
        if not self.local_rank:
            self.share(None)

    # Signals.

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """A signal only sets `stopping`, so that no step is left half done."""

        def request_stop(number: int, _frame: object) -> None:
            if self.stopping and number == signal.SIGINT:  # a second Ctrl-C does not wait
                raise KeyboardInterrupt
            self.stopping = True

        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                if (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN):  # nohup
                    with suppress(ValueError):  # only the main thread gets signals
                        usual = signal.signal(number, request_stop)
                        stack.callback(signal.signal, number, usual or signal.SIG_DFL)
            try:
                yield
            except RuntimeError, OSError, EOFError:
                self.stop_if_asked()  # the same signal ended a worker, a process or the terminal
                raise

    def stop_if_asked(self) -> None:
        if self.stopping:
            raise Stop

    def agree_to_go_on(self) -> None:
        """Before a step, which needs every process."""
        if any(self.share(self.stopping)):
            self.agreed_to_end = True
            raise Stop


def seed_cpu(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def is_out_of_memory(error: Exception) -> bool:
    on_a_cpu = "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error)
    return on_a_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(0.3)  # gloo's threads abort if Python ends before they free their last tensors


def place_among_processes() -> tuple[int, int, int, int]:
    """(rank, processes), and the same within this machine. An empty variable counts as unset."""
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, world, local_rank, neighbours = (os.getenv(name, "").strip() for name in names)
    if world == "1" or (not world and rank in ("", "0")):
        return 0, 1, 0, 1
    with suppress(ValueError):
        if os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT") and 0 <= int(rank) < int(world):
            return int(rank), int(world), int(local_rank or 0), int(neighbours or 1)
    fix = "start them with torchrun, or unset both to run alone"
    raise InputError(f"RANK={rank} WORLD_SIZE={world} does not locate the other processes; {fix}")


def set_precision(switch: Any, precision: str) -> None:
    """Where it can, let the switch follow PyTorch's general one again."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def fast_precision(device: torch.device, model: nn.Module) -> torch.dtype:
    if device.type == "cuda":
        layers = list(model.modules())
        idle = [m.stock for m in layers if isinstance(m, models.LSTM) and m.layer_norm]
        if any(isinstance(m, nn.RNNBase) and m not in idle for m in layers):
            return torch.float16  # autocast gives cuDNN's LSTM float16, whatever is asked
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32  # these cannot overflow
    avx = torch.cpu.get_capabilities().get("avx512_bf16")  # emulated, it is slower than float32
    return torch.bfloat16 if avx and device.type == "cpu" else torch.float32
