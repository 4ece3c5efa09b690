"""Table 2: every model over three seeds, then the ensembles.

python -m experiments.table2 --data audioset --hidden 128   other flags go to train.py
"""

import argparse

import numpy as np

import gap
import models
import train
import yt8m
from experiments.trials import folds_of, held_out, print_row, spread, trial

SEEDS = range(3)
NEED_BOTH_INPUTS = "visual", "late-fusion"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, help="frame-level shards")
    parser.add_argument("--hidden", default="1024", help="of the LSTMs; the MLP always has 1024")
    args, flags = parser.parse_known_args()
    fold = folds_of(args.data)[0]
    first = next(yt8m.read_videos(fold.train[0]))
    both = first.rgb.any() and first.audio.any()
    names = [name for name in models.MODELS if both or name not in NEED_BOTH_INPUTS]

    def report(title: str, one_crop: str, seeds: list[np.ndarray], parameters: str = "") -> None:
        gaps = spread([gap.gap(p, labels) for p in seeds])
        precisions = spread([gap.mean_average_precision(p, labels) for p in seeds])
        print_row(title, one_crop, gaps, precisions, parameters)

    print("| model | GAP, one crop | GAP | mAP | parameters |\n|---|--:|--:|--:|--:|")
    results: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for name in names:
        chosen = [f"--model={name}", *([] if name == "mlp" else [f"--hidden={args.hidden}"])]
        one_crop = []
        for seed in SEEDS:
            run = trial(fold, *chosen, "--seed", seed, *flags)
            probabilities, labels = held_out(run, fold)
            results[name].append(probabilities)
            model = train.load_model(run)
            if model.settings.crop:
                one_crop.append(gap.gap(*held_out(run, fold, crops=1)))
        parameters = sum(weight.numel() for weight in model.parameters())
        report(f"`{name}`", spread(one_crop) if one_crop else "", results[name], f"{parameters:,}")

    def averaged(members: list[str]) -> list[np.ndarray]:
        return [np.mean([results[name][seed] for name in members], 0) for seed in SEEDS]

    report("ensemble: three seeds of `attention`", "", [np.mean(results["attention"], 0)])
    report("ensemble: the LSTMs", "", averaged([name for name in names if name != "mlp"]))
    report("ensemble: all the models", "", averaged(names))


if __name__ == "__main__":
    main()
