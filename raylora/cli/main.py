"""Batch inference over many LoRA adapters."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from raylora import __version__
from raylora.cli.terminal import printable
from raylora.errors import RayLoRAError

COMMANDS = ("demo", "run", "check", "verify")
COULD_NOT_RUN = 2
_EXIT_STATUSES = (
    "Exit status: 0 all well; 1 finished, but some rows or adapters failed; 2 could not run."
)


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="raylora", description=__doc__, epilog=_EXIT_STATUSES)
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
    words = list(sys.argv[1:] if argv is None else argv)
    named = [word for word in words[:1] if word in COMMANDS]
    args = build_parser(named or COMMANDS).parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An adapter's name that the locale cannot spell must not fail a finished job.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except BrokenPipeError:
        # As in `raylora check ... | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RayLoRAError, OSError) as error:
        print(f"raylora {args.command}: error: {printable(error)}", file=sys.stderr)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        print(f"raylora {args.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:
        # Left to Python, the status would be 1, which tells a script that the job finished.
        sys.excepthook(*sys.exc_info())
        return COULD_NOT_RUN
