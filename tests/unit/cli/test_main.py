"""How a command ends, and what it says about a misspelling."""

import asyncio
import os
import subprocess
import sys

import pytest

from raylora.cli.main import main

RUN = ["run", "in.csv", "out", "--model", "m"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([*RUN, "--max-token", "5"], "unknown flag --max-token; did you mean --max-tokens?"),
        ([*RUN, "--max_tokens=5"], "did you mean --max-tokens?"),
        ([*RUN, "--temp", "0"], "did you mean --temperature?"),
        ([*RUN, "-json"], "did you mean --json?"),
        (["run", "in.csv", "out", "--modle", "m"], "did you mean --model?"),
        ([*RUN, "--zzz"], "unknown flag --zzz; see raylora run --help"),
        (["verify", "in.csv", "--model", "m", "--adaptors", "a"], "did you mean --adapters?"),
        (["rnu", "in.csv"], "unknown command rnu; did you mean run?"),
        (["--verison"], "did you mean --version?"),
        (["\x1b[2J"], r"unknown command \x1b[2J"),
    ],
)
def test_a_misspelling_gets_a_suggestion(capsys, words, said):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


@pytest.mark.parametrize(
    ("words", "said"),
    [([*RUN, "--seed", "-1", "extra"], "unrecognized arguments: extra"), (RUN[:3], "--model")],
)
def test_other_faults_in_the_flags_are_still_named(capsys, words, said):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert said in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("where", ["run", "add_arguments"])
@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyError("\x1b[2J"), 2, r"error: unexpected KeyError: '\x1b[2J'"),
        (ValueError("\x1b[2J"), 2, r"error: unexpected ValueError: \x1b[2J"),
        (MemoryError(), 2, "error: unexpected MemoryError"),
        (SystemExit(1), 2, "error: unexpected SystemExit: 1"),
        (SystemExit("a library gave up"), 2, "a library gave up"),
        (asyncio.CancelledError(), 2, "error: unexpected CancelledError"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (SystemExit(143), 143, "terminated"),
    ],
)
def test_only_a_finished_command_gives_status_1(capsys, monkeypatch, where, error, status, said):
    def stop(_):
        raise error

    monkeypatch.setattr(f"raylora.cli.run.{where}", stop)
    monkeypatch.setattr(sys, "argv", ["raylora", *RUN])
    assert main() == status
    shown = capsys.readouterr().err
    assert said in shown.splitlines()[-1] and "\x1b" not in shown


@pytest.mark.parametrize("write", ["print", "rich.print"])
def test_a_closed_pipe_is_not_status_1(write):
    program = (
        "import rich; from raylora.cli import main, run;"
        f"run.run = lambda args: {write}('summary'); raise SystemExit(main.main({RUN}))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert subprocess.run([sys.executable, "-c", program], stdout=closed).returncode == 141
