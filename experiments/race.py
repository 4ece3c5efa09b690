"""Time contenders side by side. Each has its own process, and they take turns.

A contender is a function that gets ready, then returns a `Round`. This module imports none of
them, because TensorFlow and the tfrecord package cannot share a process.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

Round = Callable[[], int]  # does some work, and returns the number of videos


class Contender(NamedTuple):
    title: str
    function: str  # module.function, under experiments/
    options: dict[str, Any] = {}
    environment: dict[str, str] = {}


def race(
    work: str, contenders: list[Contender], rounds: int, cores: int = 0, **shared: Any
) -> None:
    """Print a row for each. The first is the one that the others are compared with."""
    rates: list[list[float]] = [[] for _ in contenders]
    with ExitStack() as stack:
        processes = []
        for contender in contenders:
            order = json.dumps([contender.function, shared | contender.options, cores])
            process = subprocess.Popen(
                [sys.executable, "-m", "experiments.race"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | contender.environment,
            )
            processes.append(stack.enter_context(process))
            ask(process, order)
        for _ in range(1 + rounds):  # the first warms up
            for process, its_rates in zip(processes, rates, strict=True):
                its_rates.append(float(ask(process, "go")))
    ours = statistics.median(rates[0][1:])
    for contender, (_, *timed) in zip(contenders, rates, strict=True):
        rate, style = statistics.median(timed), ",.1f" if max(timed) < 200 else ",.0f"
        cells = f"{rate:{style}} | {min(timed):{style}} to {max(timed):{style}} | {ours / rate:.2f}"
        print(f"| {work} | {contender.title} | {cells} |", flush=True)
        work = ""


def ask(process: subprocess.Popen[bytes], line: str) -> bytes:
    assert process.stdin and process.stdout
    process.stdin.write(f"{line}\n".encode())
    return process.stdout.readline()


def compete() -> None:
    function, options, cores = json.loads(input())
    if cores:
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
