"""Look for cliffs: train with many rates, widths, epochs and batch sizes, and show the worst runs.

python -m experiments.sweep --data PATH [--runs 40]    other flags go to every run
"""

import argparse
import itertools
import math
import random
import tempfile

import gap
import yt8m
from experiments.trials import folds_of, held_out, print_row, trial
from plumbing.running import scoring

CHOICES: dict[str, list] = {  # None leaves the default
    "lr": [None, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2],
    "hidden": [2, 8, 64, 256, 1024],
    "epochs": [None, 1, 3, 10, 100],
    "batch-size": [None, 1, 8, 32, 128, 512],
}
STEPS = range(100, 1501)  # longer runs are left out, for time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--widest", type=int, default=1024, help="of the models to try")
    args, common = parser.parse_known_args()
    fold = folds_of(args.data)[0]
    videos = sum(1 for shard in fold.train for _ in yt8m.read_records(shard))

    trials = []
    for values in itertools.product(*CHOICES.values()):
        _, hidden, epochs, batch_size = values
        steps = (epochs or 20) * math.ceil(videos / (batch_size or 128))  # roughly, for defaults
        if steps in STEPS and hidden <= args.widest:
            trials.append([f"--{k}={v}" for k, v in zip(CHOICES, values, strict=True) if v])
    results = []
    for flags in random.Random(0).sample(trials, min(args.runs, len(trials))):
        with tempfile.TemporaryDirectory() as out:
            found = held_out(trial(fold, *flags, *common, "--out", out), fold)
            results.append((gap.gap(*found), " ".join(flags)))

    print(f"| the worst of {len(results)} runs | GAP |\n|---|--:|")
    for score, text in sorted(results)[:5]:
        print_row(f"`{text}`", f"{score:.4f}")
    baseline = scoring.frequency_gap(gap.best(*found))
    print_row("label frequencies alone", f"{baseline:.4f}")


if __name__ == "__main__":
    main()
