"""Table 2: every model over three seeds, then the ensembles. Run it again to continue.

python -m experiments.table2                 in miniature, on synthetic data
python -m experiments.table2 --data PATH...  at full size; other flags go to train.py
"""

import argparse
import csv
import itertools
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

import data
import models
import prepare
import runs
import splits
import train
from machine import Machine

SEEDS = range(3)
MINIATURE = ["--classes=100", "--hidden=64", "--epochs=5", "--batch-size=64"]


def spread(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"


def videos_per_second(run: Path) -> float:
    """The median between rows of the log, which leaves validation out."""
    with (run / "log.csv").open() as file:
        points = [(int(row["videos"]), float(row["seconds"])) for row in csv.DictReader(file)]
    pairs = itertools.pairwise(points)
    return statistics.median((v1 - v0) / max(s1 - s0, 0.001) for (v0, s0), (v1, s1) in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", help="frame-level train* and validate* shards")
    parser.add_argument("--out", type=Path, default=Path("runs/table2"))
    args, extra = parser.parse_known_args()
    if not args.data:
        args.data, extra = [str(args.out / "synthetic")], MINIATURE + extra
        data.synthesize(args.data[0], shards=16, videos=500)
    folders = {name: [args.out / f"{name}-{seed}" for seed in SEEDS] for name in models.MODELS}
    shards = splits.assign(splits.survey(args.data), "train")

    def score(group: list[Path], crops: int) -> float:
        with redirect_stdout(sys.stderr):
            ensemble, _ = prepare.ensemble(group, shards, Machine())
            return train.predict(ensemble, shards["validate"], crops, "validate", Machine()).gap()

    for seed, name in itertools.product(SEEDS, folders):
        choice = [f"--model={name}", f"--seed={seed}", f"--out={folders[name][seed]}"]
        with redirect_stdout(sys.stderr):
            train.main(["--data", *args.data, *choice, *extra])

    print("| model | GAP, one crop | GAP, five crops | parameters | videos/s |")
    print("|---|--:|--:|--:|--:|")
    for name, group in folders.items():
        model = runs.load_model(group[0])
        one = spread([score([run], 1) for run in group])
        five = spread([score([run], 5) for run in group]) if model.settings.crop else "all frames"
        parameters = sum(weight.numel() for weight in model.parameters())
        rate = statistics.median(map(videos_per_second, group))
        print(f"| `{name}` | {one} | {five} | {parameters:,} | {rate:,.0f} |", flush=True)
    print(f"| ensemble: three seeds of `attention` | | {score(folders['attention'], 5):.3f} | | |")
    lstms = [group for name, group in folders.items() if name != "mlp"]
    for title, groups in ("the eight LSTMs", lstms), ("all nine models", list(folders.values())):
        scores = [score([group[seed] for group in groups], 5) for seed in SEEDS]
        print(f"| ensemble: {title} | | {spread(scores)} | | |")


if __name__ == "__main__":
    main()
