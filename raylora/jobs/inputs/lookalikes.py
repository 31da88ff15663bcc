"""Input columns that are only passed through, though their names suggest that they are applied."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raylora.jobs.inputs.options import ReadOptions, loosely
from raylora.jobs.inputs.stage_rows import PARAM_HOMES, TURNS
from raylora.requests import INPUT_COLUMNS
from raylora.tasks import TASKS

# Two swapped letters in `model` score this.
_SIMILAR = 0.8
# What other tools call a stage column.
_SYNONYMS = {
    **dict.fromkeys(("adapter", "adapter_name", "adapter_id", "adapter_path"), "model"),
    **dict.fromkeys(("lora", "lora_name", "lora_id", "lora_path", "model_name"), "model"),
    **dict.fromkeys(("input_ids", "prompt_token_ids"), "tokenized_prompt"),
    **dict.fromkeys(("conversation", "conversations"), "messages"),
    "model_id": "model",
}
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
# In TRL's data sets, these hold the answer that a reward model rates.
_ANSWERS = ("completion", "chosen", "rejected")


def turns_note(values: Mapping[str, Any], options: ReadOptions) -> str | None:
    """A conversational data set has turns in `prompt`, and a CSV makes text of them."""
    name = options.sources.get("prompt", "")
    if options.task_columns or not isinstance(text := values.get(name), str):
        return None
    if not TURNS.match(text):
        return None
    return (
        f"{name!r} looks like chat turns, and goes to the model as plain text; to apply the chat "
        f"template, pass --column {_pair('messages', name)}"
    )


def lookalike_notes(
    schema: pa.Schema, tables: Callable[[], Iterable[pa.Table]], options: ReadOptions, task: str
) -> Iterator[str]:
    """`tables` reads the input again, which few inputs need."""
    # A row with no prompt fails, so a misspelt one needs no note.
    unneeded = ("prompt",) if TASKS[task].scores_pairs else ("prompt", "text_1", "text_2")
    columns = [name for name in INPUT_COLUMNS if name not in unneeded]
    beside: dict[str, str] = {}
    for name in schema.names:
        if options.reads(name):
            continue
        loose, passed = loosely(name), f"the column {name!r} is only passed through"
        meant = _SYNONYMS.get(loose) or next(
            iter(get_close_matches(loose, columns, 1, _SIMILAR)), ""
        )
        if loose in PARAM_HOMES:
            yield f"{passed}; --param-column {loose} applies it"
        elif loose in _SYSTEM_COLUMNS:
            yield f"{passed}; a system turn belongs in a `messages` column, or in --system"
        elif loose in _ANSWERS and TASKS[task].head == "classifier":
            yield f"{passed}; the head reads only the prompt or `messages`, so put the answer there"
        # A flag has said where that column is.
        elif options.sources.get(meant) != meant or meant in options.columns:
            continue
        elif meant in schema.names:
            beside[name] = meant
        else:
            yield f"{passed}; if it means {meant!r}, pass --column {_pair(meant, name)}"
    first = 0
    for table in tables() if beside else ():
        for name, meant in list(beside.items()):
            instead = pc.and_not(_is_filled(table[name]), _is_filled(table[meant]))
            if (at := pc.index(instead, True).as_py()) >= 0:
                del beside[name]
                result = ", so it runs on the base model" if meant == "model" else ""
                yield (
                    f"row {first + at} has {name!r}, which is only passed through, and no "
                    f"{meant!r}{result}; if that is a misspelling, mend the input"
                )
        if not beside:
            return
        first += len(table)


def _is_filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.not_equal(column, "").fill_null(False)
    return pc.invert(column.is_null(nan_is_null=True))


def _pair(stage_column: str, name: str) -> str:
    return shlex.quote(f"{stage_column}={name}")
