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
_SWITCH = re.compile(r"(enable|disable|skip|use|async|fully|return)_.*")
_KEY = r"\s*[\w.]+="
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmg])", re.IGNORECASE)
_TASKS = ("auto", "generate", "embed", "classify", "score", "token_classify")
RANKS_HELP = "divide the model among this many GPUs, or CPU processes; default: 1"
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}


class MappingFlag(argparse.Action):
    """Takes a JSON object, or `a=1,b.c=2`. Given again, it adds to what it has."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: Any = None) -> None:
        whole = getattr(namespace, self.dest) or {}
        setattr(namespace, self.dest, whole)
        if isinstance(given := _value(text), dict):
            whole.update(given)
            return
        if not re.match(_KEY, text):
            raise argparse.ArgumentError(self, f"takes a JSON object or KEY=VALUE, not {text!r}")
        for entry in re.split(f",(?={_KEY})", text):
            path, _, value = entry.strip().partition("=")
            *outer, last = path.split(".")
            node = whole
            for key in outer:
                if not isinstance(node := node.setdefault(key, {}), dict):
                    raise argparse.ArgumentError(self, f"gives {key} two values")
            node[last] = _value(value)


# By engine argument, the options of its flag, for every command that builds an engine.
IMAGE_FLAGS: dict[str, dict[str, Any]] = {
    "allowed_local_media_path": {
        "metavar": "FOLDER",
        "help": "rows may name the image files under it",
    },
    "allowed_media_domains": {
        "nargs": "+",
        "action": "extend",
        "metavar": "HOST",
        "help": "rows may name the URLs of images on these hosts",
    },
    "limit_mm_per_prompt": {
        "action": MappingFlag,
        "metavar": "JSON",
        "help": 'the most images in a prompt; default: {"image": 100}',
    },
    "mm_processor_kwargs": {
        "action": MappingFlag,
        "metavar": "JSON",
        "help": 'settings of the image processor, as in {"size": {"longest_edge": 512}} for '
        'SmolVLM or {"max_pixels": 200704} for Qwen',
    },
    "mm_processor_cache_gb": {
        "type": float,
        "metavar": "X",
        "help": "for encoded images that no row is using; default: 1",
    },
    "language_model_only": {
        "action": argparse.BooleanOptionalAction,
        "help": "refuse rows with images",
    },
}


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
        if name in IMAGE_FLAGS:
            options = IMAGE_FLAGS[name]
        elif bool in kinds or (name not in own and _SWITCH.fullmatch(name)):
            options["action"] = argparse.BooleanOptionalAction
        else:
            metavar = "N" if int in kinds else "X"
            options |= {"type": str if str in kinds else _value, "metavar": metavar}
        flags = f"--{name.replace('_', '-')}", *SHORT_FLAGS.get(name, ())
        group.add_argument(*flags, dest=_PREFIX + name, **options)


def add_ranks_flag(parser: argparse._ActionsContainer) -> None:
    flags = "--tensor-parallel-size", *SHORT_FLAGS["tensor_parallel_size"]
    parser.add_argument(*flags, type=int, metavar="N", help=RANKS_HELP)


def add_image_flags(parser: argparse._ActionsContainer) -> None:
    """Each lands under its name in IMAGE_FLAGS, and is None unless it is given."""
    for name, options in IMAGE_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **options)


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
