"""Does a change help? Each row's GAP over seeds, and its difference from the first row.

python -m experiments.compare RUN... --data PATH                 runs from before and after an edit
python -m experiments.compare --data PATH --try="--model mlp"    train with and without these flags
python -m experiments.compare --data PATH                        undo each of our departures

Other flags go to every run. Data with no validation split is cross-validated.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import gap
import yt8m
from experiments.trials import about, command_of, folds_of, print_row, spread, trial
from plumbing.terminal import clean_exit

DEPARTURES = ["--normalize l2", "--no-prior-bias", "--head-rate 1", "--dropout 0"]
DEPARTURES += ["--weight-decay 0", "--authors"]
Submitted = dict[str, list[str]]  # each video's labels and scores, as in validate.csv
Marked = tuple[np.ndarray, np.ndarray]  # (N, 20) scores, and whether each is a hit


def read(*runs: Path) -> Submitted:
    """From the CSV files, since after an edit the earlier weights may not load."""
    texts = [(run / "validate.csv").read_text("utf-8").splitlines()[1:] for run in runs]
    return {id: pairs.split() for lines in texts for id, pairs in csv.reader(lines)}


def rows_of(runs: list[Path]) -> dict[str, list[Submitted]]:
    """Runs with the same command and code are the seeds of one row."""
    groups: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for run in runs:
        seed = about(run).get("recipe", {}).get("seed", 0)
        groups[command_of(run, without="seed|out"), about(run).get("code", "")][seed] = run
    rows = {}
    for (command, _), seeds in groups.items():
        folders = ", ".join(run.name for run in seeds.values())
        rows[f"`{command}` ({folders})"] = [read(run) for run in seeds.values()]
    return rows


def mark(submitted: Submitted, truth: dict[str, list[int]]) -> Marked:
    pairs = np.array([submitted[id] for id in truth], float)
    hits = [np.isin(row, true) for row, true in zip(pairs[:, ::2], truth.values(), strict=True)]
    return pairs[:, 1::2], np.array(hits)


def gaps(seeds: list[Marked], counts: np.ndarray) -> np.ndarray:
    """(51, seeds): on the videos as they are, and then on 50 draws from them with replacement."""
    N = len(counts)
    draws = [np.arange(N), *np.random.default_rng(0).integers(N, size=(50, N))]
    return np.array(
        [[gap.average_precision(p[d], y[d], counts[d].sum()) for p, y in seeds] for d in draws]
    )


def difference(row: np.ndarray, first: np.ndarray) -> str:
    """With a 95% interval: Student's t for the seeds, and the draws' spread for the videos."""
    effect, *drawn = row.mean(1) - first.mean(1)
    n, m = row.shape[1], first.shape[1]
    if n + m == 2:
        return f"{effect:+.4f} (one seed gives no interval)"
    variance = (n * row[0].var() + m * first[0].var()) / (n + m - 2) * (1 / n + 1 / m)
    t = np.quantile(np.random.default_rng(0).standard_t(n + m - 2, 10**6), 0.975)
    margin = np.hypot(t * variance**0.5, 1.96 * np.std(drawn, ddof=1))
    verdict = "no effect shown" if abs(effect) <= margin else "better" if effect > 0 else "worse"
    return f"{effect:+.4f} ± {margin:.4f}: {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--try", action="append", dest="trials", metavar="FLAGS")
    parser.add_argument("--seeds", type=int, default=3, help="to train for each row (3)")
    args, common = parser.parse_known_args()
    folds = folds_of(args.data)
    if common and not common[0].startswith("-"):
        rows = rows_of([Path(run) for run in common])
    else:
        rows = {}
        for tried in ["", *(args.trials or DEPARTURES)]:
            seeding = argparse.ArgumentParser(allow_abbrev=False)
            seeding.add_argument("--seed", type=int, default=0)
            given, flags = seeding.parse_known_args([*common, *tried.split()])
            seeds = range(given.seed, given.seed + args.seeds)
            title = " ".join(["python train.py --data", *args.data, *common, *tried.split()])
            rows[f"`{title}`"] = [
                read(*(trial(f, *flags, "--seed", n) for f in folds)) for n in seeds
            ]

    videos = (v for fold in folds for shard in fold.validate for v in yt8m.read_videos(shard))
    truth = {gap.to_cell(video.id): [*{*video.labels}] for video in videos}
    scored = set(truth).intersection(*(seed for seeds in rows.values() for seed in seeds))
    if not (truth := {id: labels for id, labels in truth.items() if id in scored}):
        sys.exit("error: these runs share no validation video of --data; give the data they used")
    counts, results = np.array([*map(len, truth.values())]), []
    print(f"| command | GAP of {len(truth):,} videos | difference, 95% interval |\n|---|--:|---|")
    for title, each in rows.items():
        results.append(gaps([mark(seed, truth) for seed in each], counts))
        change = difference(results[-1], results[0]) if results[1:] else ""
        print_row(title, spread(results[-1][0].tolist()), change)


if __name__ == "__main__":
    with clean_exit():
        main()
