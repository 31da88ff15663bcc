"""Token states to one embedding, by the sentence-transformers modules that a folder lists."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from raylora.errors import ConfigError

Step = Callable[[torch.Tensor], torch.Tensor]


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# In the order that old configs' flags are concatenated: mode -> (flag, function).
_POOLINGS: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda s: s.sum(0) / len(s) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


def _normalize(vector: torch.Tensor) -> torch.Tensor:
    return functional.normalize(vector, dim=-1)


def _dense(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Step:
    activation = getattr(torch.nn, config.get("activation_function", "Tanh").rpartition(".")[2])()

    def dense(vector: torch.Tensor) -> torch.Tensor:
        result = activation(weights["linear.weight"] @ vector + weights.get("linear.bias", 0))
        if not config.get("use_residual"):
            return result
        projection = weights.get("residual.weight")
        return result + (vector if projection is None else projection @ vector)

    return dense


class SentenceModules:
    """Without a `modules.json` in `source`: `default_pooling`, normalised."""

    def __init__(self, source: str, revision: str | None, default_pooling: str) -> None:
        self._source = source
        self._revision = revision
        listed = self._json("modules.json")
        if listed is None:
            self._steps = [_POOLINGS[default_pooling][1], _normalize]
        else:
            self._steps = [self._step(module) for module in listed[1:]]
            settings = self._json("config_sentence_transformers.json") or {}
            if width := settings.get("truncate_dim"):
                # Before a final Normalize, so that the shorter vector has length one.
                place = len(self._steps) - (self._steps[-1] is _normalize)
                self._steps.insert(place, lambda vector: vector[:width])

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        for step in self._steps:
            states = step(states)
        return states

    def _step(self, module: dict[str, Any]) -> Step:
        kind, path = module["type"].rpartition(".")[2], module["path"]
        if kind == "Normalize":
            return _normalize
        if kind == "Dropout":
            return lambda vector: vector
        config = self._json(f"{path}/config.json")
        if kind == "Pooling":
            flagged = [
                m for m, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            modes = config.get("pooling_mode") or flagged or "mean"
            poolings = [
                _POOLINGS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes)
            ]
            return lambda states: torch.cat([pooling(states) for pooling in poolings])
        if kind == "Dense":
            return _dense(config, self._weights(path))
        if kind == "LayerNorm":
            weights = self._weights(path)
            return lambda vector: functional.layer_norm(
                vector, vector.shape, weights["norm.weight"], weights["norm.bias"]
            )
        raise ConfigError(f"the reference lacks the sentence-transformers module {kind}")

    def _weights(self, path: str) -> dict[str, torch.Tensor]:
        if file := self._file(f"{path}/model.safetensors"):
            weights = load_file(file)
        else:
            pickled = str(self._file(f"{path}/pytorch_model.bin"))
            weights = torch.load(pickled, map_location="cpu", weights_only=True)
        return {name: tensor.float() for name, tensor in weights.items()}

    def _json(self, name: str) -> Any:
        file = self._file(name)
        return json.loads(Path(file).read_bytes()) if file else None

    def _file(self, name: str) -> str | None:
        try:
            return transformers.utils.cached_file(self._source, name, revision=self._revision)
        except OSError:
            return None
