"""Prove on your own rows that results reflect their adapters.

A few rows per adapter go through the engine in mixed batches, through the libraries that trained it
(transformers, PEFT, sentence-transformers), and through the base model. Tokens and results are
compared. Needs raylora's `verify` extra.
"""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from raylora.cli.engine_flags import IMAGE_FLAGS, add_image_flags, add_ranks_flag
from raylora.cli.input_options import (
    add_input_arguments,
    add_model_arguments,
    json_object,
    named_values,
    read_options,
    with_chat_template,
)
from raylora.cli.terminal import plain, printable
from raylora.cli.verdicts import grepable_console, new_table, print_verdicts
from raylora.errors import ConfigError
from raylora.tasks import TASKS

if TYPE_CHECKING:
    from raylora.audit.verify import Comparison

_BASE = "(base model)"
_ROW_DEFAULTS = ("pooling_params", "tokenization_kwargs", "chat_template_kwargs")
_ENGINE_FLAGS = (
    "device",
    "dtype",
    "quantization",
    "revision",
    "tensor_parallel_size",
    *IMAGE_FLAGS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help="the rows, as for `raylora run`")
    add_model_arguments(parser)
    parser.add_argument("--task", choices=TASKS, help="default: generate, or an OpenAI batch's own")
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
    group = parser.add_argument_group("what to compare")
    group.add_argument("--rows", type=_count, default=4, help="per adapter; default: 4")
    group.add_argument("--max-adapters", type=_count, metavar="N", help="default: all of them")
    group.add_argument("--max-tokens", type=_count, default=8, metavar="N", help="default: 8")
    group.add_argument(
        "--pictures",
        type=int,
        choices=range(5),
        default=1,
        metavar="N",
        help="generated for one more row, where the model takes images and an adapter's rows have "
        "none; 0 to 4; default: 1",
    )
    group.add_argument("--seed", type=int, default=0, help="picks the rows; default: 0")
    group.add_argument("--reference-device", default="cpu", metavar="DEVICE", help="default: cpu")
    add_input_arguments(parser)
    group = parser.add_argument_group("defaults for rows that do not set their own")
    for name in _ROW_DEFAULTS:
        group.add_argument(_flag(name), default={}, metavar="JSON", help="as for `raylora run`")
    group = parser.add_argument_group("the engine")
    group.add_argument("--device", metavar="cpu|cuda", help="default: cuda, if there is one")
    group.add_argument("--dtype", metavar="TYPE", help="float32, float16 or bfloat16")
    group.add_argument(
        "--quantization",
        metavar="NAME",
        help="as for `raylora run`; int8 reports how far rows move",
    )
    add_ranks_flag(group)
    add_image_flags(group)
    group.add_argument("--revision", help="of a model on the Hub")
    group.add_argument("--engine-kwargs", default={}, metavar="JSON", help="any other setting")


def run(args: argparse.Namespace) -> int:
    from raylora.reference.peft_loading import require_peft

    require_peft()

    import transformers

    from raylora.audit.samples import draw_samples
    from raylora.audit.verify import verify
    from raylora.jobs.images import allowing, with_pictures
    from raylora.jobs.inputs.reading import survey
    from raylora.stage.settings import StageSettings

    transformers.utils.logging.disable_progress_bar()
    source = survey(args.input, read_options(args), args.task, _note)
    flags = {name: v for name in _ENGINE_FLAGS if (v := getattr(args, name)) not in (None, "")}
    defaults: dict[str, Any] = {
        name: json_object(_flag(name), getattr(args, name)) for name in _ROW_DEFAULTS
    }
    defaults["chat_template_kwargs"] = with_chat_template(args, defaults["chat_template_kwargs"])
    settings = StageSettings(
        args.model,
        source.task,
        dynamic_lora_loading_path=args.adapters,
        lora_modules=named_values("--lora-module", args.lora_module) or None,
        chat=args.chat,
        system_prompt=args.system,
        engine_kwargs=json_object("--engine-kwargs", args.engine_kwargs) | flags,
        **defaults,
    )
    source = with_pictures(source, args.input, settings.engine_config(), _note)
    settings = replace(settings, **allowing(source, {"engine_kwargs": settings.engine_kwargs}))
    tables = (chunk.requests for chunk in source.chunks())
    samples = draw_samples(
        tables,
        settings,
        args.rows,
        args.max_adapters,
        args.seed,
        _note,
        source.pictures,
        args.pictures,
    )
    if all(sample.name is None for sample in samples):
        raise ConfigError(
            f"no readable row of {args.input} names an adapter, so there is nothing to verify; "
            "name the column that does with --model-column, or pass --default-adapter"
        )

    def progress(count: int) -> None:
        if sys.stderr.isatty():
            print(f"compared {count} of {len(samples)}", end="\r", file=sys.stderr)

    comparisons = verify(samples, settings, args.max_tokens, args.reference_device, progress)
    if args.json:
        print(json.dumps([asdict(comparison) for comparison in comparisons], indent=2))
    else:
        _print_table(comparisons)
    return 0 if all(comparison.verdict == "ok" for comparison in comparisons) else 1


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _print_table(comparisons: list[Comparison]) -> None:
    has_images = any(each.image_rows for each in comparisons)
    rows = [
        (
            each.name or _BASE,
            (each.digest or "")[:12],
            str(each.rows),
            *[str(each.image_rows)] * has_images,
            _number(each.distance_from_reference),
            _number(each.tolerance),
            _number(each.distance_from_base),
            each.verdict,
        )
        for each in comparisons
    ]
    notes = [(each.name or _BASE, note) for each in comparisons for note in each.notes]
    counts = ("rows", "with images") if has_images else ("rows",)
    headers = ("adapter", "digest", *counts, "from PEFT", "tolerance", "from base", "verdict")
    _print_rounding(comparisons)
    print_verdicts(headers, rows, notes)


def _print_rounding(comparisons: list[Comparison]) -> None:
    table = new_table(("adapter", "int8 from PEFT", "mean", "lowest cosine", "same top choice"))
    for each in comparisons:
        if moved := each.int8:
            cosine = "-" if moved.cosine is None else f"{moved.cosine:.5f}"
            same = f"{moved.same_decisions} of {moved.decisions}" if moved.decisions else "-"
            cells = (each.name or _BASE, _number(moved.largest), _number(moved.mean), cosine, same)
            table.add_row(*map(plain, cells))
    if table.rows:
        grepable_console().print(table, "\nWithout int8:")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
