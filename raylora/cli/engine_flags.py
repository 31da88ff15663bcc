"""A flag for each of the engine's arguments and each of vLLM's, in vLLM's spelling."""

import argparse
import json
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any, get_args

from raylora.config import EngineConfig
from raylora.vllm_arguments import NAMES

_PREFIX = "engine:"
_SWITCH = re.compile(r"(enable|disable|skip|use|async|fully|return)_.*|language_model_only")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmg])", re.IGNORECASE)
_TASKS = ("auto", "generate", "embed", "classify", "score", "token_classify")
RANKS_HELP = "divide the model among this many GPUs, or CPU processes; default: 1"
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str]) -> None:
    group = parser.add_argument_group("the engine", "These are the arguments in docs/engine.md.")
    text = "default: what the model was saved for"
    group.add_argument("--task", dest=f"{_PREFIX}task", choices=_TASKS, help=text)
    own = {each.name: each.type for each in fields(EngineConfig)}
    for name in [*own, *sorted(NAMES - own.keys())]:
        if name in ("model", "task_type", "task", *without):
            continue
        kinds = get_args(own.get(name)) or (own.get(name),)
        options: dict[str, Any] = {"help": None if name in own else argparse.SUPPRESS}
        if bool in kinds or (name not in own and _SWITCH.fullmatch(name)):
            options["action"] = argparse.BooleanOptionalAction
        else:
            metavar = "N" if int in kinds else "X"
            options |= {"type": str if str in kinds else _value, "metavar": metavar}
        flags = f"--{name.replace('_', '-')}", *SHORT_FLAGS.get(name, ())
        group.add_argument(*flags, dest=_PREFIX + name, **options)


def add_ranks_flag(parser: argparse._ActionsContainer) -> None:
    flags = "--tensor-parallel-size", *SHORT_FLAGS["tensor_parallel_size"]
    parser.add_argument(*flags, type=int, metavar="N", help=RANKS_HELP)


def engine_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. The engine's settings check them."""
    given = ((name, value) for name, value in vars(args).items() if value is not None)
    return {name.removeprefix(_PREFIX): value for name, value in given if name.startswith(_PREFIX)}


def _value(text: str) -> Any:
    """JSON, a size as vLLM reads one (8k is 8,000 and 8K is 8,192), or else text."""
    if size := _SIZE.fullmatch(text):
        unit = 1000 if size[2].islower() else 1024
        return int(float(size[1]) * unit ** ("kmg".index(size[2].lower()) + 1))
    try:
        return json.loads(text)
    except ValueError:
        return text
