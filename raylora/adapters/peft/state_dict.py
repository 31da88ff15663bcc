"""Picks one adapter out of a whole model's state dict, under the keys that PEFT saves it with."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from raylora.adapters.files import read_json, read_local

# In a model, each of these holds a part of every adapter, under that adapter's name.
_PART = re.compile(
    r"\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|lora_velora_embed"
    r"|lora_monteclora_sampler|trainable_tokens_delta|modules_to_save)"
    r"\.(?!(weight|bias)$)(?P<adapter>[^.]+)"
)
_OUTER_WRAPPERS = re.compile(r"^((module|_orig_mod|pretrained_model)\.)+")
# The embeddings that PEFT saves along when they are targets.
_TARGETED_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|lm_head)\.base_layer\.(weight|bias)")
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|word_embeddings|wte|embed_in|embed_out|lm_head)"
    r"(\.token_adapter|\.original_module|\.modules_to_save)?(\.base_layer)?"
    r"\.(weight|bias|trainable_tokens_delta)"
)


def adapter_names(weights: Mapping[str, Any]) -> list[str]:
    """Empty for PEFT's saved form, whose keys have no name in them."""
    found = filter(None, map(_PART.search, weights))
    return sorted({match["adapter"] for match in found if match["part"].endswith("_A")})


def is_of_an_adapter(key: str) -> bool:
    return _PART.search(key) is not None


def adapter_tensors(
    weights: Mapping[str, Any], adapter: str, options: Mapping[str, Any]
) -> Mapping[str, Any]:
    if not adapter_names(weights):
        return weights
    own: dict[str, Any] = {}
    # PEFT saves these only along with the base's tensors that they stand beside.
    copies: dict[str, Any] = {}
    base = {}
    for given, value in weights.items():
        key = _OUTER_WRAPPERS.sub("", given)
        if (match := _PART.search(key)) is None:
            base[key] = value
        elif match["adapter"] == adapter:
            is_copy = _are_tied_rows(match["part"], value, own.values())
            (copies if is_copy else own)[_saved_key(key, match)] = value
            if match["part"] == "modules_to_save":
                copies[key.replace(match[0], ".modules_to_save", 1)] = value
    adapted = {key.partition(".lora_")[0] for key in own if ".lora_" in key}
    others = base | copies
    wanted = [*_biases(others, adapted, options), *_embeddings(others, adapted, options)]
    return {key: others[key] for key in wanted} | own


def saved_vocab_size(model_id: object) -> int | None:
    """That of a trainer's base as it was loaded, if this machine can tell without the network."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(model_id, str) or not model_id:
        return None
    with suppress(Exception):  # Then it is unknown, whatever the cause.
        fields = read_json(lambda name: read_local(model_id, name), "config.json")
        if not fields and isinstance(path := try_to_load_from_cache(model_id, "config.json"), str):
            fields = read_json(lambda _: read_local("", path), "config.json")
        return int((fields.get("text_config") or fields)["vocab_size"])
    return None


def _saved_key(key: str, match: re.Match[str]) -> str:
    module, part, rest = key[: match.start()], match["part"], key[match.end() :]
    if part == "modules_to_save":
        return module + rest
    return f"{module}.{part}" + ("" if part == "lora_magnitude_vector" else rest)


def _biases(base: Mapping[str, Any], adapted: set[str], options: Mapping[str, Any]) -> list[str]:
    if options.get("bias") == "all":
        return [key for key in base if key.endswith(".bias")]
    if options.get("bias") == "lora_only":
        return [key for key in base if key.removesuffix(".base_layer.bias") in adapted]
    return []


def _embeddings(
    base: Mapping[str, Any], adapted: set[str], options: Mapping[str, Any]
) -> list[str]:
    keys = [*filter(_EMBEDDING.fullmatch, base)]
    size = saved_vocab_size(options.get("base_model_name_or_path"))
    shapes = [getattr(base[key], "shape", ()) for key in keys if key.endswith(".weight")]
    if size and any(shape and shape[0] != size for shape in shapes):
        return keys
    if options.get("trainable_token_indices") is not None:
        return []
    targeted = filter(_TARGETED_EMBEDDING.fullmatch, keys)
    return [key for key in targeted if key.rpartition(".base_layer")[0] in adapted]


def _are_tied_rows(part: str, value: Any, earlier: Iterable[Any]) -> bool:
    """A tied head shows the embedding's trained rows under its own name too."""
    if part != "trainable_tokens_delta" or not isinstance(value, torch.Tensor):
        return False
    tensors = (each for each in earlier if isinstance(each, torch.Tensor))
    return any(each.data_ptr() == value.data_ptr() for each in tensors)
