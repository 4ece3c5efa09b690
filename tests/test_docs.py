"""The docs' examples run, and their names exist."""

import doctest
import importlib
import os
import re
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import HERE, audioset, mediapipe, report, scores_in, video


def test_the_walkthrough_runs():
    page = str(HERE / "docs" / "walkthrough.md")
    failed, attempted = doctest.testfile(
        page, False, encoding="utf-8", optionflags=doctest.NORMALIZE_WHITESPACE
    )
    assert attempted and not failed


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (HERE / page).read_text("utf-8"), re.S)
    exec("\n".join(blocks), names := {})
    return names


@pytest.mark.parametrize("page", ["data.md", "python.md"])
def test_the_docs_examples_run(page):
    mediapipe("features.pb")
    names = run_examples(f"docs/{page}")
    assert len(np.unique(names["video"].rgb)) > 100  # the features fill the range of a byte


def test_the_examples_on_audioset_run(capsys):
    audioset()
    os.mkdir("sounds")
    lines = ["name,labels,split"]
    for n, split in enumerate(["train"] * 6 + ["validate", "test"]):
        np.save(f"sounds/s{n}.npy", video(f"s{n}").audio)
        lines.append(f"s{n},{['dog;street', 'cat'][n % 2] * (split != 'test')},{split}")
    Path("labels.csv").write_text("\n".join(lines))
    names = run_examples("docs/edits.md")
    out = capsys.readouterr().out
    assert len(re.findall(r"eval-\d-\d+: Sound, \d+ 0.\d\d, but it is Sound", out)) == 10
    assert re.search(r"s6: .*cat 0.*\(true: dog, street\)", out)
    assert list(scores_in(names["tuned"] / "test.csv")) == ["s7"]
    names = run_examples("README.md")
    assert names["score"] == pytest.approx(report(names["run"])["gap"], 0.02)


def test_the_docs_name_only_what_exists():
    pages = [HERE / "README.md", *HERE.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    modules = "|".join(path.stem for path in [*HERE.glob("*.py"), HERE / "plumbing"])
    names = set(re.findall(rf"`({modules})\.(?!py\b|csv\b)([\w.]+)", text))
    assert len(names) > 20
    for module, name in names:
        attrgetter(name)(importlib.import_module(module))
