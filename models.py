"""Frames to scores: every model of the paper, as settings of one class.

Shapes: B videos, T frames in the longest, N real frames in all, H units, D directions.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from plumbing import InputError
from yt8m import AUDIO, LOWEST, RGB, STEP


@dataclass(frozen=True)
class Settings:
    """The defaults are the prototype of Figure 1."""

    classes: int
    encoder: Literal["lstm", "mlp"] = "lstm"
    hidden: int = 1024
    layers: int = 2
    inputs: Literal["both", "visual", "audio"] = "both"
    crop: bool = False  # Section 4.2; the caller crops, with data.py
    bidirectional: bool = False
    layer_norm: bool = False
    pooling: Literal["last", "three-point", "adaptive"] = "last"
    late_fusion: bool = False
    head: Literal["logistic", "moe"] = "logistic"
    # These three depart from the authors: --normalize l2 --no-prior-bias --dropout 0 is theirs.
    normalize: Literal["scaled", "l2"] = "scaled"
    prior_bias: bool = True
    dropout: float = 0.0  # flags.choose_recipe sets it from the number of epochs

    def __post_init__(self) -> None:
        recurrent = self.crop or self.bidirectional or self.layer_norm or self.late_fusion
        if self.encoder == "mlp" and (recurrent or self.pooling != "last"):
            raise InputError(
                "the MLP sees only the mean of all frames, so --crop, --bidirectional, "
                "--layer-norm, --pooling and --late-fusion mean nothing to it; drop them"
            )
        if self.late_fusion and (self.inputs != "both" or self.layers < 2):
            raise InputError("late fusion needs --inputs both and --layers 2 or more")


BILSTM = {"crop": True, "bidirectional": True}
MODELS: dict[str, dict[str, Any]] = {  # the rows of Table 2, then two more
    "mlp": {"encoder": "mlp", "layers": 1},
    "prototype": {},
    "visual": {"inputs": "visual"},
    "cropped": {"crop": True},
    "bilstm": BILSTM,
    "layernorm": BILSTM | {"layer_norm": True},
    "attention": BILSTM | {"pooling": "three-point"},
    "adaptive": BILSTM | {"pooling": "adaptive"},
    "late-fusion": BILSTM | {"late_fusion": True},
}


def build(name: str, classes: int, **changes: Any) -> "Model":
    """A named model, with any of its `Settings` changed."""
    if name not in MODELS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return Model(Settings(classes, **MODELS[name] | changes))


class Model(nn.Module):
    """Figure 1: frames -> features -> one descriptor for each video -> a logit for each class."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        visual, audio = slice(0, RGB), slice(RGB, RGB + AUDIO)
        # The columns of a frame that the model sees.
        self.inputs = {"visual": visual, "audio": audio}.get(settings.inputs, slice(None))
        # The authors give a frame length 1, and treat visual and audio apart only in late fusion.
        apart = settings.inputs == "both" and (settings.late_fusion or settings.normalize != "l2")
        self.parts = [visual, audio] if apart else [slice(None)]
        gain = torch.cat([feature_gain(RGB), feature_gain(AUDIO)])[self.inputs]
        self.gain = nn.Buffer(torch.ones_like(gain) if settings.normalize == "l2" else gain)
        self.encoder = (MLP if settings.encoder == "mlp" else Stack)(len(gain), settings)
        head = MixtureOfExperts if settings.head == "moe" else nn.Linear
        self.head = head(self.encoder.width, settings.classes)
        if settings.prior_bias:  # start at the odds of a label: a video has about 3
            nn.init.constant_(self.head.bias, math.log(3 / settings.classes))

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, 1152) padded frames as stored, and (B,) lengths -> (B, classes) logits."""
        lengths = lengths.cpu()  # where reading them never waits for a GPU
        # One dropout mask for all of a video's frames: a new one each frame would average out.
        gain = F.dropout(self.gain.repeat(len(frames), 1), self.settings.dropout, self.training)
        if isinstance(self.encoder, MLP):
            descriptor = self.encoder(self.normalize(mean_frame(frames, lengths), gain))
        else:
            packed, sizes, videos, rows = pack(frames, lengths)
            features = self.normalize(dequantize(packed), gain.index_select(0, videos))
            descriptor = self.encoder(features, sizes, rows, lengths)
        descriptor = F.dropout(descriptor, self.settings.dropout, self.training)
        if self.training:
            return self.head(descriptor).float()
        with torch.autocast(frames.device.type, enabled=False):  # 16-bit scores would tie in GAP
            return self.head(descriptor.to(self.head.bias.dtype))

    def normalize(self, features: Tensor, gain: Tensor) -> Tensor:
        """gain * features / |features|. The gain has a row for each frame, and holds the dropout.

        The result overwrites `gain`, to spare memory.
        """
        features = features[:, self.inputs]
        for part in self.parts:
            gain[:, part] /= features[:, part].norm(dim=1, keepdim=True).clamp(min=1e-6)
        return gain.mul_(features)


def feature_gain(width: int) -> Tensor:
    """Our departure: a unit-length frame learns slowly, so scale it to mean square 1.

    The features are whitened principal components, strongest first. Weighting component k by
    1 / √(k + 16) gives back some of that order, which a small training set cannot learn.
    """
    return width * F.normalize((torch.arange(width) + 16.0).rsqrt(), dim=0)


def dequantize(frames: Tensor) -> Tensor:
    """`yt8m.dequantize` on the device, for whole frames. All-zero audio bytes mean no audio."""
    if frames.is_floating_point():
        return frames
    features = frames.float().mul_(STEP).add_(LOWEST)
    features[..., RGB:] *= frames[..., RGB:].amax(-1, keepdim=True) > 0
    return features


def mean_frame(frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, 1152): the mean of each video's real frames."""
    real = torch.arange(frames.shape[1]) < lengths[:, None]
    weights = (real / lengths[:, None]).to(frames.device, non_blocking=True)[..., None]
    chunks = zip(frames.split(8, 1), weights.split(8, 1), strict=True)  # 8 frames fit the cache
    return torch.stack([(dequantize(chunk) * weight).sum(1) for chunk, weight in chunks]).sum(0)


def pack(frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Drop the padding: all first frames, then all second frames, ..., longest video first.

    Returns the (N, 1152) frames, the (T,) number of videos still running at each step, the (N,)
    video of each row and the (B, T) row of each frame. For lengths [2, 3], these three are
    [2, 2, 1], [1, 0, 1, 0, 1] and [[1, 3, padding], [0, 2, 4]].
    """
    B, T, _ = frames.shape
    places = torch.arange(B * T).view(B, T)  # pack these, to learn where each row comes from
    order = pack_padded_sequence(places, lengths, batch_first=True, enforce_sorted=False)
    numbered = order._replace(data=torch.arange(len(order.data)))
    rows, _ = pad_packed_sequence(numbered, batch_first=True)  # and where each frame went
    source = order.data.to(frames.device, non_blocking=True)
    return frames.flatten(0, 1).index_select(0, source), order.batch_sizes, source // T, rows


class MLP(nn.Sequential):
    """The paper's first model: hidden layers on the mean frame."""

    width: int  # of the descriptor

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        for _ in range(settings.layers):
            self.extend([nn.Linear(width, settings.hidden), nn.ReLU()])
            width = settings.hidden
        self.width = width


class Stack(nn.Module):
    """Stacked LSTM layers (Figure 1), pooled at their end or at three points (Figure 2)."""

    width: int  # of the descriptor

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        hidden, both_ways = settings.hidden, settings.bidirectional
        self.layers = nn.ModuleList()
        if settings.late_fusion:  # the authors' widths at --hidden 1024: 512 and 150, then 1200
            towers = Towers(math.ceil(hidden / 2), math.ceil(hidden * 150 / 1024), settings)
            self.layers.append(towers)
            width, hidden, both_ways = towers.width, round(hidden * 1200 / 1024), False
        while len(self.layers) < settings.layers:
            layer = LSTM(width, hidden, both_ways, settings.layer_norm)
            self.layers.append(layer)
            width = layer.width
        self.width, self.directions = width, 1 + both_ways
        self.thirds = [3] if settings.pooling == "last" else [1, 2, 3]
        self.attention = None
        if settings.pooling == "adaptive":  # the authors thought one linear layer too weak
            self.attention = nn.Sequential(nn.Linear(3 * width, 64), nn.Tanh(), nn.Linear(64, 3))

    def forward(self, x: Tensor, sizes: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, sizes)  # (N, D * H)
        frames, picked = pooling_frames(lengths, self.thirds), []
        for direction, outputs in enumerate(x.chunk(self.directions, 1)):  # each has its own points
            at = rows.gather(1, frames[..., direction]).to(x.device, non_blocking=True)
            picked.append(outputs.index_select(0, at.flatten()).unflatten(0, at.shape))
        points = torch.cat(picked, 2)  # (B, points, D * H)
        if self.attention is None:  # the paper's "attention": equal weights
            return points.mean(1)
        weights = self.attention(points.flatten(1)).softmax(1)  # (B, 3)
        return (weights[..., None] * points).sum(1)


def pooling_frames(lengths: Tensor, thirds: list[int]) -> Tensor:
    """Figure 2: the frame, from 0, that each direction reads at its step ⌈k T / 3⌉. (B, k, 2)"""
    T = lengths[:, None]
    steps = (T * torch.tensor(thirds) + 2) // 3
    return torch.stack([steps - 1, T - steps], 2)


class Towers(nn.Module):
    """Late fusion's first layer: visual and audio each get an LSTM of their own."""

    def __init__(self, visual: int, audio: int, settings: Settings) -> None:
        super().__init__()
        self.visual = LSTM(RGB, visual, settings.bidirectional, settings.layer_norm)
        self.audio = LSTM(AUDIO, audio, settings.bidirectional, settings.layer_norm)
        self.width = self.visual.width + self.audio.width

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([self.visual(x[:, :RGB], sizes), self.audio(x[:, RGB:], sizes)], 1)


class LSTM(nn.Module):
    """One layer over packed frames: (N, width) -> (N, D * H)."""

    def __init__(self, width: int, hidden: int, both_ways: bool, layer_norm: bool) -> None:
        super().__init__()
        self.width, self.layer_norm = hidden * (1 + both_ways), layer_norm
        # PyTorch's layer holds the weights, so that cuDNN and our loop use the same ones.
        self.stock = nn.LSTM(width, hidden, bias=not layer_norm, bidirectional=both_ways)
        forget_bias = torch.tensor([0.0, 1, 0, 0]).repeat_interleave(hidden)  # gates i, f, g, o
        if layer_norm:  # a gain and a shift for each gate and for the cell state, per direction
            D = 1 + both_ways
            self.gate_gain = nn.ParameterList(torch.ones(4 * hidden) for _ in range(D))
            # A little noise: on silent audio all would be zero, where the norm's slope explodes.
            self.gate_shift = nn.ParameterList(torch.normal(forget_bias, 0.1) for _ in range(D))
            self.cell_norm = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(D))
        for name, bias in self.stock.named_parameters():
            if name.startswith("bias"):  # it has two biases, which add up
                bias.data.copy_(forget_bias / 2)

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        if x.is_cuda and not self.layer_norm:  # cuDNN computes the same as `scan`
            return self.stock(PackedSequence(x, sizes))[0].data
        directions = range(1 + self.stock.bidirectional)
        return torch.cat([self.scan(x, sizes.tolist(), d) for d in directions], 1)

    def scan(self, x: Tensor, sizes: list[int], direction: int) -> Tensor:
        """The LSTM's equations, forward in time (direction 0) or backward (1)."""
        W, U, *biases = cast(list[Tensor], self.stock.all_weights[direction])
        H, way = U.shape[1], -1 if direction else 1
        b = torch.add(*biases) if biases else None
        projected = F.linear(x, W, b)  # W x + b for all steps at once
        U = U.to(projected.dtype)
        # For speed alone, U gets its gradient from RecurrentGradient, and so is detached below.
        previous: list[Tensor] = []
        steps = RecurrentGradient.apply(projected, U, previous, way).split(sizes)
        h, c, outputs = projected.new_zeros(0, H), W.new_zeros(0, H), []  # c stays float32
        for step in steps[::way]:
            if change := len(step) - len(h):  # drop videos that ended, or start new ones at 0
                h, c = F.pad(h, (0, 0, 0, change)), F.pad(c, (0, 0, 0, change))
            previous.append(h.detach())
            gates = torch.addmm(step, h, U.detach().T)  # W x + b + U h
            if self.layer_norm:  # each gate by itself
                gates = F.layer_norm(gates.view(-1, 4, H), [H]).flatten(1)
                gates = torch.addcmul(self.gate_shift[direction], gates, self.gate_gain[direction])
            i, f, g, o = gates.chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            if self.layer_norm:  # as in the authors' cell, the normalised state is carried on
                c = self.cell_norm[direction](c)
            h = (o.sigmoid() * c.tanh()).to(step.dtype)
            outputs.append(h)
        return torch.cat(outputs[::way])


class RecurrentGradient(torch.autograd.Function):
    """Passes W x through, and on the way back gives U its gradient in one large product.

    gates = W x + U h, so W x receives the gates' gradient, and dU = Σ over steps of dgatesᵀ h.
    Left alone, autograd would make and add up one (4H, H) matrix for every step.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, U: Tensor, previous: list[Tensor], way: int) -> Tensor:
        ctx.previous, ctx.way = previous, way  # the loop fills this list with each step's h
        return projected

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (dgates,) = grads
        return dgates, dgates.T @ torch.cat(ctx.previous[:: ctx.way]), None, None


class MixtureOfExperts(nn.Linear):
    """For each class, p = g₁ σ(e₁) + g₂ σ(e₂) + g₃ · 0, with g = softmax(a). Returns p's logit."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, 2 * classes)  # the experts
        self.gates = nn.Linear(width, 3 * classes, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        e1, e2 = super().forward(input).float().chunk(2, 1)
        a1, a2, a3 = self.gates(input).float().chunk(3, 1)
        # log p - log(1 - p) in log space, where nothing underflows; the softmax's divisor cancels.
        yes1, yes2 = a1 + F.logsigmoid(e1), a2 + F.logsigmoid(e2)
        no = torch.logaddexp(torch.logaddexp(yes1 - e1, yes2 - e2), a3)  # 1 - σ(e) = σ(e) / exp(e)
        return torch.logaddexp(yes1, yes2) - no
