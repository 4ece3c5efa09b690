"""Frames to scores: every model of the paper, as settings of one class.

Shapes: B videos, T frames in the longest, N real frames in all, H units, D directions.
The LSTM reads a batch packed, with no padding, as N rows: every video's first frame, then every
second frame, and so on. `sizes[t]` of the rows belong to step t.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple, cast, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import yt8m
from yt8m import AUDIO, LOWEST, MAX_CLASSES, RGB, STEP, InputError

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


def setting(default: Any, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A dataclass's field, with the help and the range of its flag."""
    return field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass
class Settings:
    """The defaults are the prototype. Each is a flag of train.py, and is saved with the weights."""

    classes: int = setting(MISSING, "default: those of --init, else the release's", 1, MAX_CLASSES)
    encoder: str = setting("lstm", "lstm reads the frames, mlp their mean; see models.ENCODERS")
    hidden: int = setting(1024, "units in a layer; default: by the data, or 1024 for mlp", 1, 8192)
    layers: int = setting(2, "default: two LSTM layers, or one hidden layer in the MLP", 1, 16)
    inputs: Literal["both", "visual", "audio"] = setting("both", "default: what the shards have")
    crop: bool = setting(False, "keep one frame in --stride (Section 4.2)")
    stride: int = setting(5, "of the crop", 1, 300)
    bidirectional: bool = setting(False, "read the frames both ways")
    layer_norm: bool = setting(False, "layer normalisation inside the cell")
    pooling: Literal["last", "three-point", "adaptive"] = setting(
        "last", "the last output, three (Figure 2), or three with learnt weights; default: by model"
    )
    points: int = setting(0, "outputs to pool; the default, 0, means 1 for last, else 3", 0, 300)
    late_fusion: bool = setting(False, "an LSTM each for picture and sound, under one LSTM")
    head: Literal["logistic", "moe"] = setting("logistic", "moe is a mixture of two experts")
    # Here we depart from the authors: see train.AUTHORS.
    normalize: Literal["scaled", "l2"] = setting("scaled", "frames to mean square 1, or length 1")
    prior_bias: bool = setting(True, "start each output bias from its label's frequency (on)")
    dropout: float = setting(0.0, "on the input, and the MLP's output; default: by epochs", 0, 0.95)

    def __post_init__(self) -> None:
        self.points = self.points or (1 if self.pooling == "last" else 3)
        check_settings(self)

    @property
    def crop_stride(self) -> int:
        """A model that does not crop keeps one frame in one."""
        return self.stride if self.crop else 1

    @property
    def width(self) -> int:
        """The features in a frame that the model reads."""
        return COLUMNS[self.inputs].stop - COLUMNS[self.inputs].start


def build(name: str, classes: int, **changes: Any) -> Model:
    """A named model, with any of its `Settings` changed."""
    if name not in MODELS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return Model(Settings(classes, **MODELS[name] | changes))


class Model(nn.Module):
    """Figure 1: frames -> one descriptor for each video -> a logit for each class."""

    def __init__(self, settings: Settings, frequencies: Tensor | None = None) -> None:
        """`frequencies` is the share of videos that have each label: by default, three a video."""
        super().__init__()
        self.settings = settings
        self.gain = nn.Buffer(input_gain(settings))
        self.dropout = nn.Dropout(settings.dropout)
        self.encoder = ENCODERS[settings.encoder](settings.width, settings)
        head = MixtureOfExperts if settings.head == "moe" else nn.Linear
        self.head = head(self.encoder.width, settings.classes)
        if settings.prior_bias:
            start_at_prior(self.head, settings, frequencies)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, 1152) padded frames as stored, and (B,) lengths -> (B, classes) logits."""
        descriptors = self.describe(frames, lengths)
        if self.training:
            return self.head(descriptors).float()
        with in_float32(frames):
            return self.head(descriptors.to(self.gain.dtype))  # 16-bit scores would tie in GAP

    def describe(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, width) descriptors: what the classifiers know of each video."""
        check_not_bytes(frames, self)
        lengths = lengths.cpu()  # where reading them never waits for a GPU
        if self.settings.encoder == "mlp":  # it reads a video of one frame, the mean
            frames, lengths = mean_frame(frames, lengths)[:, None], torch.ones_like(lengths)
        packing = pack(frames, lengths)  # no work is spent on padding
        x = dequantize(packing.drop_padding(frames))  # (N, 1152)
        x = self.normalize(x)
        x *= self.gain
        if self.training:  # one mask for all of a video's frames: a new one each would average out
            masks = self.dropout(x.new_ones(len(frames), x.shape[1]))
            x *= masks.index_select(0, packing.videos)
        return self.encoder(x, packing)

    def normalize(self, features: Tensor) -> Tensor:
        """The columns that the model reads, brought to length 1."""
        settings = self.settings
        parts: list[str] = [settings.inputs]
        if settings.inputs == "both" and (settings.late_fusion or settings.normalize == "scaled"):
            parts = ["visual", "audio"]  # each by itself, as the authors do in late fusion alone
        units = [F.normalize(features[:, COLUMNS[part]], dim=1, eps=1e-6) for part in parts]
        return torch.cat(units, dim=1)


def dequantize(frames: Tensor) -> Tensor:
    """`yt8m.dequantize` for whole frames, on the device. A part of all zero bytes stays zero."""
    if frames.is_floating_point():
        return frames
    features = frames.float()
    for part in COLUMNS["visual"], COLUMNS["audio"]:
        present = frames[..., part].amax(-1, keepdim=True) > 0
        features[..., part].mul_(STEP).add_(LOWEST * present)
    return features


def input_gain(settings: Settings) -> Tensor:
    """What each normalised feature is multiplied by: 1 for the authors."""
    if settings.normalize == "l2":
        return torch.ones(settings.width)
    return torch.cat([feature_gain(RGB), feature_gain(AUDIO)])[COLUMNS[settings.inputs]]


def feature_gain(width: int) -> Tensor:
    """Our departure: a frame of length 1 learns slowly, so scale it to mean square 1.

    The features are whitened principal components, strongest first. Weighting component k by
    1 / √(k + 16) gives back some of that order, which a small training set cannot learn.
    """
    weights = (torch.arange(width) + 16.0).rsqrt()
    return width**0.5 * weights / weights.square().mean().sqrt()


def start_at_prior(head: nn.Linear, settings: Settings, frequencies: Tensor | None) -> None:
    """Our departure: start from each label's frequency, not from a half for every label."""
    if frequencies is None:
        frequencies = torch.full([settings.classes], 3 / (settings.classes + 3))
    else:  # so that even a model that learns nothing ranks the labels by their frequencies
        nn.init.zeros_(head.weight)
    if isinstance(head, MixtureOfExperts):
        head.gates.weight.data /= 10  # nearly even; if quite even, the experts would stay twins
        frequencies = (1.5 * frequencies).clamp(max=0.99)  # the third expert always says no
    head.bias.data.view(-1, settings.classes).copy_(frequencies.logit())


# The paper's first model: average the frames, then classify the average.


def mean_frame(frames: Tensor, lengths: Tensor) -> Tensor:
    """(B, 1152): the mean of each video's real frames."""
    if frames.shape[1] == 1:  # video-level shards hold the mean already
        return dequantize(frames[:, 0])
    real = torch.arange(frames.shape[1]) < lengths[:, None]  # (B, T), False for padding
    return weighted_sum(frames, weights=send(real / lengths[:, None], frames.device))


class MLP(nn.Sequential):
    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        for _ in range(settings.layers):
            self.extend([nn.Linear(width, settings.hidden), nn.ReLU()])
            width = settings.hidden
        self.append(nn.Dropout(settings.dropout))
        self.width = width  # of the descriptor

    def forward(self, x: Tensor, packing: Packing) -> Tensor:  # type: ignore[override]
        return super().forward(packing.restore_padding(x)[:, 0])


# The recurrent models.


class Stack(nn.Module):
    """Stacked LSTM layers (Figure 1), pooled at their end or at three points (Figure 2)."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        hidden, both_ways = settings.hidden, settings.bidirectional
        self.layers = nn.ModuleList()
        if settings.late_fusion:  # the authors' widths at --hidden 1024: 512 and 150, then 1200
            towers = Towers(math.ceil(hidden / 2), math.ceil(hidden * 150 / 1024), settings)
            self.layers.append(towers)
            width, hidden, both_ways = towers.width, round(hidden * 1200 / 1024), False
        for _ in range(settings.layers - len(self.layers)):  # the towers count as a layer
            layer = LSTM(width, hidden, both_ways, settings.layer_norm)
            self.layers.append(layer)
            width = layer.width
        self.width = width  # of the descriptor
        self.directions = 2 if both_ways else 1
        self.points = settings.points
        self.attention = None
        if settings.pooling == "adaptive":  # the authors thought one linear layer too weak
            self.attention = nn.Sequential(
                nn.Linear(self.points * width, 64), nn.Tanh(), nn.Linear(64, self.points)
            )

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        for layer in self.layers:
            x = layer(x, packing.sizes)  # (N, D * H)
        outputs = packing.restore_padding(x)  # (B, T, D * H), NaN past each video's end
        return self.pool(outputs, packing.lengths)

    def pool(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """(B, T, D * H) outputs -> (B, D * H) descriptors."""
        videos = torch.arange(len(outputs), device=outputs.device)[:, None]  # (B, 1)
        at = send(pooling_frames(lengths, self.points), outputs.device)  # (B, points, 2)
        halves = outputs.chunk(self.directions, dim=2)  # (B, T, H) for each direction
        picks = [half[videos, at[..., d]] for d, half in enumerate(halves)]  # (B, points, H) each
        picked = torch.cat(picks, dim=2)
        if self.attention is None:  # the paper's "attention": equal weights
            return picked.mean(1)
        weights = self.attention(picked.flatten(1)).softmax(1)  # (B, points)
        return (weights[..., None] * picked).sum(1)


def pooling_frames(lengths: Tensor, points: int) -> Tensor:
    """Figure 2: (B, points, 2) frames that each direction reads at its step ⌈k T / points⌉.

    T is each video's own length. For T = 7, the forward pass gives frames 3, 5 and 7 and the
    backward pass 5, 3 and 1. The result counts from 0, so it is one less.
    """
    T, k = lengths[:, None], torch.arange(1, points + 1)
    steps = torch.ceil(k * T / points).long()
    forward, backward = steps - 1, T - steps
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

    def __init__(self, width: int, hidden: int, both_ways: bool, layer_norm: bool) -> None:
        super().__init__()
        self.directions = D = 2 if both_ways else 1
        self.width = D * hidden
        self.layer_norm = layer_norm
        # PyTorch's layer holds the weights, so that cuDNN and our loop use the same ones.
        self.stock = nn.LSTM(width, hidden, bias=not layer_norm, bidirectional=both_ways)
        # As the authors do, start the forget gate's bias at 1. The gates' order is i, f, g, o.
        forget_bias = torch.tensor([0.0, 1, 0, 0]).repeat_interleave(hidden)
        for name, bias in self.stock.named_parameters():
            if name.startswith("bias"):  # PyTorch keeps two biases and adds them
                bias.data.copy_(forget_bias / 2)
        if layer_norm:
            self.gate_gain = nn.ParameterList(torch.ones(4 * hidden) for _ in range(D))
            # A little noise: on silent audio all would be zero, where the norm's slope explodes.
            self.gate_shift = nn.ParameterList(torch.normal(forget_bias, 0.1) for _ in range(D))
            self.cell_norm = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(D))

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        # If you edit `scan` or `cell`, delete the next two lines: they give a GPU cuDNN's LSTM.
        if x.is_cuda and not self.layer_norm and len(sizes) <= CUDNN_STEPS:
            return self.stock(PackedSequence(x, sizes))[0].data
        passes = [self.scan(x, sizes.tolist(), d) for d in range(self.directions)]
        return torch.cat(passes, dim=1)

    def scan(self, x: Tensor, sizes: list[int], direction: int) -> Tensor:
        """Run the cell forward in time (direction 0) or backward (1).

        For one video this is: for x in frames: h, c = cell(W x + U h + b, c).
        `plain_lstm` in test_yt8m.py is that loop. Here each step takes all the running videos.
        """
        W, U, *biases = cast(list[Tensor], self.stock.all_weights[direction])
        b = biases[0] + biases[1] if biases else None  # PyTorch keeps two
        way = -1 if direction else 1
        norm = self.cell_norm[direction] if self.layer_norm else nn.Identity()
        recurrence = Recurrence(F.linear(x, W, b), U, sizes)  # W x + b, for all steps at once
        h = c = W.new_zeros(0, U.shape[1])  # no video has started yet
        outputs = []
        for t in range(len(sizes))[::way]:
            gates = recurrence.gates(t, h)  # W x + b + U h
            if self.layer_norm:
                gates = self.normalize_gates(gates, direction)
            h, c = cell(gates, resize(c, sizes[t]), norm)
            h = h.to(recurrence.U.dtype)  # in mixed precision, only c stays float32
            outputs.append(h)
        return torch.cat(outputs[::way])

    def normalize_gates(self, gates: Tensor, direction: int) -> Tensor:
        """As in the authors' cell: each of the four by itself, then a learnt gain and shift."""
        each = gates.unflatten(1, (4, -1))  # (videos, 4, H)
        normal = F.layer_norm(each, each.shape[2:]).flatten(1)
        return torch.addcmul(self.gate_shift[direction], normal, self.gate_gain[direction])


def resize(state: Tensor, videos: int) -> Tensor:
    """Drop the videos that have ended or, going backward, start new ones at zero."""
    return state if len(state) == videos else F.pad(state, (0, 0, 0, videos - len(state)))


class Towers(nn.Module):
    """Late fusion's first layer: visual and audio each get an LSTM of their own."""

    def __init__(self, visual: int, audio: int, settings: Settings) -> None:
        super().__init__()
        self.visual = LSTM(RGB, visual, settings.bidirectional, settings.layer_norm)
        self.audio = LSTM(AUDIO, audio, settings.bidirectional, settings.layer_norm)
        self.width = self.visual.width + self.audio.width

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        return torch.cat([self.visual(x[:, :RGB], sizes), self.audio(x[:, RGB:], sizes)], dim=1)


class MixtureOfExperts(nn.Linear):
    """The authors' other head. For each class, p = g₁ σ(e₁) + g₂ σ(e₂) + g₃ · 0; g = softmax(a)."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, 2 * classes)  # the experts
        self.gates = nn.Linear(width, 3 * classes, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        e1, e2 = super().forward(input).float().chunk(2, dim=1)
        a1, a2, a3 = self.gates(input).float().chunk(3, dim=1)
        # 1 - p = g₁ σ(-e₁) + g₂ σ(-e₂) + g₃.
        # The logit, log p - log(1 - p), all in log space. The softmax's divisor cancels.
        yes1, yes2 = a1 + F.logsigmoid(e1), a2 + F.logsigmoid(e2)
        no1, no2 = yes1 - e1, yes2 - e2  # 1 - σ(e) = σ(e) / exp(e)
        return torch.logaddexp(yes1, yes2) - torch.logaddexp(torch.logaddexp(no1, no2), a3)


# Each takes the width of a frame and the settings, and gives its descriptor's `width`.
ENCODERS: dict[str, Callable[[int, Settings], Any]] = {"lstm": Stack, "mlp": MLP}


# Checks.

CUDNN_STEPS = 65_535  # the longest sequence that it takes


def check_not_bytes(frames: Tensor, model: Model) -> None:
    """Floats are taken as dequantised. A GPU is asked once for each model, since we must wait."""
    if not frames.is_floating_point() or frames.is_meta or vars(model).get("checked_on_gpu"):
        return
    if yt8m.like_bytes(frames[0, 0].detach().float()):
        raise InputError(f"{yt8m.LIKE_BYTES} (models.dequantize)")
    vars(model)["checked_on_gpu"] = frames.is_cuda


def check_values(table: type, values: dict[str, Any]) -> None:
    """Values for some fields of a dataclass, against the choices or the range of each."""
    for declared in fields(table):
        if declared.name not in values:
            continue
        value, flag = values[declared.name], "--" + declared.name.replace("_", "-")
        known = get_args(declared.type) if get_origin(declared.type) is Literal else ()
        if known and value not in known:
            raise InputError(f"there is no {flag} {value}; choose from {known}")
        yt8m.check_range(flag, value, *declared.metadata.get("range", (-math.inf,)))


def check_settings(settings: Settings) -> None:
    check_values(Settings, vars(settings))
    if settings.encoder not in ENCODERS:
        raise InputError(f"there is no --encoder {settings.encoder}; choose from {(*ENCODERS,)}")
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

    def restore_padding(self, packed: Tensor, padding: float = math.nan) -> Tensor:
        """(N, width) -> (B, T, width). With NaN, whatever reads the padding fails loudly."""
        padded = packed.new_full((len(self.lengths) * self.T, packed.shape[1]), padding)
        return padded.index_copy_(0, self.places, packed).unflatten(0, (-1, self.T))


def pack(frames: Tensor, lengths: Tensor) -> Packing:
    B, T, _ = frames.shape
    numbers = torch.arange(B * T).view(B, T)  # pack these, to learn where each frame comes from
    packed = pack_padded_sequence(numbers, lengths, batch_first=True, enforce_sorted=False)
    places = send(packed.data, frames.device)
    return Packing(lengths, T, packed.batch_sizes, places // T, places)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU to the device. Only CUDA can be trusted to finish the copy while we go on."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def in_float32(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def weighted_sum(frames: Tensor, weights: Tensor) -> Tensor:
    """Σ over t of weights[b, t] · dequantize(frames)[b, t]. That is linear, so it can come last."""
    # A CPU is fastest on as many videos as fit in its cache. A GPU pays for each operation.
    n = len(frames) if frames.is_cuda else math.ceil(1200 / frames.shape[1])
    chunks = zip(weights[:, None].split(n), frames.split(n), strict=True)
    floats = torch.empty_like(frames[:n], dtype=torch.float32)  # reused, as new memory is slow
    with in_float32(frames):
        sums = torch.cat([w @ floats[: len(x)].copy_(x) for w, x in chunks])[:, 0]
    if frames.is_floating_point():
        return sums
    sums *= STEP
    for part in COLUMNS["visual"], COLUMNS["audio"]:
        present = frames[..., part].amax(-1) > 0
        sums[:, part] += LOWEST * (weights * present).sum(1, keepdim=True)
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
        first, h = not len(h), resize(h, len(self.states[t]))
        self.states[t].copy_(h.detach())
        if first:  # h is all zeros
            return self.projected[t]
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
