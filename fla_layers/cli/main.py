"""The entry point: parse the flags, run a command, and turn the user's faults into one line."""

import re
import signal
import sys
from collections.abc import Sequence

from fla_layers.cli import evaluate, generate, train
from fla_layers.cli.console import CommandError, Stopped, discard_output, report
from fla_layers.cli.flags import Parser, UsageError

COMMANDS = {"train": train, "generate": generate, "evaluate": evaluate}


def build_parser() -> Parser:
    parser = Parser(prog="fla-layers", description="Train, run and evaluate gated linear attention models.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `fla-layers` with these arguments, or else the process's own, and return the exit status."""
    try:
        options = build_parser().parse_args(argv)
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
