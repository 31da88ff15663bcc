"""Reads a base model's weights and the small files beside them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import logging

from raylora.errors import ConfigError, some_of
from raylora.model.attention import ATTENTION_NAME
from raylora.model.description import ModelDescription

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def load_checkpoint(
    description: ModelDescription, dtype: torch.dtype
) -> tuple[Any, ModelDescription]:
    """The task model on the CPU, and its description with the heads that it really has.

    Weights that are all stored in one type keep it, and so stay mapped from their files. Each is
    converted as its layer is replaced. Any other checkpoint is converted to `dtype` whole.
    """
    layout = description.layout
    try:
        with _quiet_transformers():
            model, report = description.model_class.from_pretrained(
                description.source,
                config=description.whole_config,
                dtype=_stored_dtype(description) or dtype,
                attn_implementation=ATTENTION_NAME,
                output_loading_info=True,
            )
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"cannot load the weights of {description.layout.name}: {error}"
        ) from error
    # transformers fills whatever is missing with random numbers.
    missing = {
        key.removeprefix(f"{layout.prefix}.").rpartition(".")[0] for key in report["missing_keys"]
    }
    heads = {name for name, spec in layout.modules.items() if spec.kind == "head"}
    if lost := sorted(missing - heads):
        raise ConfigError(
            f"{layout.name} has no weights for {some_of(lost)}, which {layout.task} needs"
        )
    return model.eval().requires_grad_(False), description.lacking(missing)


def read_model_file(description: ModelDescription, name: str) -> bytes | None:
    """A file of the model's folder, or None if it has none of that name."""
    path = Path(description.source, name)
    return path.read_bytes() if path.is_file() else None


def eos_token_ids(description: ModelDescription) -> list[int]:
    generation = json.loads(read_model_file(description, "generation_config.json") or "{}")
    ids = generation.get("eos_token_id", getattr(description.config, "eos_token_id", None))
    return [ids] if isinstance(ids, int) else list(ids or ())


def _stored_dtype(description: ModelDescription) -> torch.dtype | None:
    """From the files' headers. The config may name a narrower type, which would round them."""
    folder, names = Path(description.source), {"model.safetensors"}
    if not (folder / "model.safetensors").is_file():
        index = read_model_file(description, "model.safetensors.index.json")
        names = set(json.loads(index)["weight_map"].values()) if index else set()
    stored = set()
    for shard in names:
        with safe_open(folder / shard, "pt") as file:
            stored |= {file.get_slice(name).get_dtype() for name in file.offset_keys()}
    floats = {name for name in stored if name.startswith(("F", "BF"))}
    return _FLOAT_TYPES.get(floats.pop()) if len(floats) == 1 else None


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its loading report calls a missing head "newly initialized", which here it never is."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
