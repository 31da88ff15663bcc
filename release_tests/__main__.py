"""List the release tests, run them from this machine, or submit them to a Ray cluster."""

import argparse
import sys
from collections.abc import Sequence

from raylora.errors import RayLoRAError
from release_tests.manifest import load_tests, select
from release_tests.report import log_line, write_report
from release_tests.run import run_tests


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m release_tests",
        description=__doc__,
        epilog="Results go to the file that $TEST_OUTPUT_JSON names. "
        "Exit status: 0 all passed; 1 a test failed; 2 could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="show the manifest's tests")
    running = commands.add_parser("run", help="run tests, on a new local Ray by default")
    running.add_argument("--address", help="use this running Ray, such as 'auto'")
    submitting = commands.add_parser("submit", help="run tests as a job, through the Ray Jobs API")
    submitting.add_argument("--address", required=True, help="such as http://127.0.0.1:8265")
    for command in (listing, running, submitting):
        command.add_argument("names", nargs="*", metavar="NAME", help="test names or patterns")
        command.add_argument("--smoke", action="store_true", help="the short form of each test")
    for command in (running, submitting):
        command.add_argument(
            "--require-gpu", action="store_true", help="fail if the cluster has no GPU"
        )
    return parser


def execute(args: argparse.Namespace) -> int:
    tests = load_tests(args.smoke)
    if args.command == "list":
        for test in select(tests, args.names or ["*"]):
            print(f"{test.name:<26}{test.frequency:<9}{test.timeout:>5} s  {test.script}")
        return 0

    tests = select(tests, args.names or ["*.gpu" if args.require_gpu else "*.any"])
    flags = ["--require-gpu"] if args.require_gpu else []
    if args.command == "submit":
        from release_tests.submit import submit  # Only this command needs ray[default].

        flags += ["--smoke"] if args.smoke else []
        status, report = submit(args.address, [*flags, *(test.name for test in tests)])
    else:
        flags += [f"--ray-address={args.address}"] if args.address else []
        report = run_tests(tests, flags)
        status = 0 if report["success"] else 1
        if args.address:
            print(log_line(report))
    write_report(report)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return execute(args)
    except (RayLoRAError, OSError) as error:
        print(f"release_tests {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
