"""Are early frames forgotten? Join AudioSet's clips end to end, and see which clips are recalled.

python -m experiments.memory --data audioset [--clips 6 24]    other flags go to every run
"""

import argparse
import random
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import gap
import yt8m
from experiments.trials import Fold, folds_of, held_out, print_row, spread, trial
from yt8m import Video

MODELS = "mlp", "cropped", "bilstm", "attention"  # cropped is the one-way LSTM


def write_joined(path: Path, clips: list[Video], count: int) -> list[list[Video]]:
    """Longer videos use each clip several times, so that there are as many of them."""
    groups = []
    for shuffle in range(max(1, count // 6)):
        order = random.Random(shuffle).sample(clips, len(clips))
        groups += [order[at : at + count] for at in range(0, len(order) - count + 1, count)]
    labels = [sorted({label for clip in group for label in clip.labels}) for group in groups]
    videos = (
        Video(f"{path.stem}-{n}", labels[n], None, np.vstack([c.audio for c in group]), "AudioSet")  # type: ignore[arg-type]
        for n, group in enumerate(groups)
    )
    yt8m.write_videos(path, videos)
    return groups


def recall_by_place(probabilities: np.ndarray, groups: list[list[Video]]) -> np.ndarray:
    """Of labels that one clip alone has: the share among a video's n best, n its label count."""
    found, total = np.zeros((2, len(groups[0])))
    for scores, group in zip(probabilities, groups, strict=True):
        every = [label for clip in group for label in clip.labels]
        best = set(np.argsort(-scores)[: len(set(every))].tolist())
        for place, clip in enumerate(group):
            own = {label for label in clip.labels if every.count(label) == 1}
            found[place] += len(own & best)
            total[place] += len(own)
    return found / total.clip(min=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--clips", type=int, nargs="+", default=[6, 24], help="in a video")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--hidden", default="128", help="of the LSTMs; the MLP always has 1024")
    args, flags = parser.parse_known_args()
    training, evaluation = (
        [v for s in split for v in yt8m.read_videos(s)] for split in folds_of(args.data)[0]
    )
    seen = {clip.audio.tobytes() for clip in training}
    evaluation = [clip for clip in evaluation if clip.audio.tobytes() not in seen]

    _, axes = plt.subplots(1, len(args.clips), figsize=(10, 3.6), layout="tight", squeeze=False)
    print_row(
        "clips", "model", "GAP", "recall of the first clip", "of the middle one", "of the last"
    )
    print("|--:|---|--:|--:|--:|--:|")
    for count, ax in zip(args.clips, axes[0], strict=True):
        with tempfile.TemporaryDirectory() as folder:
            fold = Fold([Path(folder, "train")], [Path(folder, "validate")])
            write_joined(fold.train[0], training, count)
            groups = write_joined(fold.validate[0], evaluation, count)
            for name in MODELS:
                chosen = "--model", name, *["--hidden", args.hidden] * (name != "mlp"), *flags
                runs = [trial(fold, *chosen, "--seed", seed) for seed in range(args.seeds)]
                found = [held_out(run, fold) for run in runs]
                recalls = np.array([recall_by_place(p, groups) for p, _ in found])
                places = [spread(recalls[:, place].tolist()) for place in (0, count // 2, -1)]
                print_row(str(count), f"`{name}`", spread([gap.gap(*f) for f in found]), *places)
                ax.plot(range(1, count + 1), recalls.mean(0), "o-", markersize=3, label=name)
        ax.set(title=f"{count} clips", xlabel="the clip's place", ylabel="recall", ylim=(0, None))
    ax.legend()
    plt.savefig("recall.png", dpi=100)


if __name__ == "__main__":
    main()
