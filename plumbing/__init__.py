"""What the commands need and the paper never mentions. None of the paper's method is here."""

import os
import time
from pathlib import Path

IMPORTED_AT = time.time()


def machine_is_idle() -> bool:
    """Linux counts the threads that are running now, ours among them. Elsewhere we cannot tell."""
    load = Path("/proc/loadavg")
    return load.exists() and load.read_text().split()[3].startswith("1/")


# PyTorch's waiting threads spin. That is fastest alone, but stalls programs that share the cores.
# It reads this setting as it loads.
THREAD_SETTINGS = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"
if os.environ.keys().isdisjoint(THREAD_SETTINGS) and not machine_is_idle():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

from yt8m import InputError as InputError  # noqa: E402  tfrecord loads PyTorch
