"""Time contenders side by side. Each has its own process, and they take turns.

A contender is a function that gets ready, then returns a `Round`. This module imports none of
them, because TensorFlow and the tfrecord package cannot share a process.
"""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

Round = Callable[[], int]  # does some work, and returns the number of videos


class Contender(NamedTuple):
    title: str
    function: str  # module.function, under experiments/
    options: dict[str, Any] = {}
    environment: dict[str, str] = {}
    python: str = sys.executable


def race(
    work: str, contenders: list[Contender], rounds: int, in_turns: bool = True, **shared: Any
) -> None:
    """Print a row for each. The first is the one that the others are compared with.

    Turns even out a noisy machine, but need memory for all the contenders at once.
    """
    heats = [contenders] if in_turns else [[contender] for contender in contenders]
    rates = [each for heat in heats for each in time_heat(heat, rounds, shared)]
    ours = statistics.median(rates[0])
    for contender, timed in zip(contenders, rates, strict=True):
        rate, style = statistics.median(timed), ",.1f" if max(timed) < 200 else ",.0f"
        cells = f"{rate:{style}} | {min(timed):{style}} to {max(timed):{style}} | {ours / rate:.2f}"
        print(f"| {work} | {contender.title} | {cells} |", flush=True)
        work = ""


def time_heat(
    contenders: list[Contender], rounds: int, shared: dict[str, Any]
) -> list[list[float]]:
    with ExitStack() as stack:
        processes = []
        for contender in contenders:
            argv = [contender.python, "-m", __name__]
            environment = os.environ | contender.environment
            process = Popen(argv, bufsize=0, stdin=PIPE, stdout=PIPE, env=environment)
            processes.append(stack.enter_context(process))
            ask(process, json.dumps([contender.function, shared | contender.options]))
        turns = [[float(ask(p, "go")) for p in processes] for _ in range(1 + rounds)]
    return [list(rates) for rates in zip(*turns[1:], strict=True)]  # the first turn warms up


def ask(process: Popen[bytes], line: str) -> bytes:
    assert process.stdin and process.stdout
    process.stdin.write(f"{line}\n".encode())
    return process.stdout.readline()


def compete() -> None:
    function, options = json.loads(input())
    if cores := options.pop("cores", 0):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    answers, sys.stdout = sys.stdout, sys.stderr
    module, name = function.split(".")
    one_round = getattr(importlib.import_module(f"experiments.{module}"), name)(**options)
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        print(one_round() / (time.perf_counter() - began), file=answers, flush=True)


if __name__ == "__main__":
    compete()
