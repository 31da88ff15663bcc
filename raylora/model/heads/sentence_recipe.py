"""How token states become one embedding, read from sentence-transformers' files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F

from raylora.adapters.files import (
    MODULE_WEIGHTS_FILES,
    SENTENCE_CONFIG_FILE,
    ReadFile,
    read_json,
)
from raylora.adapters.peft.tensor_file import read_tensors
from raylora.errors import AdapterError
from raylora.kernels.transfer import staged
from raylora.model.heads.activation import torch_activation
from raylora.model.heads.text_recipe import TextRecipe, listed_modules, sentence_files

# In the order in which sentence-transformers joins them.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_STAGE_KINDS = {"Dense", "LayerNorm", "Normalize"}


@dataclass(frozen=True)
class Stage:
    """A Dense, LayerNorm or Normalize module that follows pooling."""

    kind: str
    config: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tensors = self.tensors
        if self.kind == "Normalize":
            return F.normalize(x, dim=-1)
        if self.kind == "LayerNorm":
            return F.layer_norm(x, x.shape[-1:], tensors["norm.weight"], tensors["norm.bias"])
        activation = torch_activation(self.config.get("activation_function", "Tanh"))
        y = activation(F.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))
        if not self.config.get("use_residual"):
            return y
        return y + (F.linear(x, tensors["residual.weight"]) if "residual.weight" in tensors else x)

    def to(self, device: torch.device) -> Self:
        tensors = {
            name: staged(tensor, device).to(device, non_blocking=True)
            for name, tensor in self.tensors.items()
            if tensor.device != device
        }
        return replace(self, tensors={**self.tensors, **tensors})


@dataclass(frozen=True)
class SentenceRecipe:
    modes: tuple[str, ...]
    stages: tuple[Stage, ...] = ()
    normalises: bool = True
    dimensions: int | None = None
    text: TextRecipe | None = None

    @classmethod
    def read(cls, read_file: ReadFile) -> "SentenceRecipe | None":
        """None if the folder is not a sentence-transformers model."""
        with sentence_files():
            return _parse(read_file)

    def width(self, hidden_size: int) -> int:
        """The embedding's length. Raises if the stages do not fit the model or each other."""
        x = torch.zeros(1, hidden_size * len(self.modes))
        try:
            for stage in self.stages:
                x = stage(x)
        except (RuntimeError, KeyError) as error:
            raise AdapterError(f"its {stage.kind} module cannot be applied: {error!r}") from error
        return x.shape[1]


def _parse(read_file: ReadFile) -> SentenceRecipe | None:
    modules = [module for module in listed_modules(read_file) if module[0] != "Dropout"]
    if not modules:
        return None
    model, kinds = read_json(read_file, SENTENCE_CONFIG_FILE), [kind for kind, _ in modules]
    if model.get("model_type") == "CrossEncoder":
        raise AdapterError("it is a CrossEncoder, which gives no embedding; run score or classify")
    if kinds[:2] != ["Transformer", "Pooling"] or not _STAGE_KINDS.issuperset(kinds[2:]):
        raise AdapterError(
            f"its sentence-transformers modules are {', '.join(kinds):.200}; raylora runs "
            "Transformer and Pooling, then any of Dense, LayerNorm and Normalize"
        )
    _require_last_hidden_state(read_json(read_file, "sentence_bert_config.json"))
    pooling = json.loads(read_file(f"{modules[1][1]}/config.json") or b"")
    modes = pooling.get("pooling_mode") or [m for f, m in _MODE_FLAGS.items() if pooling.get(f)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    if unknown := set(modes) - set(_MODE_FLAGS.values()):
        raise AdapterError(f"its pooling mode {unknown.pop()!r} is not supported")
    normalises = kinds[-1] == "Normalize"
    return SentenceRecipe(
        modes=modes,
        stages=tuple(_stage(read_file, *each) for each in modules[2 : -1 if normalises else None]),
        normalises=normalises,
        dimensions=int(model["truncate_dim"]) if model.get("truncate_dim") else None,
        text=TextRecipe.read(read_file, pools_prefix=bool(pooling.get("include_prompt", True))),
    )


def _require_last_hidden_state(transformer: Mapping[str, Any]) -> None:
    for modality, how in transformer.get("modality_config", {}).items():
        output = how.get("method_output_name")
        if modality in ("text", "message") and output != "last_hidden_state":
            raise AdapterError(
                f"its Transformer module reads the model's {output!r:.60}, and raylora pools only "
                "last_hidden_state; run it with sentence-transformers"
            )


def _stage(read_file: ReadFile, kind: str, folder: str) -> Stage:
    if kind == "Normalize":
        return Stage(kind, {}, {})
    config = read_json(read_file, f"{folder}/config.json")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise AdapterError(f"its {kind} module sets {key}, which is not supported")
    for path in (f"{folder}/{name}" for name in MODULE_WEIGHTS_FILES):
        if data := read_file(path):
            tensors = read_tensors(path, data)
            return Stage(kind, config, {name: value.float() for name, value in tensors.items()})
    raise AdapterError(f"its sentence-transformers module {folder} has no weights file")
