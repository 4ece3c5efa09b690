"""The code that a run was trained by: train.py, and every file of the user's that it imports."""

import ast
import functools
import importlib.util
import os
import sysconfig
import time
from pathlib import Path
from typing import Any

from plumbing import IMPORTED_AT
from plumbing.running.checkpoints import digest

OURS = {"data", "gap", "models", "yt8m"}  # they count even when they are installed
LIBRARIES = {"plumbing", "numpy", "torch", "tfrecord", "google"}  # and these never do


def digest_of(script: str) -> str:
    digests, waiting = {}, [Path(script)]
    while waiting:
        file = waiting.pop()
        if file not in digests:
            digests[file], imported = read(file.read_bytes())
            waiting += [path for name in imported - LIBRARIES for path in files_of(name)]
    # A file that was saved after we started may or may not be what runs here.
    unsure = any(IMPORTED_AT < file.stat().st_mtime <= time.time() for file in digests)
    return digest([sorted(digests.values()), (os.getpid(), IMPORTED_AT) if unsure else None])


def files_of(name: str) -> list[Path]:
    """Of a top-level module or package, unless it came with Python or from an installer."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # it was made in memory
        return []
    files = [Path(spec.origin)] if spec and spec.origin and spec.origin.endswith(".py") else []
    folders = [Path(folder) for folder in spec.submodule_search_locations or []] if spec else []
    if name not in OURS and any(map(is_installed, files + folders)):
        return []
    return files + [file for folder in folders for file in folder.rglob("*.py")]


def is_installed(path: Path) -> bool:
    with_python = path.is_relative_to(sysconfig.get_path("stdlib"))
    return with_python or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@functools.cache
def read(source: bytes) -> tuple[str, frozenset[str]]:
    """A digest that is blind to comments, docstrings and layout, and the names that it imports."""
    imported = set[str]()

    def outline(node: Any) -> Any:
        if isinstance(node, list):
            return [outline(child) for child in node if not is_docstring(child)]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Import):
            imported.update(alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imported.add(node.module.split(".")[0])
        parts = {name: outline(child) for name, child in ast.iter_fields(node)}
        filled = {k: v for k, v in parts.items() if v not in (None, [])}  # Pythons differ in these
        return [type(node).__name__, filled]

    try:
        return digest(outline(ast.parse(source))), frozenset(imported)
    except SyntaxError:  # a file of the user's package that nothing imports
        return digest(source), frozenset()


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
