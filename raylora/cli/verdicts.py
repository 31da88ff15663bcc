"""Tables with a row per adapter. Under those of `check` and `verify` come reasons and a tally."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from raylora.cli.terminal import plain
from raylora.errors import some_of

_STYLES = {"ok": "green", "no effect": "yellow"}
# In a pipe or a log there is no width to fit, and wrapped rows would defeat grep.
_PIPE_WIDTH = 1000


def grepable_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def new_table(headers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header in ("digest", "verdict"))
    return table


def print_verdicts(
    headers: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[tuple[str, str]]
) -> None:
    """The last cell of a row is its verdict. `notes` are (adapter, text)."""
    console, table = grepable_console(), new_table(headers)
    for *cells, verdict in rows:
        table.add_row(*map(plain, cells), plain(verdict, _STYLES.get(verdict, "red")))
    console.print(table)
    console.print()

    names_by_note = defaultdict(list)
    for name, note in notes:
        names_by_note[note].append(name)
    for note, names in names_by_note.items():
        console.print(plain(f"{some_of(names, 3)}: {note}"), soft_wrap=True)
    tally = Counter(row[-1] for row in rows)
    console.print(plain(", ".join(f"{count} {verdict}" for verdict, count in tally.items())))
