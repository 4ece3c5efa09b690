"""The code that a run was trained by: train.py, and every file of the user's that it imports."""

import ast
import functools
import importlib.util
import sysconfig
import time
from pathlib import Path

from plumbing import IMPORTED_AT
from plumbing.running.checkpoints import digest

OURS = {"data", "gap", "models", "yt8m"}  # they count even when they are installed
LIBRARIES = {"plumbing", "numpy", "torch", "tfrecord", "google"}  # and these never do


def digest_of(script: str) -> str:
    texts, waiting = {}, [Path(script)]
    while waiting:
        if (file := waiting.pop()) not in texts:
            texts[file], imported = read(file.read_bytes())
            waiting += [*files_of(name) for name in imported - LIBRARIES]
    # A file that was saved after we started may or may not be what runs here.
    unsure = any(IMPORTED_AT < file.stat().st_mtime <= time.time() for file in texts)
    return digest([sorted(texts.values()), IMPORTED_AT if unsure else None])


def files_of(name: str) -> list[Path]:
    """Of a top-level module or package, unless it came with Python or from an installer."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # it was made in memory
        return []
    places = map(Path, spec.submodule_search_locations or [spec.origin or "-"] if spec else [])
    own = [place for place in places if name in OURS or not is_installed(place)]
    return [file for place in own for file in [place, *place.rglob("*.py")] if file.suffix == ".py"]


def is_installed(path: Path) -> bool:
    with_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    return with_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@functools.cache
def read(source: bytes) -> tuple[str, set[str]]:
    """The text without its comments, docstrings and layout, and the names that it imports."""
    try:
        tree, imported = ast.parse(source), set[str]()
    except SyntaxError:  # a file of the user's package that nothing imports
        return str(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported.add(node.module.split(".")[0])
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not is_docstring(line)]
    return ast.unparse(tree).replace('"', "'"), imported  # Pythons differ in their quotes


def is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
