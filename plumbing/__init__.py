"""What the commands need and the paper never mentions. None of the paper's method is here."""

import time

from yt8m import InputError

__all__ = ["InputError"]

IMPORTED_AT = time.time()
