"""Devices and precisions. The tests with `cuda` in their names need a GPU, and skip without."""

import copy
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import data
import gap
import models
import train
from plumbing.running import checkpoints, machine
from plumbing.running.flags import Options
from test_yt8m import VARIANTS, random_batch
from tests.helpers import TINY, command, interrupt, refused, report, rows, shard, video

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class OneDevice(TorchFunctionMode):
    """As strict as a GPU: only single numbers may come from the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        devices = {x.device for x in given if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name, changes", VARIANTS)
def test_no_operation_mixes_devices(name, changes):
    frames, lengths = random_batch([2, 6])
    model = models.build(name, classes=6, hidden=8, dropout=0.1, **changes).to("meta")
    with OneDevice():
        model(frames.to("meta"), lengths).sum().backward()
        assert train.average_crops(model.eval(), frames.to("meta"), lengths, crops=2).is_meta
        with pytest.raises(AssertionError):
            lengths.to("meta") + lengths


@cuda
@pytest.mark.parametrize("name, changes", VARIANTS)
def test_cuda_computes_what_the_cpu_does(name, changes):
    frames, lengths = random_batch([2, 11, 1, 7])
    model, results = models.build(name, classes=6, hidden=8, **changes), []
    with machine.Machine(Options(device="cuda", float32=True)).working():
        for net, x in (copy.deepcopy(model).cuda(), frames.cuda()), (model, frames):
            logits = net(x, lengths)
            results.append([logits, *torch.autograd.grad(logits.sum(), net.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3, check_device=False)


@cuda
def test_cuda_reads_a_video_that_is_too_long_for_cudnn():
    frames, lengths = random_batch([models.CUDNN_STEPS + 1])
    model = models.build("prototype", classes=2, hidden=2, layers=1).requires_grad_(False)
    with machine.Machine(Options(device="cuda", float32=True)).working():
        on_cpu = model(frames, lengths)
        on_gpu = model.cuda()(frames.cuda(), lengths)
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_mixed_precision_learns_as_float32_does(device):
    data.synthesize("d", shards=5, videos=200, frames=range(20, 30))
    small = "--data", "d", "--classes", 100, "--hidden", 48, "--batch-size", 32, "--epochs", 8
    run = train.fit(*small, "--device", device)
    (batch,) = data.loader("d/validate*", 200, classes=100)
    frequencies = gap.gap(batch.labels.sum(0).expand(200, -1), batch.labels)
    score = report(run)["gap"]
    assert score > 3 * frequencies and score > 0.35
    assert rows(run / "log.csv")[-1]["videos"] == "8000" and len(rows(run / "test.csv")) == 200
    assert score > report(train.fit(*small, "--device", device, "--float32"))["gap"] - 0.05
    on_cpu = train.fit("--data", "d", "--predict", run, "--device", "cpu", "--float32")
    assert report(on_cpu)["gap"] == pytest.approx(score, 0.02)


@pytest.fixture
def float16(monkeypatch):
    monkeypatch.setattr(machine, "fast_precision", lambda *_: torch.float16)


def test_float16_trains_with_the_cpus_scaler(toy, trained, float16):
    losses = [float(row["loss"]) for row in rows(train.fit("--data", toy, *TINY) / "log.csv")]
    assert losses[0] == pytest.approx(float(rows(trained / "log.csv")[0]["loss"]), 0.01)
    assert sum(losses[10:]) < sum(losses[:10])


@pytest.mark.parametrize("flags", ["", "--authors", "--model mlp --classes 4716"])
def test_a_run_of_one_step_learns_in_float16(float16, flags):
    shard("a", video())
    run = train.fit("--data", "a", "--classes", 2, "--hidden", 4, "--epochs", 1, *flags.split())
    assert checkpoints.read(run)["kept"]["AdamW"]["state"]["head.bias"]["step"] == 1


@pytest.mark.parametrize(
    "name, native, dtype",
    [
        ("attention", True, torch.float16),
        ("layernorm", True, torch.bfloat16),
        ("mlp", True, torch.bfloat16),
        ("layernorm", False, torch.float32),
    ],
)
def test_only_cudnn_gets_float16(monkeypatch, name, native, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert machine.fast_precision(torch.device("cuda"), models.build(name, 2, hidden=2)) == dtype


@pytest.fixture
def a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_a_card_with_an_old_driver(a_card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "README's table" in refused("--demo", "--device", "cuda")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_python_calls_start_workers_unasked_only_by_forking(a_card, monkeypatch, method):
    monkeypatch.setattr(machine, "START", method)
    assert bool(machine.Machine(Options()).workers) == (method == "fork")
    assert machine.Machine(Options(), by_command=True).workers


def test_float32_is_float32_whatever_the_caller_has_set(monkeypatch):
    switches = torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with machine.Machine(Options(float32=True)).working():
        assert {switch.fp32_precision for switch in switches} == {"ieee"}
    assert {switch.fp32_precision for switch in switches} == {"tf32"}
    monkeypatch.undo()
    assert torch.backends.cuda.matmul.fp32_precision == "none"


@cuda
@pytest.mark.parametrize("flags", ["", "--model prototype --layer-norm --authors"])
def test_cuda_continues_exactly_and_saves_for_any_machine(toy, flags):
    argv = "--data", toy, *TINY, "--device", "cuda", *flags.split()
    interrupt(command, *argv, "--out", "run")
    command(*argv, "--out", "run")
    assert report("run")["gap"] == pytest.approx(report(train.fit(*argv))["gap"], 0.02)
    places = set()
    torch.load("run/checkpoint.pt", lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}


@pytest.mark.parametrize("name", ["mlp", "attention"])
@cuda
def test_cuda_launches_no_more_for_more_videos_or_crops(name):
    def operations(videos, crops):
        frames, lengths = random_batch([20] * videos)
        with Counting() as counted:
            train.average_crops(model, frames.cuda(), lengths, crops)
        return counted.calls

    model = models.build(name, classes=6, hidden=8).cuda().eval()
    assert operations(2, 2) == operations(99, 5)


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls += isinstance(result, torch.Tensor) and result.is_cuda
        return result


@pytest.mark.parametrize("epochs", [1, 50])  # too short for the scale to collapse, and not
def test_a_run_whose_steps_are_all_skipped_stops(toy, float16, monkeypatch, capsys, epochs):
    def overflowing(logits, labels, usual=train.cross_entropy):
        logits.register_hook(lambda gradient: gradient * math.inf)
        return usual(logits, labels)

    monkeypatch.setattr(train, "cross_entropy", overflowing)
    for _ in range(2):  # nor is it finished the second time
        assert "--float32" in refused("--data", toy, *TINY, "--epochs", epochs)
    assert "epoch 3" not in capsys.readouterr().out
