"""Messages, the progress line, and a clean exit."""

import argparse
import io
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from yt8m import CONTROL, InputError, explain

CLEAR_BELOW, CURSOR_UP = "\x1b[J", "\x1b[A"


def printable(text: str) -> str:
    """File names may hold a terminal's escape codes: spell them out."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str, passing: bool = False) -> None:
    """Print a line, in the first process only. On a terminal, the next replaces a `passing` one."""
    if dist.is_available() and dist.is_initialized() and dist.get_rank():
        return
    with suppress(OSError, ValueError):  # a full disk or a closed pipe must not end training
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
        if (always or self.is_due()) and done > self.done_at_start:
            seconds = time.perf_counter() - self.began
            left = round(seconds * (1 - done) / (done - self.done_at_start))
            text += f"  {self.videos / seconds:,.0f} videos/s  {timedelta(seconds=left)} left"
            if self.waited > 0.2 * seconds:
                text += f"  waiting for data {self.waited / seconds:.0%}"
            self.note(text, always)

    def note(self, text: str, always: bool = False) -> None:
        if always or self.is_due():
            self.shown_at = time.perf_counter()
            say(text, passing=not always)

    def is_due(self) -> bool:
        return time.perf_counter() - self.shown_at > (0.2 if sys.stdout.isatty() else 10)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


@contextmanager
def naming_the_file() -> Iterator[None]:
    """A file that cannot be opened is bad input like any other."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or 'input or output'}: {explain(error)}") from None


@contextmanager
def clean_exit() -> Iterator[None]:
    """End a command with one message, not a traceback, where the fault is not in the code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    try:
        with naming_the_file():
            yield
    except InputError as error:
        sys.exit(printable(f"error: {error}"))
    except BrokenPipeError:  # as after `| head`
        sys.exit(141)
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        sys.exit(130)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and fail the command
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
