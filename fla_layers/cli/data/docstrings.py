"""English text that every machine has: the docstrings of Python's standard library."""

import ast
import os
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from fla_layers.cli.console import CommandError, with_progress

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
EXCLUDED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def read_docstrings(library: Path = STANDARD_LIBRARY) -> list[str]:
    """One document for each module, in order of path. No module is imported."""
    documents = []
    seen: set[str] = set()
    for module in with_progress(sorted(_modules(library)), "Reading docstrings", "module"):
        # A repeated docstring could land on both sides of the held-out split.
        fresh = [text for text in dict.fromkeys(_docstrings(module)) if text not in seen]
        seen.update(fresh)
        if fresh:
            documents.append("\n\n".join(fresh) + "\n")
    if not documents:
        raise CommandError(f"this Python has no source files with docstrings in {library}; pass --data")
    return documents


def _modules(library: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(library):
        subfolders[:] = set(subfolders) - EXCLUDED_FOLDERS
        files = (Path(folder, name) for name in names if name.endswith(".py"))
        # Distributions add links, such as sitecustomize.py, that may dangle.
        yield from filter(Path.is_file, files)


def _docstrings(module: Path) -> Iterator[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # outdated escape sequences are not the user's concern
        tree = ast.parse(module.read_bytes(), module)
    return _docstrings_under(tree)


def _docstrings_under(node: ast.AST) -> Iterator[str]:
    if isinstance(node, DOCUMENTED_NODES) and (text := ast.get_docstring(node)):
        # An escape in a docstring can spell a lone surrogate, which has no UTF-8 form.
        yield text.encode(errors="backslashreplace").decode()
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _docstrings_under(child)
