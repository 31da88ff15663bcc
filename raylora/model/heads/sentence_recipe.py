"""How token states become one embedding, read from sentence-transformers' files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from raylora.adapters.files import MODULE_WEIGHTS_FILES
from raylora.adapters.peft.tensor_file import read_tensors
from raylora.errors import AdapterError
from raylora.requests import Prompt

ReadFile = Callable[[str], bytes | None]

# In the order in which sentence-transformers joins them.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class Stage:
    """A Dense, LayerNorm or Normalize module that follows pooling."""

    kind: str
    config: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tensors = {name: value.to(x.device) for name, value in self.tensors.items()}
        if self.kind == "Normalize":
            return F.normalize(x, dim=-1)
        if self.kind == "LayerNorm":
            return F.layer_norm(x, x.shape[-1:], tensors["norm.weight"], tensors["norm.bias"])
        activation = _ACTIVATIONS[self.config.get("activation_function", "Tanh").split(".")[-1]]
        y = activation(F.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))
        if not self.config.get("use_residual"):
            return y
        return y + (F.linear(x, tensors["residual.weight"]) if "residual.weight" in tensors else x)


@dataclass(frozen=True)
class SentenceRecipe:
    modes: tuple[str, ...]
    stages: tuple[Stage, ...] = ()
    normalises: bool = True
    # sentence-transformers cuts long inputs; without its files they are errors.
    truncates: bool = False
    max_length: int | None = None
    lowercases: bool = False
    prefix: str = ""
    dimensions: int | None = None
    # Arguments for the chat template, if texts go through it as a user's turn.
    chat_options: Mapping[str, Any] | None = None

    def read_as(self, text: str) -> Prompt:
        """The prompt that sentence-transformers would make of a text."""
        if self.chat_options is None:
            return (self.prefix + text).lower() if self.lowercases else self.prefix + text
        turns = [("system", self.prefix)] * bool(self.prefix) + [("user", text)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return {"messages": messages, "chat_template_kwargs": self.chat_options}

    @classmethod
    def read(cls, read_file: ReadFile) -> "SentenceRecipe | None":
        """None if the folder is not a sentence-transformers model."""
        try:
            return _parse(read_file)
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise AdapterError(f"its sentence-transformers files are damaged: {error!r}") from error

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
    def read_json(name: str) -> Any:
        return json.loads((read_file(name) or b"{}").decode("utf-8-sig"))

    modules = read_json("modules.json")
    if not modules:
        return None
    kinds = [module["type"].split(".")[-1] for module in modules]
    foreign = [m["type"] for m in modules if not m["type"].startswith("sentence_transformers.")]
    if (
        foreign
        or kinds[:2] != ["Transformer", "Pooling"]
        or not set(kinds[2:]) <= {"Dense", "LayerNorm", "Normalize"}
    ):
        raise AdapterError(
            f"its sentence-transformers modules are {', '.join(foreign or kinds)}; raylora runs "
            "Transformer and Pooling, then any of Dense, LayerNorm and Normalize"
        )
    pooling = json.loads(read_file(f"{modules[1]['path']}/config.json") or b"")
    modes = pooling.get("pooling_mode") or [m for f, m in _MODE_FLAGS.items() if pooling.get(f)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    if unknown := set(modes) - set(_MODE_FLAGS.values()):
        raise AdapterError(f"its pooling mode {unknown.pop()!r} is not supported")
    normalises = kinds[-1] == "Normalize"
    stages = []
    for kind, module in list(zip(kinds, modules, strict=True))[2 : -1 if normalises else None]:
        config = {} if kind == "Normalize" else read_json(f"{module['path']}/config.json")
        for key in ("module_input_name", "module_output_name"):
            if config.get(key) not in (None, "sentence_embedding"):
                raise AdapterError(f"its {kind} module sets {key}, which is not supported")
        tensors = {} if kind == "Normalize" else _read_tensors(read_file, module["path"])
        stages.append(Stage(kind, config, tensors))
    model = read_json("config_sentence_transformers.json")
    prefix = (
        model["prompts"][model["default_prompt_name"]] if model.get("default_prompt_name") else ""
    )
    if prefix and not pooling.get("include_prompt", True):
        raise AdapterError("it leaves its default prompt out of pooling, which is not supported")
    transformer = read_json("sentence_bert_config.json")
    length = transformer.get("max_seq_length") or read_json("tokenizer_config.json").get(
        "model_max_length"
    )
    processing = dict(transformer.get("processing_kwargs") or {})
    chat_options = processing.pop("chat_template", {})
    if any(processing.values()):
        raise AdapterError(f"its processing_kwargs {processing} are not supported")
    return SentenceRecipe(
        chat_options=chat_options if "message" in transformer.get("modality_config", ()) else None,
        modes=modes,
        stages=tuple(stages),
        normalises=normalises,
        truncates=True,
        max_length=int(length) if length else None,
        lowercases=bool(transformer.get("do_lower_case")),
        prefix=str(prefix),
        dimensions=int(model["truncate_dim"]) if model.get("truncate_dim") else None,
    )


def _read_tensors(read_file: ReadFile, folder: str) -> dict[str, torch.Tensor]:
    for path in (f"{folder}/{name}" for name in MODULE_WEIGHTS_FILES):
        if data := read_file(path):
            return {name: value.float() for name, value in read_tensors(path, data).items()}
    raise AdapterError(f"its sentence-transformers module {folder} has no weights file")
