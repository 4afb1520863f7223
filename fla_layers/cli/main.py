"""The entry point: parse the flags, run a command, and turn the user's faults into one line."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path

from fla_layers.cli import chat, evaluate, generate, train
from fla_layers.cli.console import CommandError, Stopped, discard_output, plain_logs, report
from fla_layers.cli.flags import Parser, UsageError

COMMANDS = {"train": train, "generate": generate, "chat": chat, "evaluate": evaluate}


def version() -> str:
    """A checkout's own comes first, since another release may be installed beside it."""
    project = Path(__file__).parents[2] / "pyproject.toml"
    text = project.read_text("utf-8", "replace") if project.is_file() else ""
    if found := re.search(r'^name = "fla-layers"\nversion = "(.+)"$', text, re.MULTILINE):  # 3.10 has no tomllib
        return found[1]
    return next((found.version for found in metadata.distributions(name="fla-layers")), "(version unknown)")


def build_parser() -> Parser:
    parser = Parser(prog="fla-layers", description="Train, run and evaluate gated linear attention models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_flags(subparser)
        subparser.add_argument(
            "--import",
            action="append",
            dest="imports",
            metavar="MODULE_OR_FILE",
            help="Python code that registers a mixer of your own; may be repeated",
        )
    return parser


def import_user_code(source: str) -> None:
    """Imports a module, which may lie in the current folder, or a .py file."""
    file = Path(os.path.expanduser(source)).resolve() if source.endswith(".py") else None
    if file is not None and not file.is_file():
        raise CommandError(f"--import {source}: there is no such file")
    sys.path.append(os.getcwd() if file is None else str(file.parent))
    try:
        module = import_module(source if file is None else file.stem)
    except Exception as error:  # whatever the code raises
        raise CommandError(f"--import {source} failed: {type(error).__name__}: {error}") from error
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise CommandError(f"--import {source}: another module is named {file.stem}, so rename the file")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `fla-layers` with these arguments, or else the process's own, and return the exit status."""
    with plain_logs():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    try:
        options = build_parser().parse_args(argv)
        for source in options.imports or ():
            import_user_code(source)
        COMMANDS[options.command].run(options)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        discard_output(sys.stdout)
        return 1
    except (CommandError, OSError) as error:
        report(f"fla-layers: error: {' '.join(str(error).splitlines())}")
        return 2 if isinstance(error, UsageError) else 1
    except (RuntimeError, MemoryError) as error:
        # By its words: the CPU and Apple allocators have no exception class of their own.
        if isinstance(error, RuntimeError) and not re.search("out of memory|DefaultCPUAllocator", str(error)):
            raise
        report(f"fla-layers: error: out of memory; {COMMANDS[options.command].MEMORY_ADVICE}")
        return 1
    except Stopped as stopped:
        report(f"fla-layers: {stopped}")
        return 128 + stopped.signal_number
    except KeyboardInterrupt:
        report("fla-layers: interrupted")
        return 128 + signal.SIGINT
    return 0
