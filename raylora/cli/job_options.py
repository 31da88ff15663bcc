"""The flags that `run` and `sweep` share: rows' defaults, the engine, the cluster, reruns."""

from __future__ import annotations

import argparse
import math
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from raylora.cli.engine_flags import IMAGE_FLAGS, RANKS_HELP, SHORT_FLAGS
from raylora.cli.input_options import json_object, read_options, with_chat_template
from raylora.errors import ConfigError
from raylora.values import as_count, as_real, as_settings

if TYPE_CHECKING:
    from raylora.jobs.computing import Connect
    from raylora.jobs.job import Job

# A stage argument -> the settings in it that have flags of their own. JSON gives the rest.
_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "sampling_params": {
        "max_tokens": {"type": int, "help": "default: 16, and 256 in a sweep"},
        "temperature": {"type": float, "help": "0 is greedy; default: 1"},
        "top_p": {"type": float},
        "top_k": {"type": int},
        "seed": {"type": int},
        "n": {"type": int, "help": "samples for each row"},
        "logprobs": {"type": int, "help": "report each token's, and this many others"},
        "stop": {"action": "append", "metavar": "TEXT", "help": "repeatable"},
    },
    "pooling_params": {"dimensions": {"type": int, "help": "embed: keep this many"}},
    "tokenization_kwargs": {},
    "chat_template_kwargs": {},
    "engine_kwargs": {
        "device": {"metavar": "cpu|cuda", "help": "default: cuda, if there is one"},
        "dtype": {"metavar": "TYPE", "help": "float32, float16 or bfloat16"},
        "quantization": {
            "metavar": "NAME",
            "help": "bitsandbytes: round the base as QLoRA did; int8: faster on a CPU, not exact",
        },
        "tensor_parallel_size": {"type": int, "help": RANKS_HELP},
        "max_model_len": {"type": int},
        "max_num_seqs": {"type": int},
        "gpu_memory_utilization": {"type": float},
        "revision": {"help": "of a model on the Hub"},
        "trust_remote_code": {"action": "store_true", "default": None},
        **IMAGE_FLAGS,
    },
}
_TUNING = ("concurrency", "batch_size", "group_by_adapter", "accelerator_type")


def add_files(parser: argparse.ArgumentParser, input_help: str) -> None:
    parser.add_argument("input", metavar="INPUT", help=input_help)
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="a folder of Parquet files, or one .parquet, .jsonl, .csv, .tsv or .xlsx file",
    )


def add_job_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """`without` names settings that get no flag."""
    parser.add_argument("--verbose", action="store_true", help="show Ray's logs")
    parser.add_argument(
        "--return-token-ids", action="store_true", help="add the column prompt_token_ids"
    )
    defaults = parser.add_argument_group("defaults for rows that do not set their own")
    engine = parser.add_argument_group("the engine")
    for argument, settings in _SETTINGS.items():
        group = engine if argument == "engine_kwargs" else defaults
        for name, options in settings.items():
            if "type" in options:
                options = {"metavar": "N" if options["type"] is int else "X", **options}
            if name not in without:
                group.add_argument(_flag(name), *SHORT_FLAGS.get(name, ()), **options)
        group.add_argument(_flag(argument), metavar="JSON", help=f"any of {argument}")

    group = parser.add_argument_group("the cluster")
    group.add_argument("--address", help="a running Ray, or auto; default: start a local one")
    group.add_argument(
        "--concurrency", type=int, metavar="N", help="engines; default: all that fit"
    )
    group.add_argument("--batch-size", type=int, metavar="N")
    group.add_argument("--accelerator-type", metavar="TYPE")
    group.add_argument(
        "--group-by-adapter",
        action=argparse.BooleanOptionalAction,
        help="sort the whole input by adapter first; default: sort each block",
    )

    group = parser.add_argument_group("running it again")
    group.add_argument("--retry-failed", action="store_true", help="compute failed rows again")
    group.add_argument(
        "--redo-changed-adapters",
        action="store_true",
        help="compute again the rows of adapters whose content has changed",
    )
    group.add_argument(
        "--commit-seconds",
        type=float,
        default=60.0,
        metavar="X",
        help="the longest that a result waits to be committed; default: 60",
    )


def read_job(args: argparse.Namespace, adapters: Mapping[str, Any]) -> Job:
    """`adapters` are the stage's arguments that say where they are."""
    from raylora.jobs.job import Job

    with as_settings():
        as_real("--commit-seconds", args.commit_seconds, 0, math.inf)
        for name, count in _given(args, ("concurrency", "batch_size")).items():
            as_count(name, count)
    if args.accelerator_type and args.address in (None, "local"):
        raise ConfigError("--accelerator-type picks among a cluster's nodes, so it needs --address")
    return Job(
        input=args.input,
        output=args.output,
        model=args.model,
        task=args.task,
        read_options=read_options(args),
        stage_arguments={**adapters, **_stage_arguments(args)},
        tuning=_given(args, _TUNING),
        retry_failed=args.retry_failed,
        redo_changed_adapters=args.redo_changed_adapters,
        commit_seconds=args.commit_seconds,
        on_cluster=args.address not in (None, "local"),
    )


def connector(args: argparse.Namespace) -> Connect:
    def connect() -> Any:
        # Importing Ray takes seconds, and a refusal or a finished job has no need of it.
        from raylora.pipeline.connect import connect

        return connect(args.address, args.verbose)

    return connect


def _stage_arguments(args: argparse.Namespace) -> dict[str, Any]:
    arguments = {
        "chat": args.chat,
        "system_prompt": args.system,
        "return_token_ids": args.return_token_ids,
    }
    for argument, settings in _SETTINGS.items():
        values = json_object(_flag(argument), getattr(args, argument))
        for name, value in _given(args, settings).items():
            if values.setdefault(name, value) != value:
                raise ConfigError(f"{_flag(name)} and {_flag(argument)} give {name} two values")
        if argument == "chat_template_kwargs":
            values = with_chat_template(args, values)
        arguments[argument] = values or None
    return arguments


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
