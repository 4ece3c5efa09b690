"""Each script of experiments/, on a little synthetic data."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import train
from experiments import (
    baselines,
    benchmark,
    card,
    compare,
    contenders,
    figures,
    memory,
    race,
    sweep,
    table2,
)
from tests.helpers import HERE, TINY, audioset, means, report, shard, video


@pytest.fixture
def run(monkeypatch, capsys):
    """A script's table, as rows of cells."""

    def call(module, *argv):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["script", *map(str, argv)])
        module.main()
        lines = capsys.readouterr().out.splitlines()
        return [line.strip("| ").split(" | ") for line in lines if line and "--:" not in line]

    return call


def test_compare_finds_a_real_effect_and_none_between_seeds(toy, run):
    tries = "--try=--seed 3", "--try=--lr 1e-9 --no-prior-bias"
    _, first, seeds, worse = run(compare, "--data", toy, *TINY, *tries)
    scores = [report(f"runs/attention-{n}")["gap"] for n in (1, 2, 3)]
    assert first[1] == f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"
    assert seeds[2].endswith("no effect shown") and worse[2].endswith("worse")
    _, same, other = run(compare, *(f"runs/attention-{n}" for n in "123789"), "--data", toy)
    assert (same[1], other[1:]) == (first[1], worse[1:]) and "--lr 1e-9" in other[0]


def test_the_interval_covers_no_effect_nineteen_times_in_twenty(monkeypatch):
    rng = np.random.default_rng(0)
    t = rng.standard_t(4, 5000)
    monkeypatch.setattr(
        np.random, "default_rng", lambda _: type("", (), {"standard_t": lambda *_: t})
    )
    rows = np.broadcast_to(rng.normal(0.4, 0.01, (1000, 2, 1, 3)), (1000, 2, 51, 3))
    assert 930 < sum("no effect" in compare.difference(*pair) for pair in rows) < 970


def test_compare_cross_validates_and_needs_four_shards(toy, run):
    header, first, second = run(
        compare, "--data", toy / "train*", *TINY, "--seeds=1", "--try=--clip 2"
    )
    assert header[1] == "GAP of 78 videos" and "no interval" in second[2]
    with pytest.raises(SystemExit, match="4 to cross-validate"):
        run(compare, "--data", toy / "train0000*")


def test_table2(run, monkeypatch):
    monkeypatch.setattr(table2, "SEEDS", range(1))
    table = run(table2, "--data", audioset(), "--hidden", 2, "--epochs", 1)
    assert table[1][0] == "`mlp`" and table[1][-3] == f"{report('runs/mlp-1')['gap']:.3f}"
    assert len(table) == 11


def test_sweep(toy, run, monkeypatch):
    monkeypatch.setattr(sweep, "STEPS", range(1, 20))
    table = run(sweep, "--data", toy, "--runs", 2, "--widest", 2, "--classes", 100)
    assert table[0][0] == "the worst of 2 runs" and float(table[1][1]) <= float(table[2][1])


def test_memory(run):
    small = "--clips", 3, "--seeds", 1, "--hidden", 2, "--epochs", 1
    table = run(memory, "--data", audioset(), *small)
    assert len(table) == 5 and report("runs/mlp-1")["videos"] == 8 and Path("recall.png").exists()
    group = [video(labels=[0, 3]), video(labels=[1, 3]), video(labels=[2, 4])]
    scores = np.array([[0.9, 0.1, 0.8, 0.7, 0.2, 0.6, 0.5]])  # the five best: 0, 2, 3, 5, 6
    assert memory.recall_by_place(scores, [group]).tolist() == [1, 0, 0.5]


@pytest.mark.parametrize("recipe", baselines.RECIPES)
def test_baselines_score_only_held_out_videos(run, recipe):
    videos = [means(f"v{n:03}", [n], "AudioSet") for n in range(4)]
    shard("d/train.tfrecord", *videos[:3])
    shard("d/validate.tfrecord", *videos[2:])
    left_out, score = run(baselines, recipe, "--data", "d")
    assert "leaving out 1" in left_out[0] and score[0].startswith("GAP 0.")


def test_figures_name_a_run_by_its_command(toy, run):
    folder = train.fit("--data", toy, *TINY, "--no-crop", "--train-crops", 1)
    run(figures, "curves", folder)
    (label,) = figures.plt.gcf().legends[0].texts
    assert re.fullmatch(
        "attention-1: python train.py --classes .* --no-crop --train-crops 1", label.get_text()
    )
    run(figures, "method")
    assert Path("method.png").stat().st_size > 9999


@pytest.mark.filterwarnings("ignore:Number of elements")
def test_the_benchmarks_contenders_run(toy, run, monkeypatch):
    def in_this_process(work, entrants, rounds, in_turns=True, cores=0, **shared):
        for title, function, options, *_ in entrants:
            if function.startswith("contenders."):
                one_round = getattr(contenders, function.split(".")[1])(**shared | options)
                print(f"| {title} | {one_round()} |")

    monkeypatch.setattr(benchmark, "race", in_this_process)
    monkeypatch.setattr(contenders, "CLASSES", 100)
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")  # which the benchmark changes
    data = shard("a", *(video(f"v{n:03}", release=2018) for n in range(9)))
    table = run(benchmark, "--only", "read", "step", "job", "--data", data, "--hidden", 2)
    counts = [int(row[1]) for row in table if len(row) == 2]
    assert counts[:7] == [9] * 7 and len(counts) == 17 and all(counts)


@pytest.mark.parametrize("in_turns", [True, False])
def test_a_race_times_other_processes(toy, monkeypatch, capsys, in_turns):
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=":")
    reader = race.Contender("ours", "contenders.our_reader")
    race.race("reading", [reader], 1, in_turns, files=[str(toy / "train0000.tfrecord")])
    assert re.fullmatch(
        r"\| reading \| ours \| [\d,.]+ \| .* \| 1.00 \|\n", capsys.readouterr().out
    )


def test_the_benchmark_times_a_command(capsys):
    benchmark.command("title", "-c", "print('GAP 0.25')")
    assert re.fullmatch(r"\| title \| [\d.]+ \| [\d,]+ \| 0.25 \|\n", capsys.readouterr().out)


@pytest.mark.skipif("TENSORFLOW" not in os.environ, reason="set it to a Python that has TensorFlow")
def test_the_tensorflow_peer(toy):
    program = "import sys; from experiments import tf_data; print(tf_data.reader(sys.argv[1:])())"
    argv = os.environ["TENSORFLOW"], "-c", program, toy / "train0000.tfrecord"
    assert subprocess.check_output(argv, cwd=HERE, text=True) == "13\n"


def test_card_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="sees no GPU"):
        card.main()
