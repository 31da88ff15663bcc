"""What `raylora run` shows while it works."""

import logging
import re
import threading

import pytest

from raylora.cli import display
from raylora.cli.display import Display


@pytest.mark.parametrize("on_a_terminal", ["0", "1"])
def test_it_shows_the_time_what_is_starting_and_warnings(capsys, monkeypatch, on_a_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", on_a_terminal)
    monkeypatch.setenv("TERM", "xterm")
    logger = logging.getLogger("raylora")
    with Display() as shown:
        for _ in range(2):
            logger.warning("adapter %s names another base", "\x1b]0;[red]")
        shown.starting("Ray\x07", 2, 6)
    logger.warning("after the run")
    text = capsys.readouterr().err
    assert re.search(r"\d:\d\d:\d\d.* 2/6 rows, starting Ray\\x07", text)
    assert text.count(r"note: adapter \x1b]0;[red] names another base") == 1
    assert "note: after" not in text


def test_a_log_goes_on_while_no_result_arrives(monkeypatch):
    lines, logged = [], threading.Event()

    def write(_, text):
        lines.append(str(text))
        if "reading" in lines[-1]:
            logged.set()

    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(display, "_LOG_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(display.Console, "print", write)
    with Display() as shown:
        shown.phase("reading the input")
        assert logged.wait(60)
    assert re.fullmatch(r"\d:\d\d:\d\d reading the input", lines[-1])
