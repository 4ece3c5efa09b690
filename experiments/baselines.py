"""Two published recipes, rewritten in PyTorch, with all their data in memory.

python -m experiments.baselines starter --data PATH     Google's logistic model, on means
python -m experiments.baselines kong --data audioset    decision-level attention (Kong, 2018)
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import gap
import models
import train
import yt8m
from experiments.trials import folds_of
from plumbing.reading import splits
from plumbing.reading.index import Index
from plumbing.running.flags import Options
from plumbing.running.machine import Machine


class Logistic(nn.Linear):
    """The starter code's default: one linear layer on the normalised mean frame."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.normalize(input[:, 0]))


class DecisionAttention(nn.Module):
    """Each frame votes on each class, and learnt weights average the votes."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs in width, 512, 512:
            self.layers.extend([nn.Linear(inputs, 512), nn.ReLU(), nn.Dropout(0.2)])
        self.votes, self.weights = nn.Linear(512, classes), nn.Linear(512, classes)
        nn.init.constant_(self.votes.bias, -5)  # like us, it starts at the odds of a label

    def forward(self, frames: Tensor) -> Tensor:
        hidden, padding = self.layers(frames), ~frames.any(2, keepdim=True)
        weights = self.weights(hidden).float().masked_fill(padding, -torch.inf).softmax(1)
        return (weights * self.votes(hidden).float().sigmoid()).sum(1).logit(eps=1e-7)


def load(videos: Index, classes: int) -> tuple[Tensor, Tensor]:
    """All the frames and labels, without the picture if there is none."""
    batch = data.Videos(videos, classes).batch(data.plan_in_order(videos))
    columns = models.COLUMNS[videos.inputs()]
    return models.dequantize(batch.frames)[..., columns].contiguous(), batch.labels


RECIPES = {  # model, rate, whether the rate falls to 0, batch size, epochs
    "starter": (Logistic, 0.01, False, 1024, 100),
    "kong": (DecisionAttention, 0.002, True, 128, 12),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--data", nargs="+", required=True, metavar="PATH")
    parser.add_argument("--float32", action="store_true", help="no mixed precision, as in train.py")
    args = parser.parse_args()
    machine = Machine(Options(device="cpu", float32=args.float32))
    network, lr, falling, batch_size, epochs = RECIPES[args.recipe]
    (fold,) = folds_of(args.data)
    videos = splits.survey(fold._asdict())
    videos = splits.Seen(own=False).adding(videos.train).left_out_of(videos)
    classes = yt8m.CLASSES[videos.train.shards[0].release]
    frames, labels = load(videos.train, classes)
    torch.manual_seed(0)
    model = network(frames.shape[2], labels.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = lr * (1 - epoch / epochs) if falling else lr
        for rows in torch.randperm(len(frames)).split(batch_size):
            with machine.autocast(model):
                logits = model(frames[rows]).float()
            (train.cross_entropy(logits, labels[rows]) / batch_size).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    frames, labels = load(videos.validate, classes)
    with torch.no_grad():
        logits = torch.cat([model.eval()(part) for part in frames.split(batch_size)])
    print(f"GAP {gap.gap(logits, labels):.5f}")


if __name__ == "__main__":
    main()
