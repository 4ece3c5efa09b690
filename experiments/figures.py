"""Draw the docs' figures.

python -m experiments.figures method
python -m experiments.figures curves RUN...
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.ticker import EngFormatter

import data
import models
from experiments.trials import command_of

BLUE, ORANGE, GREY = "#2b6cb0", "#c05621", "#a0aec0"


def box(ax: Any, x: float, y: float, text: str, color: str, filled: bool = False) -> None:
    style = {"boxstyle": "round,pad=0.35", "fc": color if filled else "white", "ec": color}
    ink = "white" if filled else color
    ax.text(x, y, text, ha="center", va="center", color=ink, bbox=style, fontsize=9, zorder=3)


def arrow(ax: Any, start: tuple[float, float], end: tuple[float, float], color: str) -> None:
    style = {"arrowstyle": "->", "color": color, "shrinkA": 11, "shrinkB": 11}
    ax.annotate("", end, start, arrowprops=style, zorder=1)


def draw_stack(ax: Any, title: str, colors: list[str], points: int, pool: str) -> None:
    """Two layers over seven frames. The model's own function says which outputs are pooled."""
    T = 7
    pooled = models.pooling_frames(torch.tensor([T]), points)[0].T.tolist()
    for t in range(T):
        box(ax, t, 0, f"x{t + 1}", "black")
    for (d, color), layer, t in itertools.product(enumerate(colors), (1, 2), range(T)):
        x, y = t + (d - (len(colors) - 1) / 2) * 0.4, layer * 1.3 + d * 0.45 - 0.3
        chosen = layer == 2 and t in pooled[d]
        box(ax, x, y, "h", color, chosen)
        if 0 <= t + 1 - 2 * d < T:
            arrow(ax, (x, y), (x + 1 - 2 * d, y), color)
        for below in range(len(colors) if layer == 2 else 0):
            source = t + (below - (len(colors) - 1) / 2) * 0.4, 1 + below * 0.45
            arrow(ax, source, (x, y), GREY)
        if layer == 1:
            arrow(ax, (t, 0), (x, y), GREY)
        if chosen:
            ax.plot([x, x, 3], [y, 3.3, 3.9], color=color, linewidth=1, zorder=1)
    box(ax, 3, 3.9, pool, "black")
    arrow(ax, (3, 3.9), (3, 4.8), "black")
    box(ax, 3, 4.8, "one yes/no classifier for each topic", "black")
    ax.set(title=title, xlim=(-0.6, 6.6), ylim=(-0.4, 5.2))


def method(_: argparse.Namespace) -> None:
    _figure, axes = plt.subplot_mosaic(
        "cc;12", figsize=(11, 6), height_ratios=[1, 4.5], layout="tight"
    )
    (crop,) = data.random_crops(T=35, draw=2, stride=5)
    kept = range(35)[crop]
    for t in range(35):
        box(axes["c"], t, 1, f"{t:02}", "black" if t in kept else GREY, t in kept)
    for n, t in enumerate(kept, 1):
        axes["c"].text(t, 0.2, f"x{n}", ha="center")
    title = "Section 4.2: one frame in five, from a random start (here 2)"
    axes["c"].set(title=title, xlim=(-1, 35), ylim=(0, 1.6))
    draw_stack(axes["1"], "Figure 1: stacked LSTM, last output", [BLUE], 1, "descriptor")
    title, pool = "Figure 2: BiLSTM, three-point pooling", "mean of each direction's three, joined"
    draw_stack(axes["2"], title, [BLUE, ORANGE], 3, pool)
    for ax in axes.values():
        ax.axis("off")


def smoothed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A Gaussian mean over 3% of the run, and over less near the start, where y falls fast."""
    widths = np.minimum(0.03 * x[-1], 0.25 * x)
    near = (np.exp(-(((x - at) / width) ** 2) / 2) for at, width in zip(x, widths, strict=True))
    return np.array([np.average(y, weights=weights) for weights in near])


def curves(args: argparse.Namespace) -> None:
    plt.rcParams.update({"font.size": 17, "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = plt.subplots(1, 3, figsize=(16, 6.5), layout="constrained")
    titles = {"loss": "training loss", "batch_gap": "minibatch GAP"}
    for run in args.runs:
        name = f"{run.name}: " + command_of(run, without="data|train|validate|test|out|names")
        log = np.atleast_1d(np.genfromtxt(run / "log.csv", delimiter=",", names=True))
        videos, gaps = log["videos"], log["validation_gap"]
        for ax, column in zip(axes, titles, strict=False):
            ax.plot(videos, smoothed(videos, log[column]), linewidth=3)
        axes[2].plot(
            videos[gaps >= 0], gaps[gaps >= 0], "o-", linewidth=3, label=name.replace("$", r"\$")
        )
    for ax, title in zip(axes, [*titles.values(), "validation GAP"], strict=True):
        ax.set(title=title, xlabel="videos trained on", xlim=(0, None))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.grid(alpha=0.3)
    late = [line.get_ydata()[len(line.get_ydata()) // 2] for line in axes[0].lines]
    axes[0].set_ylim(0, 2.5 * max(late))  # the first steps' loss would flatten the rest
    figure.legend(loc="outside lower center", frameon=False)


def main() -> None:
    figures = {"method": method, "curves": curves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--out", help="default: FIGURE.png")
    args = parser.parse_args()
    if args.figure != "method" and not args.runs:
        parser.error(f"{args.figure} needs RUN...")
    figures[args.figure](args)
    plt.savefig(args.out or f"{args.figure}.png", dpi=100)


if __name__ == "__main__":
    main()
