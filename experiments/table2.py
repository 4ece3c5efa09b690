"""Table 2: every model over three seeds, then the ensembles. Run it again to continue.

python -m experiments.table2 --data audioset --hidden 128   other flags go to train.py
python -m experiments.table2                                in miniature, on synthetic data
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import data
import gap
import models
import runs
from experiments.trials import fit, folds_of, mean_average_precision, predict, print_row, spread

SEEDS = range(3)
NEED_BOTH_INPUTS = "visual", "late-fusion"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", help="frame-level shards to train and validate on")
    parser.add_argument("--hidden", default="1024", help="of the LSTMs; the MLP always has 1024")
    parser.add_argument("--out", type=Path, default=Path("runs/table2"))
    args, flags = parser.parse_known_args()
    if not args.data:
        args.data, args.hidden = [str(args.out / "synthetic")], "64"
        flags = ["--classes=100", "--epochs=5", *flags]
        data.synthesize(args.data[0], shards=16, videos=500)
    fold = folds_of(args.data)[0]
    both = fold.held_out.inputs() == "both"
    names = [name for name in models.MODELS if both or name not in NEED_BOTH_INPUTS]

    def report(title: str, one_crop: str, seeds: list[Tensor], parameters: str = "") -> None:
        gaps = spread([gap.gap(p, labels) for p in seeds])
        precisions = spread([mean_average_precision(p, labels) for p in seeds])
        print_row(title, one_crop, gaps, precisions, parameters)

    print("| model | GAP, one crop | GAP, all frames | mAP | parameters |\n|---|--:|--:|--:|--:|")
    results: dict[str, list[Tensor]] = {name: [] for name in names}
    for name in names:
        chosen = [f"--model={name}", *([] if name == "mlp" else [f"--hidden={args.hidden}"])]
        one_crop = []
        for seed in SEEDS:
            run = fit(fold, [*chosen, f"--seed={seed}", *flags], args.out / f"{name}-{seed}")
            model = runs.load_model(run)
            probabilities, labels = predict(run, fold.held_out)
            results[name].append(probabilities)
            if model.settings.crop:
                one_crop.append(gap.gap(*predict(run, fold.held_out, crops=1)))
        parameters = sum(weight.numel() for weight in model.parameters())
        report(f"`{name}`", spread(one_crop) if one_crop else "", results[name], f"{parameters:,}")

    def averaged(members: list[str]) -> list[Tensor]:
        return [torch.stack([results[name][seed] for name in members]).mean(0) for seed in SEEDS]

    report("ensemble: three seeds of `attention`", "", [torch.stack(results["attention"]).mean(0)])
    report("ensemble: the LSTMs", "", averaged([name for name in names if name != "mlp"]))
    report("ensemble: all the models", "", averaged(names))


if __name__ == "__main__":
    main()
