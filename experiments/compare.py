"""What some flags are worth: the GAP with and without each set. Other flags go to every run.

python -m experiments.compare --data PATH                        undo each of our departures
python -m experiments.compare --data PATH --try="--model mlp"    or try these

Data with no validation split is cross-validated.
"""

import argparse
from pathlib import Path

import torch

import checkpoints
import gap
from experiments.trials import fit, folds_of, predict, print_row, spread

DEPARTURES = [
    "--normalize l2",
    "--no-prior-bias",
    "--no-tuned-start",
    "--head-rate 1",
    "--dropout 0",
    "--weight-decay 0",
]
AUTHORS = (
    "--normalize l2 --no-prior-bias --dropout 0 --weight-decay 0 "
    "--schedule staircase --lr 0.001 --epochs 5 --head-l2 1e-8"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--try", action="append", dest="trials", metavar="FLAGS")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    args, common = parser.parse_known_args()
    folds = folds_of(args.data)
    print("| flags | GAP | Hit@1 |\n|---|--:|--:|")
    for trial in ["", *(args.trials or [*DEPARTURES, AUTHORS])]:
        results = []
        for seed in range(args.seeds):
            flags, parts = [*common, *trial.split(), f"--seed={seed}"], []
            for fold in folds:
                name = checkpoints.digest([flags, list(map(str, fold.train))])
                parts.append(predict(fit(fold, flags, args.out / name), fold.held_out))
            probabilities, labels = map(torch.cat, zip(*parts, strict=True))
            results.append(gap.best(probabilities, labels))
        gaps = spread([result.gap() for result in results])
        hits = spread([result.hit_at_one.mean() for result in results])
        print_row(f"`{trial}`" if trial else "none", gaps, hits)
    print_row("label frequencies alone", f"{gap.frequency_gap(results[0]):.3f}", "")


if __name__ == "__main__":
    main()
