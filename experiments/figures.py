"""Draw the docs' figures.

python -m experiments.figures method
python -m experiments.figures curves RUN...
python -m experiments.figures sensitivity RUN... --data PATH...
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch

import data
import models
import runs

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
    _figure, axes = plt.subplot_mosaic("cc;12", figsize=(11, 6), height_ratios=[1, 4.5])
    frames = torch.arange(35)[None]
    kept = data.fixed_crop(frames, torch.tensor([35]), start=2, stride=5)[0][0].tolist()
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


def curves(args: argparse.Namespace) -> None:
    _, axes = plt.subplots(1, 3, figsize=(11, 3.4))
    titles = {"loss": "loss", "batch_gap": "minibatch GAP", "validation_gap": "validation GAP"}
    for run in args.runs:
        log = np.atleast_1d(np.genfromtxt(run / "log.csv", delimiter=",", names=True))
        for ax, (column, title) in zip(axes, titles.items(), strict=True):
            rows = log[np.isfinite(log[column])]
            marker = "o" if column == "validation_gap" else ""
            ax.plot(rows["videos"], rows[column], marker=marker, linewidth=1, label=run.name)
            ax.set(title=title, xlabel="videos trained on")
    axes[1].legend()


def sensitivity(args: argparse.Namespace) -> None:
    """How much the true labels' logits depend on each frame: the size of their gradient."""
    _, ax = plt.subplots(figsize=(7, 3.6))
    times = np.linspace(0, 1, 50)
    for run in args.runs:
        model, shares = runs.load_model(run), []
        stride, classes = model.settings.crop_stride, model.settings.classes
        batches = data.loader(args.data, 64, classes=classes, seed=0, stride=stride)
        for batch in itertools.islice(batches, 16):
            frames = models.dequantize(batch.frames).requires_grad_()
            true_logits = model(frames, batch.lengths)[batch.labels]
            (gradient,) = torch.autograd.grad(true_logits.sum(), frames)
            for size, T in zip(gradient.norm(dim=2).numpy(), batch.lengths.tolist(), strict=True):
                if size.any():
                    relative = size[:T] / size[:T].mean()
                    shares.append(np.interp(times, np.linspace(0, 1, T), relative))
        ax.plot(times, np.mean(shares, 0), label=run.name)
    ax.set(xlabel="place in the video", ylabel="gradient size ÷ the video's mean", ylim=(0, None))
    ax.set_xticks([0, 1 / 3, 2 / 3, 1], ["start", "1/3", "2/3", "end"])
    ax.legend()


def main() -> None:
    figures = {"method": method, "curves": curves, "sensitivity": sensitivity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=figures)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--data", nargs="+", metavar="PATH", help="labelled frame-level shards")
    parser.add_argument("--out", help="default: FIGURE.png")
    args = parser.parse_args()
    if args.figure != "method" and not args.runs:
        parser.error(f"{args.figure} needs RUN...")
    if args.figure == "sensitivity" and not args.data:
        parser.error("sensitivity needs --data")
    figures[args.figure](args)
    plt.tight_layout()
    plt.savefig(args.out or f"{args.figure}.png", dpi=100)


if __name__ == "__main__":
    main()
