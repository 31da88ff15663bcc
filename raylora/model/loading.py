"""Reads a base model's weights and the small files beside them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers.utils import logging

from raylora.adapters.files import CONFIG_FILE
from raylora.errors import ConfigError, some_of
from raylora.model.attention import ATTENTION_NAME
from raylora.model.configuration import IS_AN_ADAPTER
from raylora.model.description import ModelDescription
from raylora.model.quantization.checkpoint import (
    Load,
    load_quantized,
    refuse_unscaled,
    warn_of_dequantizing,
)
from raylora.model.quantization.deferred import DeferredWeight, read_deferred
from raylora.model.quantization.int8 import mark_unrounded
from raylora.model.saved_tensors import SavedTensors
from raylora.model.sharding.weights import keep_shard, load_unread
from raylora.model.task_model import stock_class


def load_checkpoint(
    description: ModelDescription, dtype: torch.dtype
) -> tuple[Any, ModelDescription]:
    """The task model on the CPU, and its description with the heads that it really has.

    Weights that are all stored in one type keep it, and so stay mapped from their files. Each is
    converted as its layer is replaced. Any other checkpoint is converted to `dtype` whole.
    A quantized weight is dequantized each time that it is read from its module, and so is a rank's
    part of a divided one read from its file.
    """
    layout, is_divided = description.layout, description.sharding.size > 1
    load = partial(
        description.model_class.from_pretrained,
        attn_implementation=ATTENTION_NAME,
        output_loading_info=True,
    )
    if description.quantization:
        warn_of_dequantizing(description, dtype)
    model, report, unread = _read(description, dtype, load, leaves_unread=is_divided)
    # transformers fills whatever is missing with random numbers.
    missing = {
        key.removeprefix(f"{layout.prefix}.").rpartition(".")[0] for key in report["missing_keys"]
    }
    heads = {name for name, spec in layout.modules.items() if spec.kind == "head"}
    if lost := sorted(missing - heads):
        raise ConfigError(
            f"{layout.name} has no weights for {some_of(lost)}, which {layout.task} needs"
        )
    if layout.tied and _is_untied(model):
        description = replace(description, layout=replace(layout, tied=False))
    if is_divided:
        keep_shard(model, description, unread)
    if description.int8:
        mark_unrounded(model, layout)
    return model.eval().requires_grad_(False), description.lacking(missing)


def load_tower(description: ModelDescription, dtype: torch.dtype, device: torch.device) -> Any:
    """The wrapper's backbone with only what an image passes through. No other matrix is read."""
    assert description.vision is not None
    kept, whole_config = description.vision.modules, deepcopy(description.whole_config)
    stock = stock_class(whole_config, description.layout.task)
    load = partial(stock.from_pretrained, attn_implementation="sdpa", output_loading_info=True)
    own = replace(description, whole_config=whole_config)
    model, report, unread = _read(own, dtype, load, leaves_unread=True)
    backbone, prefix = model.base_model, "" if model.base_model is model else "model."
    paths = tuple(f"{prefix}{name}." for name in kept)
    if lost := sorted(key for key in report["missing_keys"] if key.startswith(paths)):
        raise ConfigError(f"{description.layout.name} has no weights for {some_of(lost)}")
    for name, weight in unread.items():
        if name.startswith(paths):
            path, _, parameter = name.rpartition(".")
            setattr(model.get_submodule(path), parameter, nn.Parameter(weight.read()))
    for name in dict(backbone.named_children()).keys() - kept:
        setattr(backbone, name, None)
    for module in backbone.modules():
        read_deferred(module)
    # RoPE's buffer is not saved, and stays float32.
    for saved in backbone.state_dict(keep_vars=True).values():
        saved.data = saved.data.to(device, dtype if saved.is_floating_point() else None, copy=True)
    return backbone.to(device).eval().requires_grad_(False)


def _read(
    description: ModelDescription, dtype: torch.dtype, load: Load, leaves_unread: bool
) -> tuple[Any, dict[str, Any], dict[str, DeferredWeight]]:
    """The model, transformers' report, and the matrices that it has only stand-ins for."""
    name, source = description.layout.name, description.source
    try:
        with _quiet_transformers():
            saved = SavedTensors(source)
            if description.quantization:
                return *load_quantized(description, saved, dtype, load), {}
            refuse_unscaled(saved)
            stored = saved.float_type() or dtype
            if leaves_unread and saved.left:
                return load_unread(description, saved, stored, load)
            return *load(source, config=description.whole_config, dtype=stored), {}
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        if isinstance(error, OSError) and Path(source, CONFIG_FILE).is_file():
            raise ConfigError(f"{name} {IS_AN_ADAPTER}") from error
        raise ConfigError(f"cannot load the weights of {name}: {error}") from error


def _is_untied(model: Any) -> bool:
    """Whatever the config says, transformers keeps both sides if the checkpoint's differ."""
    sides = model.get_input_embeddings(), model.get_output_embeddings()
    # Not `weight`, which would dequantize. A deferred one is no parameter.
    first, second = (side._parameters.get("weight") for side in sides)
    return first is not second


def read_model_file(description: ModelDescription, name: str) -> bytes | None:
    """A file of the model's folder, or None if it has none of that name."""
    path = Path(description.source, name)
    return path.read_bytes() if path.is_file() else None


def eos_token_ids(description: ModelDescription) -> list[int]:
    generation = json.loads(read_model_file(description, "generation_config.json") or "{}")
    ids = generation.get("eos_token_id", getattr(description.config, "eos_token_id", None))
    return [ids] if isinstance(ids, int) else list(ids or ())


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
