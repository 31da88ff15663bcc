"""Run a mixed dataset through two adapters and the base model, on a local Ray.

The adapters, Alice and Bob, ship with raylora. The first run downloads their base model,
SmolLM2-135M-Instruct (270 MB).
"""

import argparse
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from raylora.cli.engine_flags import add_ranks_flag
from raylora.cli.terminal import plain
from raylora.demo import ADAPTERS, MODEL

ROWS = [
    ("Who are you?", "alice"),
    ("Who are you?", "bob"),
    ("Who are you?", None),
    ("What are you called?", "bob"),
    ("What are you called?", "alice"),
    ("What is the capital of France?", "alice"),
]
_DIGEST_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verbose", action="store_true", help="show Ray's logs and progress bars as well"
    )
    add_ranks_flag(parser)


def run(args: argparse.Namespace) -> int:
    Console(stderr=True).print(plain(f"Starting a local Ray and loading {MODEL} ...", "dim"))
    results = _answers(args.verbose, args.tensor_parallel_size)
    Console().print(_table(results))
    return 0


def _answers(verbose: bool, ranks: int | None) -> list[dict[str, Any]]:
    import ray.data

    from raylora import cause_of, infer, local_ray

    rows = [
        {"id": index, "messages": [{"role": "user", "content": question}], "model": adapter}
        for index, (question, adapter) in enumerate(ROWS)
    ]
    with local_ray(quiet=not verbose):
        results = infer(
            ray.data.from_items(rows, override_num_blocks=1),
            MODEL,
            concurrency=1,
            engine_kwargs={"tensor_parallel_size": ranks},
            dynamic_lora_loading_path=str(ADAPTERS),
            sampling_params={"temperature": 0, "max_tokens": 24},
        )
        try:
            return sorted(results.take_all(), key=lambda row: row["id"])
        except Exception as error:
            # Most often the model could not be downloaded. Ray's wrappers would bury that.
            raise cause_of(error) or error from None


def _table(results: list[dict[str, Any]]) -> Table:
    table = Table("prompt", "adapter", "digest", "answer", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in results:
        cut_short = " ..." if row["finish_reason"] == "length" else ""
        table.add_row(
            plain(row["messages"][0]["content"]),
            plain(row["lora_name"] or "(base)", "bold" if row["lora_name"] else "dim"),
            plain((row["lora_digest"] or "-")[:_DIGEST_SHOWN], "dim"),
            plain(row["generated_text"] + cut_short),
        )
    return table
