"""The progress bar of one `LLM` call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

# None shows a bar on a terminal only, and clears it afterwards. A callable makes a tqdm.
UseTqdm = bool | Callable[..., Any] | None
_LABEL = "Processed prompts"
_REFRESH_SECONDS = 0.25


@contextmanager
def progress(use_tqdm: UseTqdm, total: int) -> Iterator[Callable[[int], object]]:
    """Gives what advances the bar by so many prompts."""
    if callable(use_tqdm):
        with closing(use_tqdm(total=total, desc=_LABEL, dynamic_ncols=True)) as bar:
            yield bar.update
    elif use_tqdm or (use_tqdm is None and _on_terminal()):
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        with Progress(
            _LABEL,
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            transient=use_tqdm is None,
            refresh_per_second=1 / _REFRESH_SECONDS,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task(_LABEL, total=total)
            yield lambda count: display.advance(task, count)
    else:
        yield lambda count: None


def _on_terminal() -> bool:
    # A program may have put anything that has `write` in its place, or None.
    return getattr(sys.stderr, "isatty", bool)()
