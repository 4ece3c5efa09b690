"""What the commands need and the paper never mentions. None of the paper's method is here."""

import os
import time

IMPORTED_AT = time.time()

# PyTorch's idle threads spin for milliseconds, which stalls two programs that share the cores.
# These shorten that, in GNU's OpenMP and in Intel's or LLVM's. They are read as PyTorch loads.
BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}
if os.environ.keys().isdisjoint({"OMP_WAIT_POLICY", *BRIEF_SPIN}):
    os.environ.update(BRIEF_SPIN)

from yt8m import InputError as InputError  # noqa: E402  tfrecord loads PyTorch
