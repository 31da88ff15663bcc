"""transformers' own vision tower and projector, run on one image under one adapter."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raylora.adapters.adapter import ModuleDelta, TowerDelta
from raylora.adapters.build import row_lengths
from raylora.host import trim_allocator
from raylora.model.description import ModelDescription
from raylora.model.loading import load_tower


class Tower:
    """For one thread. An image runs alone, so its features do not depend on any other row."""

    # A parameter's data cannot be swapped for a tensor that was made in inference mode.
    @torch.inference_mode(False)
    def __init__(self, model: ModelDescription, dtype: torch.dtype, device: torch.device) -> None:
        self._backbone = load_tower(model, dtype, device)
        self._tensors = self._backbone.state_dict(keep_vars=True)
        self._dtype, self._device = dtype, device
        # DoRA's factors, by module. They take a pass over the base's weights.
        self._gains: WeakKeyDictionary[TowerDelta, dict[str, torch.Tensor]] = WeakKeyDictionary()

    @torch.inference_mode(False)
    @torch.no_grad()
    def encode(self, inputs: Mapping[str, np.ndarray], delta: TowerDelta | None) -> torch.Tensor:
        """An image processor's output -> `ImageTokens.features`."""
        given = {name: torch.from_numpy(each).to(self._device) for name, each in inputs.items()}
        with self._under(delta or TowerDelta()):
            output = self._backbone.get_image_features(**given, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([_by_token(level) for level in levels]).to("cpu", self._dtype)
        if self._device.type == "cpu":  # Features that are kept pin the heap around them.
            trim_allocator()
        return features

    def is_changed_by(self, delta: TowerDelta) -> bool:
        """PEFT also saves modules that were not trained."""
        pairs = ((own, self._tensors[name]) for name, own in delta.tensors.items())
        return bool(delta.loras) or not all(torch.equal(own.to(base), base) for own, base in pairs)

    @contextmanager
    def _under(self, delta: TowerDelta) -> Iterator[None]:
        with ExitStack() as undo:
            for name, own in delta.tensors.items():
                base = self._tensors[name]
                undo.callback(setattr, base, "data", base.data)
                base.data = own.to(base)
            gains = self._gains.setdefault(delta, {})
            for name, lora in delta.loras.items():
                module = self._backbone.get_submodule(name)
                if lora.magnitude is not None and name not in gains:
                    gains[name] = _dora_gain(module, lora)
                hook = partial(_adapted, lora, gains.get(name))
                undo.callback(module.register_forward_hook(hook).remove)
            yield


def _by_token(features: Any) -> torch.Tensor:
    """transformers gives a tensor, or one for each image or tile."""
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in features])


def _dora_gain(module: Any, lora: ModuleDelta) -> torch.Tensor:
    assert lora.a is not None and lora.b is not None and lora.magnitude is not None
    weight, a, b = module.weight.flatten(1), lora.a, lora.b
    if isinstance(module, nn.Embedding):
        weight, a, b = weight.T, b.T, a.T
    return lora.magnitude.float() / row_lengths(weight, a, b, lora.scale)


def _adapted(
    lora: ModuleDelta, gain: torch.Tensor | None, module: Any, inputs: Any, y: torch.Tensor
) -> torch.Tensor:
    assert lora.a is not None and lora.b is not None
    (x,), a, b = inputs, lora.a.to(y), lora.b.to(y)
    is_conv = module.weight.ndim > 2
    if isinstance(module, nn.Embedding):
        added = F.embedding(x, b) @ a
    elif is_conv:
        y = y.movedim(1, -1)
        low = module._conv_forward(x, a.reshape(-1, *module.weight.shape[1:]), None)
        added = F.linear(low.movedim(1, -1), b)
    else:
        added = F.linear(F.linear(x, a), b)
    if lora.lora_bias is not None:
        added += lora.lora_bias.to(y)
    y = y.add(added, alpha=lora.scale)
    if gain is not None:  # It scales all but the bias.
        bias = getattr(module, "bias", None)
        y = y + (y if bias is None else y - bias) * (gain - 1).to(y)
    return y.movedim(-1, 1) if is_conv else y
