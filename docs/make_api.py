"""Writes api.md from the signatures and docstrings of the public names. `make docs` runs it.

Both are read from the source, so the page does not depend on the releases of Python, torch or transformers.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "fla_layers",
    "fla_layers.layers",
    "fla_layers.ops",
    "fla_layers.models.shared_prefix",
    "fla_layers.integrations.trl",
]
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. The [other pages](../README.md#docs) have examples and limits."""
SIGNATURE_WIDTH = 100


@cache
def public_names() -> dict[Any, tuple[str, str]]:
    """The module and the name of each object. One that several modules export counts for the first."""
    found: dict[Any, tuple[str, str]] = {}
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__, key=str.lower):
            found.setdefault(getattr(module, name), (module.__name__, name))
    return found


@cache
def definitions(module: str) -> dict[str, Any]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def definition(value: Any) -> Any:
    return definitions(value.__module__)[value.__name__]


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "fla_layers"


def decorators(node: ast.FunctionDef) -> set[str]:
    return {ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list}


def methods(cls: type) -> dict[str, list[tuple[type, ast.FunctionDef]]]:
    """Our definitions of each method, from the one in force to the one that it overrides last."""
    found: dict[str, list[tuple[type, ast.FunctionDef]]] = {}
    for base in filter(is_ours, cls.__mro__):
        for node in definition(base).body:
            if isinstance(node, ast.FunctionDef) and not decorators(node) & {"overload", "setter"}:
                found.setdefault(node.name, []).append((base, node))
    return found


def public_methods(cls: type) -> Iterator[tuple[ast.FunctionDef, str | None]]:
    """Each with its docstring. Those that a base class documents, here or in its own library, are left out."""
    shown_elsewhere = {base for parent in cls.__mro__[1:] if parent in public_names() for base in parent.__mro__}
    for name, versions in methods(cls).items():
        own = [node for base, node in versions if base not in shown_elsewhere]
        if name.startswith("_") or not own:
            continue
        docstring = next(filter(None, map(ast.get_docstring, own)), None)
        foreign = name != "forward" and any(hasattr(base, name) for base in cls.__mro__ if not is_ours(base))
        if docstring or (len(own) == len(versions) and not foreign):
            yield own[0], docstring


def undocumented() -> list[str]:
    missing = []
    for value, (_, name) in public_names().items():
        if not ast.get_docstring(definition(value)):
            missing.append(name)
        if inspect.isclass(value):
            missing += [f"{name}.{node.name}" for node, docstring in public_methods(value) if not docstring]
    return missing


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    hint = f": {ast.unparse(annotation)}" if annotation else ""
    value = f" = {ast.unparse(default)}" if default else ""
    return name + hint + value.replace("lambda :", "lambda:")  # as Python 3.10 writes it


def parameters(function: ast.FunctionDef) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [parameter(x.arg, x.annotation, default) for x, default in zip(positional, defaults, strict=True)]
    if given.posonlyargs:
        found.insert(len(given.posonlyargs), "/")
    if given.vararg:
        found.append(parameter(f"*{given.vararg.arg}", given.vararg.annotation, None))
    elif given.kwonlyargs:
        found.append("*")
    found += [parameter(x.arg, x.annotation, y) for x, y in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    if given.kwarg:
        found.append(parameter(f"**{given.kwarg.arg}", given.kwarg.annotation, None))
    return [text for text in found if text not in ("self", "cls")]


def constructor_parameters(cls: type) -> list[str]:
    if versions := methods(cls).get("__init__"):
        return parameters(versions[0][1])
    # Dataclasses, named tuples and configs take their fields.
    fields = [node for node in definition(cls).body if isinstance(node, ast.AnnAssign)]
    found = [parameter(ast.unparse(node.target), node.annotation, node.value) for node in fields]
    found = [text for text in found if not text.startswith("_") and "ClassVar" not in text]
    return [re.sub(r"field\(default_factory=lambda: (.*)\)", r"\1", text) for text in found]


def call(name: str, arguments: list[str], returns: ast.expr | None = None) -> str:
    result = f" -> {ast.unparse(returns)}" if returns else ""
    line = f"{name}({', '.join(arguments)}){result}"
    if len(line) <= SIGNATURE_WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){result}"])


def signature(function: ast.FunctionDef) -> str:
    if decorators(function) & {"property", "cached_property"}:
        return "@property\n" + call(f"def {function.name}", [], function.returns)
    marks = "".join(f"@{name}\n" for name in sorted(decorators(function) & {"classmethod", "staticmethod"}))
    if "contextmanager" in decorators(function):
        marks += "@contextmanager\n"
    return marks + call(f"def {function.name}", parameters(function), function.returns)


def escape(text: str) -> str:
    """Formulas such as `a * b * c` and `S_(t-1)` would turn into emphasis. Code spans are left as they are."""
    return re.sub(r"(`[^`]*`)|([*<$~]|\b_|_\b|(?<=\])\()", lambda match: match[1] or f"\\{match[2]}", text)


def markdown(paragraph: str) -> str:
    """Google's sections, such as `Args:`, become lists."""
    title, _, body = paragraph.partition("\n")
    if title.startswith("    "):
        return paragraph
    if not (re.fullmatch(r"[A-Z]\w+:", title) and body.startswith(" ")):
        return escape(paragraph)
    body = textwrap.dedent(body)
    if title in ("Returns:", "Yields:"):
        return f"**{title}** {escape(body)}"
    items = []
    for item in re.split(r"\n(?=\S)", body):
        names, colon, text = re.sub(r"\n +", "\n  ", item).partition(": ")
        items.append(f"- `{names}`: {escape(text)}" if colon else f"- {escape(names)}")
    return "\n".join([f"**{title}**", "", *items])


def entry(heading: str, declaration: str, docstring: str | None) -> list[str]:
    paragraphs = docstring.split("\n\n") if docstring else []
    return [heading, f"```pyi\n{declaration}\n```", *map(markdown, paragraphs)]


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def describe(value: Any, name: str) -> list[str]:
    node = definition(value)
    if not inspect.isclass(value):
        return entry(f"### `{name}`", signature(node), ast.get_docstring(node))
    arguments = constructor_parameters(value)
    parts = entry(f"### `{name}`", call(f"class {name}", arguments or ["..."]), ast.get_docstring(node))
    if bases := [link(public_names()[base][1]) for base in value.__mro__[1:] if base in public_names()]:
        parts.append(f"It also has the methods of {' and '.join(bases)}.")
    for method, docstring in public_methods(value):
        parts += entry(f"#### `{name}.{method.name}`", signature(method), docstring)
    return parts


def render() -> str:
    parts = [INTRODUCTION]
    for module in MODULES:
        members = {name: value for value, (home, name) in public_names().items() if home == module}
        parts += [f"## `{module}`", ",\n".join(map(link, members))]
        for name, value in members.items():
            parts += describe(value, name)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    if missing := undocumented():
        sys.exit(f"No docstring: {', '.join(missing)}")
