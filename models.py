"""Frames to scores: every model of the paper, as settings of one class.

Shapes: B videos, T frames in the longest, N real frames in all, H units, D directions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from plumbing import InputError
from yt8m import AUDIO, LOWEST, RGB, STEP

BILSTM = {"crop": True, "bidirectional": True}
MODELS: dict[str, dict[str, Any]] = {  # each says how it differs from the prototype
    "mlp": {"encoder": "mlp", "layers": 1},
    "prototype": {},  # Figure 1
    "visual": {"inputs": "visual"},
    "cropped": {"crop": True},  # Section 4.2
    "bilstm": BILSTM,
    "layernorm": BILSTM | {"layer_norm": True},
    "attention": BILSTM | {"pooling": "three-point"},  # Figure 2; Table 2 ends here
    "adaptive": BILSTM | {"pooling": "adaptive"},  # the paper considers it
    "late-fusion": BILSTM | {"late_fusion": True},  # from the authors' slides
}
COLUMNS = {"visual": slice(0, RGB), "audio": slice(RGB, RGB + AUDIO), "both": slice(0, RGB + AUDIO)}


@dataclass
class Settings:
    """The defaults are the prototype. Each is a flag of train.py, and is saved with the weights."""

    classes: int
    encoder: Literal["lstm", "mlp"] = "lstm"
    hidden: int = 1024
    layers: int = 2
    inputs: Literal["both", "visual", "audio"] = "both"
    crop: bool = False  # whether the caller keeps only one frame in `stride`
    stride: int = 5
    bidirectional: bool = False
    layer_norm: bool = False
    pooling: Literal["last", "three-point", "adaptive"] = "last"
    points: int = 0  # outputs to pool; 0 stands for the usual number: one for "last", else three
    late_fusion: bool = False
    head: Literal["logistic", "moe"] = "logistic"
    # These depart from the authors, who have "l2", False, False and 0.
    normalize: Literal["scaled", "l2"] = "scaled"
    prior_bias: bool = True
    tuned_start: bool = True  # of the LSTM's weights; it is made for scaled frames only
    dropout: float = 0.0  # for training, flags.choose_recipe sets it

    def __post_init__(self) -> None:
        self.points = self.points or (1 if self.pooling == "last" else 3)
        check_settings(self)

    @property
    def crop_stride(self) -> int:
        """A model that does not crop keeps one frame in one."""
        return self.stride if self.crop else 1


def build(name: str, classes: int, **changes: Any) -> "Model":
    """A named model, with any of its `Settings` changed."""
    if name not in MODELS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return Model(Settings(classes, **MODELS[name] | changes))


class Model(nn.Module):
    """Figure 1: frames -> one descriptor for each video -> a logit for each class."""

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, 1152) padded frames as stored, and (B,) lengths -> (B, classes) logits."""
        descriptors = self.describe(frames, lengths)
        if self.training:
            return self.head(descriptors).float()
        with torch.autocast("cuda" if frames.is_cuda else "cpu", enabled=False):
            return self.head(descriptors.to(self.head.bias.dtype))  # 16-bit scores would tie in GAP

    def describe(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, width) descriptors: what the classifiers know of each video."""
        lengths = lengths.cpu()  # where reading them never waits for a GPU
        if isinstance(self.encoder, MLP):
            means = mean_frame(frames, lengths)  # (B, 1152)
            x = self.dropout(self.normalize(means) * self.gain)
            return self.dropout(self.encoder(x))
        packing = pack(frames, lengths)  # no work is spent on padding
        x = dequantize(packing.drop_padding(frames))  # (N, 1152)
        x = self.normalize(x)
        x *= self.gain
        # One dropout mask for all of a video's frames: a new one each frame would average out.
        masks = self.dropout(x.new_ones(len(frames), x.shape[1]))
        x *= masks.index_select(0, packing.videos)
        return self.encoder(x, packing)

    def normalize(self, features: Tensor) -> Tensor:
        """The columns that the model reads, with each of its `parts` brought to length 1."""
        units = [F.normalize(features[:, part], dim=1, eps=1e-6) for part in self.parts]
        return torch.cat(units, dim=1)

    def __init__(self, settings: Settings, frequencies: Tensor | None = None) -> None:
        """`frequencies` is the share of videos that have each label: by default, three a video."""
        super().__init__()
        self.settings = settings
        self.parts = [COLUMNS[settings.inputs]]
        # The authors normalise visual and audio apart only in late fusion.
        if settings.inputs == "both" and (settings.late_fusion or settings.normalize == "scaled"):
            self.parts = [COLUMNS["visual"], COLUMNS["audio"]]
        gain = torch.cat([feature_gain(RGB), feature_gain(AUDIO)])[COLUMNS[settings.inputs]]
        self.gain = nn.Buffer(gain if settings.normalize == "scaled" else torch.ones_like(gain))
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = (MLP if settings.encoder == "mlp" else Stack)(len(gain), settings)
        head = MixtureOfExperts if settings.head == "moe" else nn.Linear
        self.head = head(self.encoder.width, settings.classes)
        if settings.prior_bias:  # our departure: start at each label's odds, not at even odds
            if frequencies is None:
                frequencies = torch.full([settings.classes], 3 / (settings.classes + 3))
            self.head.bias.data.view(-1, settings.classes).copy_(frequencies.logit())


def dequantize(frames: Tensor) -> Tensor:
    """`yt8m.dequantize` for whole frames, on the device. A part of all zero bytes stays zero."""
    if frames.is_floating_point():
        return frames
    features = frames.float()
    for part in COLUMNS["visual"], COLUMNS["audio"]:
        present = frames[..., part].amax(-1, keepdim=True) > 0
        features[..., part].mul_(STEP).add_(LOWEST * present)
    return features


def feature_gain(width: int) -> Tensor:
    """Our departure: a frame of length 1 learns slowly, so scale it to mean square 1.

    The features are whitened principal components, strongest first. Weighting component k by
    1 / √(k + 16) gives back some of that order, which a small training set cannot learn.
    """
    weights = (torch.arange(width) + 16.0).rsqrt()
    return width**0.5 * weights / weights.square().mean().sqrt()


# The paper's first model: average the frames, then classify the average.


def mean_frame(frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, 1152): the mean of each video's real frames."""
    if frames.is_floating_point():
        real = real_frames(frames, lengths)
        sums = (frames * real[..., None]).sum(1)
    else:
        sums = sum_bytes(frames, lengths)
    return sums / lengths[:, None].to(frames.device, non_blocking=True)


class MLP(nn.Sequential):
    width: int  # of the descriptor

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        for _ in range(settings.layers):
            self.extend([nn.Linear(width, settings.hidden), nn.ReLU()])
            width = settings.hidden
        self.width = width


# The recurrent models.


class Stack(nn.Module):
    """Stacked LSTM layers (Figure 1), pooled at their end or at three points (Figure 2)."""

    width: int  # of the descriptor

    def forward(self, x: Tensor, packing: "Packing") -> Tensor:
        for layer in self.layers:
            x = layer(x, packing.sizes)  # (N, D * H)
        outputs = packing.restore_padding(x)  # (B, T, D * H), NaN past each video's end
        return self.pool(outputs, packing.lengths)

    def pool(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, D * H) outputs -> (B, D * H) descriptors."""
        videos = torch.arange(len(outputs), device=outputs.device)[:, None]
        at = pooling_frames(lengths, self.points).to(outputs.device, non_blocking=True)
        halves = outputs.chunk(self.directions, dim=2)  # each direction has its own points
        picked = torch.cat([half[videos, at[..., d]] for d, half in enumerate(halves)], dim=2)
        if self.attention is None:  # the paper's "attention": equal weights
            return picked.mean(1)  # over (B, points, D * H)
        weights = self.attention(picked.flatten(1)).softmax(1)  # (B, points)
        return (weights[..., None] * picked).sum(1)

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
        if settings.tuned_start and settings.normalize == "scaled":
            for depth, module in enumerate(self.layers):
                for lstm in module.children() if isinstance(module, Towers) else [module]:
                    cast(LSTM, lstm).tune_start(first_layer=depth == 0)
        self.width = width
        self.directions = 2 if both_ways else 1
        self.points = settings.points
        self.attention = None
        if settings.pooling == "adaptive":  # the authors thought one linear layer too weak
            self.attention = nn.Sequential(
                nn.Linear(self.points * width, 64), nn.Tanh(), nn.Linear(64, self.points)
            )


def pooling_frames(lengths: Tensor, points: int) -> Tensor:
    """Figure 2: (B, points, 2) frames, from 0, that each direction reads at step ⌈k L / points⌉.

    L is each video's own length. For L = 7: forward 2, 4 and 6; backward 4, 2 and 0.
    """
    L, k = lengths[:, None], torch.arange(1, points + 1)
    steps = torch.ceil(k * L / points).long()
    forward, backward = steps - 1, L - steps
    return torch.stack([forward, backward], dim=2)


def cell(gates: Tensor, c: Tensor, norm: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """One LSTM step. `norm` is layer normalisation, or does nothing.

    i, f, g, o = W x + U h + b            (the `gates`)
    c' = norm(σ(f) · c + σ(i) · tanh(g))
    h' = σ(o) · tanh(c')
    """
    i, f, g, o = gates.chunk(4, dim=1)
    c = norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
    h = o.sigmoid() * c.tanh()
    return h, c


class LSTM(nn.Module):
    """One layer: (N, width) -> (N, D * H). At step t, `sizes[t]` videos are still running."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        if x.is_cuda and not self.layer_norm:  # cuDNN computes the same as `scan` and `cell`
            return self.stock(PackedSequence(x, sizes))[0].data
        passes = [self.scan(x, sizes.tolist(), d) for d in range(self.directions)]
        return torch.cat(passes, dim=1)

    def scan(self, x: Tensor, sizes: list[int], direction: int) -> Tensor:
        """Run the cell forward in time (direction 0) or backward (1)."""
        W, U, *biases = cast(list[Tensor], self.stock.all_weights[direction])
        b = biases[0] + biases[1] if biases else None  # PyTorch keeps two
        way = -1 if direction else 1
        norm = self.cell_norm[direction] if self.layer_norm else nn.Identity()
        recurrence = Recurrence(F.linear(x, W, b), U, sizes)  # W x + b, for all steps at once
        h = c = W.new_zeros(0, U.shape[1])
        outputs = []
        for t in range(len(sizes))[::way]:
            h, c = resize(h, sizes[t]), resize(c, sizes[t])
            gates = recurrence.gates(t, h)  # W x + b + U h
            if self.layer_norm:
                gates = self.normalize_gates(gates, direction)
            h, c = cell(gates, c, norm)
            h = h.to(recurrence.U.dtype)  # in mixed precision, only c stays float32
            outputs.append(h)
        return torch.cat(outputs[::way])

    def normalize_gates(self, gates: Tensor, direction: int) -> Tensor:
        """As in the authors' cell: each of the four by itself, then a learnt gain and shift."""
        each = gates.unflatten(1, (4, -1))  # (videos, 4, H)
        normal = F.layer_norm(each, each.shape[2:]).flatten(1)
        return torch.addcmul(self.gate_shift[direction], normal, self.gate_gain[direction])

    def __init__(self, width: int, hidden: int, both_ways: bool, layer_norm: bool) -> None:
        super().__init__()
        self.directions = D = 2 if both_ways else 1
        self.width = D * hidden
        self.layer_norm = layer_norm
        # PyTorch's layer holds the weights, so that cuDNN and our loop use the same ones.
        self.stock = nn.LSTM(width, hidden, bias=not layer_norm, bidirectional=both_ways)
        forget_bias = torch.tensor([0.0, 1, 0, 0]).repeat_interleave(hidden)  # gates i, f, g, o
        for name, bias in self.stock.named_parameters():
            if name.startswith("bias"):  # the two add up
                bias.data.copy_(forget_bias / 2)
        if layer_norm:
            self.gate_gain = nn.ParameterList(torch.ones(4 * hidden) for _ in range(D))
            # A little noise: on silent audio all would be zero, where the norm's slope explodes.
            self.gate_shift = nn.ParameterList(torch.normal(forget_bias, 0.1) for _ in range(D))
            self.cell_norm = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(D))

    @torch.no_grad()
    def tune_start(self, first_layer: bool) -> None:
        """Our departure: start as running means of the frames, with the output gates open."""
        for direction in range(self.directions):
            W, _, *biases = cast(list[Tensor], self.stock.all_weights[direction])
            bias = biases[0] if biases else self.gate_shift[direction]
            i, f, _, o = bias.view(4, self.stock.hidden_size)
            o += 2
            if first_layer:
                # σ(log n) = n / (n + 1), so a unit averages over about n steps: up to a whole crop.
                log_n = torch.empty_like(f).uniform_(1, 45).log()
                f += log_n - 1  # in place of the usual 1
                i -= log_n
                # PyTorch scales W by the units, not the inputs, which saturates a narrow layer.
                W.uniform_(-1, 1).div_(W.shape[1] ** 0.5)
            if self.layer_norm:  # at a gain of 1, the normalised memory saturates tanh(c)
                cast(Tensor, self.cell_norm[direction].weight).fill_(0.3)


def resize(state: Tensor, videos: int) -> Tensor:
    """Drop the videos that have ended or, going backward, start new ones at zero."""
    return state if len(state) == videos else F.pad(state, (0, 0, 0, videos - len(state)))


class Towers(nn.Module):
    """Late fusion's first layer: visual and audio each get an LSTM of their own."""

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([self.visual(x[:, :RGB], sizes), self.audio(x[:, RGB:], sizes)], dim=1)

    def __init__(self, visual: int, audio: int, settings: Settings) -> None:
        super().__init__()
        self.visual = LSTM(RGB, visual, settings.bidirectional, settings.layer_norm)
        self.audio = LSTM(AUDIO, audio, settings.bidirectional, settings.layer_norm)
        self.width = self.visual.width + self.audio.width


class MixtureOfExperts(nn.Linear):
    """The authors' other head. For each class, p = g₁ σ(e₁) + g₂ σ(e₂) + g₃ · 0; g = softmax(a)."""

    def forward(self, input: Tensor) -> Tensor:
        e1, e2 = super().forward(input).float().chunk(2, dim=1)
        a1, a2, a3 = self.gates(input).float().chunk(3, dim=1)
        # The logit, log p - log(1 - p), all in log space. The softmax's divisor cancels.
        yes1, yes2 = a1 + F.logsigmoid(e1), a2 + F.logsigmoid(e2)
        no1, no2 = yes1 - e1, yes2 - e2  # 1 - σ(e) = σ(e) / exp(e)
        return torch.logaddexp(yes1, yes2) - torch.logaddexp(torch.logaddexp(no1, no2), a3)

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, 2 * classes)  # the experts
        self.gates = nn.Linear(width, 3 * classes, bias=False)


# Checks.


def check_settings(settings: Settings) -> None:
    for field in fields(settings):
        value, known = getattr(settings, field.name), get_args(field.type)
        if known and value not in known:
            raise InputError(f"there is no {field.name} {value!r}; choose from {', '.join(known)}")
        if field.type is int and value < 1:
            raise InputError(f"{field.name} is {value}; give 1 or more")
    if settings.pooling == "last" and settings.points > 1:
        raise InputError("the last output is one point; for more, add --pooling three-point")
    names = "crop", "bidirectional", "layer_norm", "late_fusion"
    recurrent = [name for name in names if getattr(settings, name)]
    recurrent += ["pooling"] if settings.pooling != "last" else []
    if settings.encoder == "mlp" and recurrent:
        raise InputError(
            f"the MLP sees only the mean frame, so the settings {', '.join(recurrent)} "
            "mean nothing to it; use an LSTM, or --model mlp alone"
        )
    if settings.late_fusion and (settings.inputs != "both" or settings.layers < 2):
        raise InputError("late fusion needs two layers or more, and both picture and sound")


# The rest is for speed. It gives what a plain loop over one video at a time would.


class Packing(NamedTuple):
    """A batch's N real frames: all first frames, then all second frames, ..., longest video first.

    For lengths [2, 3]: sizes is [2, 2, 1], videos [1, 0, 1, 0, 1] and places [3, 0, 4, 1, 5].
    """

    lengths: Tensor  # (B,)
    T: int
    sizes: Tensor  # the number of videos still running at each step
    videos: Tensor  # (N,) the video of each
    places: Tensor  # (N,) where each lies among the B * T padded frames

    def drop_padding(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def restore_padding(self, packed: Tensor) -> Tensor:
        """The padding is NaN, so that whatever reads it by mistake fails loudly."""
        padded = packed.new_full((len(self.lengths) * self.T, packed.shape[1]), math.nan)
        return padded.index_copy_(0, self.places, packed).unflatten(0, (-1, self.T))


def pack(frames: Tensor, lengths: Tensor) -> Packing:
    B, T, _ = frames.shape
    numbers = torch.arange(B * T).view(B, T)  # pack these, to learn where each frame comes from
    packed = pack_padded_sequence(numbers, lengths, batch_first=True, enforce_sorted=False)
    places = packed.data.to(frames.device, non_blocking=True)
    return Packing(lengths, T, packed.batch_sizes, places // T, places)


def real_frames(frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, T) bool: False for padding."""
    real = torch.arange(frames.shape[1]) < lengths[:, None]
    return real.to(frames.device, non_blocking=True)


def sum_bytes(frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, 1152): the sum of `dequantize` over the real frames, without a float for each byte."""
    real = real_frames(frames, lengths)
    totals = torch.stack(
        [v[:T].sum(0, dtype=torch.int32) for v, T in zip(frames, lengths.tolist(), strict=True)]
    )
    sums = totals * STEP
    for part in COLUMNS["visual"], COLUMNS["audio"]:
        present = real & (frames[..., part].amax(-1) > 0)
        sums[:, part] += LOWEST * present.sum(1, keepdim=True)
    return sums


class Recurrence:
    """gates(t, h) = projected[t] + U h, with U's gradient taken once for all the steps."""

    def __init__(self, projected: Tensor, U: Tensor, sizes: list[int]) -> None:
        U = U.to(projected.dtype)
        states = projected.new_empty(len(projected), U.shape[1])  # (N, H), filled by `gates`
        self.projected = RecurrentGradient.apply(projected, U, states).split(sizes)
        self.states = states.data.split(sizes)
        self.U = U.detach()

    def gates(self, t: int, h: Tensor) -> Tensor:
        self.states[t].copy_(h.detach())
        return torch.addmm(self.projected[t], h, self.U.T)


class RecurrentGradient(torch.autograd.Function):
    """Passes W x through, and on the way back gives U its gradient in one large product.

    gates = W x + U h, so W x receives the gates' gradient, and dU = Σ over steps of dgatesᵀ h.
    Left alone, autograd would make and add up one (4H, H) matrix for every step.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, U: Tensor, states: Tensor) -> Tensor:
        ctx.save_for_backward(states)
        return projected

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("our LSTM has no second derivative; do not use create_graph=True")
        (dgates,), (states,) = grads, ctx.saved_tensors
        return dgates, dgates.T @ states, None
