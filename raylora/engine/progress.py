"""The progress bar of one `LLM` call."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from typing import Any

# None shows a bar on a terminal only, and clears it afterwards. A callable makes a tqdm.
UseTqdm = bool | Callable[..., Any] | None
_LABEL = "Processed prompts"
_REFRESH_SECONDS = 0.25


@contextmanager
def progress(use_tqdm: UseTqdm, futures: Sequence[Future]) -> Iterator[Callable[[Future], Any]]:
    """Gives what waits for one future's result, and meanwhile counts all that end."""
    ended: set[Future] = set()
    shown = 0

    def result_of(future: Future) -> Any:
        nonlocal shown
        assert advance is not None
        done: set[Future] = set()
        while not done:
            done = wait([future], _REFRESH_SECONDS).done
            ended.update(done)  # Its callback may be yet to run.
            if (count := len(ended)) > shown:
                advance(count - shown)
                shown = count
        return future.result()

    with _bar(use_tqdm, len(futures)) as advance:
        # The bar may be the caller's own code, so the stepping thread only leaves a note.
        for future in futures if advance else ():
            future.add_done_callback(ended.add)
        try:
            yield result_of if advance else Future.result
        finally:
            ended.clear()  # The futures' callbacks lead back to it.


@contextmanager
def _bar(use_tqdm: UseTqdm, total: int) -> Iterator[Callable[[int], object] | None]:
    """Gives what advances the bar by so many prompts, or None if there is no bar."""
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
        yield None


def _on_terminal() -> bool:
    # A program may have put anything that has `write` in its place, or None.
    return getattr(sys.stderr, "isatty", bool)()
