"""Batch inference over many LoRA adapters."""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from raylora import __version__
from raylora.cli.suggestions import SuggestingParser
from raylora.cli.terminal import printable
from raylora.errors import RayLoRAError

COMMANDS = ("demo", "run", "sweep", "serve", "check", "verify")
COULD_NOT_RUN = 2
_EXIT_STATUSES = (
    "Exit status: 0 all well; 1 finished, but some rows or adapters failed; 2 did not finish."
)


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = SuggestingParser(prog="raylora", description=__doc__, epilog=_EXIT_STATUSES)
    parser.commands = commands
    parser.add_argument("--version", action="version", version=f"raylora {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in commands:
        command = import_module(f"raylora.cli.{name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=_EXIT_STATUSES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation in someone's script would break on the day a flag is added.
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Only a command that finished gives status 1, which is also Python's for any exception."""
    words = list(sys.argv[1:] if argv is None else argv)
    named = [word for word in words[:1] if word in COMMANDS]
    args = None
    try:
        args = build_parser(named or COMMANDS).parse_args(words)
        if isinstance(sys.stdout, io.TextIOWrapper):
            # An adapter's name that the locale cannot spell must not fail a finished job.
            sys.stdout.reconfigure(errors="backslashreplace")
        status = args.run(args)
        print(end="", flush=True)
        return status
    except SystemExit as error:
        # --help, or a fault in the flags, which argparse has reported.
        if args is None and error.code in (0, COULD_NOT_RUN):
            raise
        return _stopped(error, named)
    except (Exception, KeyboardInterrupt) as error:
        return _stopped(error, named)
    # Such as a panic in a Rust library. A program that calls `main` may have its own use for it.
    except BaseException as error:
        if argv is not None:
            raise
        return _stopped(error, named)


def _stopped(error: BaseException, command: list[str]) -> int:
    """Says why in one line, with the error's notes, and gives the exit status."""
    # rich turns a broken pipe into SystemExit(1).
    if isinstance(error.__context__ if isinstance(error, SystemExit) else error, BrokenPipeError):
        # As in `raylora check ... | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    lines, status = [], COULD_NOT_RUN
    if isinstance(error, KeyboardInterrupt):
        cause, status = "interrupted", 128 + signal.SIGINT
    elif isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
        cause, status = "terminated", 128 + signal.SIGTERM
    elif isinstance(error, RayLoRAError | OSError):
        cause = f"error: {error}"
    else:
        lines = "".join(traceback.format_exception(error)).splitlines()
        cause = f"error: unexpected {type(error).__name__}: {error}"
    for note in getattr(error, "__notes__", ()):
        cause = f"{cause.removesuffix('.')}. {note}"
    lines.append(f"{' '.join(['raylora', *command])}: {cause}")
    with suppress(OSError):
        print(*map(printable, lines), sep="\n", file=sys.stderr)
    return status
