"""One module's tensors as a delta: all that the config calls for, no others, shapes checked."""

from collections.abc import Mapping

import torch

from raylora.adapters.adapter import ModuleDelta
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.peft.keys import Role, Stored, require_equal
from raylora.adapters.peft.targets import Selection
from raylora.errors import AdapterError, some_of

_WRONG_BASE = "check that it was trained on this base"
_WRONG_CONFIG = "use the adapter_config.json that was saved with these weights"
# Tensors that mean nothing unless an option is set. torchtune saves DoRA without its own.
_OPTION_FOR = {Role.MAGNITUDE: "use_dora", Role.LORA_BIAS: "lora_bias"}


class _Tensors:
    """A module's tensors, each taken out as it is understood."""

    def __init__(self, module: str, stored: Mapping[Role, Stored]) -> None:
        self._module = module
        self.left = dict(stored)

    def take(self, role: Role, shape: tuple[int, ...]) -> torch.Tensor | None:
        if role not in self.left:
            return None
        key, tensor = self.left.pop(role)
        if tensor.shape != shape:
            raise AdapterError(
                f"{key} has shape {list(tensor.shape)} where {list(shape)} is needed; {_WRONG_BASE}"
            )
        return tensor

    def require(self, role: Role, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self.take(role, shape)
        if tensor is None:
            raise AdapterError(
                f"the tensor {self._module}.{role.value} is missing; check that the adapter was "
                f"saved whole, and {_WRONG_CONFIG}"
            )
        return tensor

    def parameter(
        self, outer: Role, inner: Role, shape: tuple[int, ...], saved: bool
    ) -> torch.Tensor | None:
        """A weight or bias. A saved module runs its own copy, and not the original under it."""
        if not saved and outer in self.left and inner in self.left:
            require_equal(self.left[outer], self.left[inner], "keep only the right one")
        own, original = self.take(outer, shape), self.take(inner, shape)
        return original if own is None else own


def read_delta(
    name: str,
    stored: Mapping[Role, Stored],
    selection: Selection,
    tokens: Mapping[str, tuple[int, ...]],
    config: PeftConfig,
    layout: ModelLayout,
    vocab_size: int,
) -> ModuleDelta:
    spec = layout.modules[name]
    shape = _shape(name, stored, layout, vocab_size)
    tensors = _Tensors(name, stored)

    saved_shape = shape[::-1] if spec.transposed else shape
    weight = tensors.parameter(Role.WEIGHT, Role.INNER_WEIGHT, saved_shape, selection.saved)
    if weight is not None and spec.transposed:
        weight = weight.T
    bias = None
    if spec.has_bias:
        bias = tensors.parameter(Role.BIAS, Role.INNER_BIAS, shape[:1], selection.saved)

    a = b = lora_bias = magnitude = None
    scale = 0.0
    embedding = spec.kind == "embedding"
    a_role, b_role = (Role.EMBEDDING_A, Role.EMBEDDING_B) if embedding else (Role.A, Role.B)
    if len(shape) == 2 and (a_role in stored or b_role in stored):
        rank = _rank(stored.get(a_role), stored.get(b_role), selection)
        scale = config.scale(selection.alpha, rank)
        inputs, outputs = shape if embedding else shape[::-1]
        a, b = tensors.require(a_role, (rank, inputs)), tensors.require(b_role, (outputs, rank))
        if embedding:  # Its weight is [inputs, outputs], the transpose of a linear's.
            a, b = b.T, a.T
        elif config.lora_bias:
            lora_bias = tensors.require(Role.LORA_BIAS, (outputs,))
        if config.use_dora:
            magnitude = tensors.require(Role.MAGNITUDE, (outputs,))

    token_ids = tokens.get(name, ())
    rows = None
    if token_ids:
        _check_trained_rows(
            name, token_ids, shape, selection.saved or (embedding and a is not None)
        )
        rows = tensors.require(Role.ROWS, (len(token_ids), shape[1]))

    if tensors.left:
        keys = some_of(entry.key for entry in tensors.left.values())
        for role, option in _OPTION_FOR.items():
            if role in tensors.left and a is not None and not getattr(config, option):
                raise AdapterError(
                    f"its config does not set {option}, which the leftover tensors {keys} need; "
                    f'if it was trained so, put "{option}": true in adapter_config.json'
                )
        if Role.ROWS in tensors.left:
            raise AdapterError(
                f"its config has no trainable_token_indices for the leftover tensors {keys}; "
                f"{_WRONG_CONFIG}"
            )
        raise AdapterError(
            f"neither its config nor the base's {name} has a use for the leftover tensors {keys}; "
            f"{_WRONG_BASE}, and {_WRONG_CONFIG}"
        )
    frozen = weight is not None and not selection.saved and Role.WEIGHT not in stored
    return ModuleDelta(weight, bias, rows, token_ids, a, b, scale, lora_bias, magnitude, frozen)


def _shape(
    name: str, stored: Mapping[Role, Stored], layout: ModelLayout, vocab_size: int
) -> tuple[int, ...]:
    """The module's shape under this adapter, which picks its own vocabulary and labels."""
    shape = layout.modules[name].shape
    if name in (layout.token_embedding, LM_HEAD):
        return (vocab_size, shape[1])
    if layout.classifier and name == layout.classifier[-1]:
        weight = stored.get(Role.WEIGHT) or stored.get(Role.INNER_WEIGHT)
        if weight is not None and weight.tensor.ndim == 2:
            return (len(weight.tensor), shape[1])
    return shape


def _rank(a: Stored | None, b: Stored | None, selection: Selection) -> int:
    entry, axis = (a, 0) if a is not None else (b, 1)
    assert entry is not None
    if entry.tensor.ndim != 2:
        raise AdapterError(
            f"{entry.key} has shape {list(entry.tensor.shape)}, which is not a matrix; with "
            "DeepSpeed ZeRO-3 or FSDP, gather the weights before saving"
        )
    rank = entry.tensor.shape[axis]
    if selection.rank not in (None, rank):
        raise AdapterError(
            f"{entry.key} has shape {list(entry.tensor.shape)}, of rank {rank}, but its config "
            f"gives rank {selection.rank}, so its scale is unknown; {_WRONG_CONFIG}"
        )
    return rank


def _check_trained_rows(
    name: str, token_ids: tuple[int, ...], shape: tuple[int, ...], trained_otherwise: bool
) -> None:
    if len(shape) != 2 or max(token_ids) >= shape[0]:
        raise AdapterError(
            f"trainable_token_indices has the token {max(token_ids)}, which {name} (shape "
            f"{list(shape)}) has no row for; {_WRONG_BASE}"
        )
    if trained_otherwise:
        raise AdapterError(
            f"{name} has trained token rows and is also a LoRA target or in modules_to_save, "
            "which PEFT cannot run; train it in only one of those ways"
        )
