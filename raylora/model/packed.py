"""A base model that runs many sequences, each with its own adapter, in one forward pass."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from raylora.adapters.adapter import Adapter
from raylora.kernels.interface import AdapterBank, Arena, Kernels
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import BASE_SLOT, Segments, StepTables
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.image_rows import backbone_inputs, with_images
from raylora.model.loading import load_checkpoint
from raylora.model.replace_layers import ReplacedLayers
from raylora.model.sharding.group import ALONE, Group
from raylora.model.step import (
    ForwardContext,
    Run,
    SlotWeights,
    Spans,
    Step,
    joined,
    token_table,
)


class PackedModel:
    bank: AdapterBank

    def __init__(
        self, description: ModelDescription, kernels: Kernels, group: Group = ALONE
    ) -> None:
        task_model, self.description = load_checkpoint(description, kernels.dtype)
        self.layout = self.description.layout
        self.kernels = kernels
        self.group = group
        self.slots = {BASE_SLOT: SlotWeights(None, self.layout.vocab_size, torch.empty(0), {})}
        self._mrope = bool(description.vision and description.vision.mrope)
        self._patched: set[int] = set()
        self._context = ForwardContext(group)
        self.layers = ReplacedLayers(task_model, self.description, kernels, self._context)

    def allocate(
        self, slots: int, adapter_bytes: int, blocks: int, block_size: int, states: int = 0
    ) -> None:
        """Make the adapter bank and the layers' caches. They are sized once the weights are in."""
        self.bank = self.kernels.new_bank(slots, len(self.layout.slices), adapter_bytes)
        self._context.plan_lora = partial(self.kernels.plan_lora, bank=self.bank)
        for layer in self.layers.caching if blocks else ():
            layer.allocate_cache(blocks, block_size)
        for state in self.layers.states if states else ():
            state.allocate(states)

    @property
    def can_share_arena(self) -> bool:
        return isinstance(self.bank, Arena) and len(self.description.attention_shapes) == 1

    def allocate_shared(self, slots: int, arena_bytes: int, block_size: int, states: int) -> None:
        """As `allocate`, but with the caches in the bank's own memory."""
        self.allocate(slots, arena_bytes, 0, block_size, states)
        assert isinstance(self.bank, Arena)
        layers = self.layers.caching
        caches = self.bank.caches(layers[0].shape, len(layers), block_size)
        for layer, cache in zip(layers, caches, strict=True):
            layer.cache = cache

    def load(self, slot: int, offset: int, adapter: Adapter) -> None:
        weights = self.bank.place(slot, offset, adapter.weights, adapter.table)
        self.slots[slot] = SlotWeights(adapter.digest, adapter.vocab_size, weights, adapter.patches)
        if adapter.patches:
            self._patched.add(slot)

    def evict(self, slot: int) -> None:
        self.bank.clear(slot)
        del self.slots[slot]
        self._patched.discard(slot)

    def base_tensor(self, module: str, parameter: str) -> torch.Tensor:
        """This rank's part of one of the base's tensors, where it lies: on a GPU, a view."""
        if module in self.layers.head_tensors:
            return self.layers.head_tensors[module][parameter]
        return self.layers.owners[module].base_tensor(module, parameter)

    def runs(self, slots: np.ndarray, lengths: np.ndarray | None = None) -> list[Run]:
        """Joins neighbours that share a slot. Each has `lengths[i]` rows, or else one."""
        segments = joined(slots, np.ones(len(slots), np.int32) if lengths is None else lengths)
        stops = np.cumsum(segments.lengths).tolist()
        bounds = zip([0, *stops], stops, segments.slots.tolist(), strict=False)
        return [Run(start, stop, slot, self.slots[slot]) for start, stop, slot in bounds]

    def patched_runs(self, segments: Segments) -> list[Run]:
        """The runs whose adapters have patches. Most have none, and a step may have hundreds."""
        if self._patched.isdisjoint(segments.slots.tolist()):
            return []
        return [run for run in self.runs(segments.slots, segments.lengths) if run.held.patches]

    def token_table(self, spans: Spans) -> np.ndarray:
        model = self.description
        follows_pad = model.family.positions_follow_pad
        return token_table(spans, model.config.pad_token_id if follows_pad else None, self._mrope)

    def forward(self, spans: Spans, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """[tokens, hidden]. `token_ids`, int64 [tokens] on the device, replaces the spans' own."""
        step = self.prepare(spans)
        if token_ids is not None:
            step = replace(step, token_ids=token_ids[None])
        if spans.images is not None:
            step = with_images(step, spans, self.description, self.kernels)
        return self.run(step, self.embed(step))

    def prepare(self, spans: Spans) -> Step:
        """Derive every table of a step from its spans."""
        model, kernels = self.description, self.kernels
        segments = joined(*spans.pieces())
        runs = (
            self.runs(*spans.pieces()) if model.family.reads_runs else self.patched_runs(segments)
        )
        tables = StepTables(
            upload(self.token_table(spans), kernels.device),
            kernels.plan_lora(segments, self.bank),
            {shape: kernels.plan_attention(spans, shape) for shape in model.attention_shapes},
            kernels.plan_states(spans) if model.states else None,
        )
        return Step.of(tables, runs, int(spans.query_lens.max()), spans.block_tables is not None)

    def embed(self, step: Step) -> torch.Tensor:
        """[tokens, hidden]: each token's embedding under its own adapter."""
        with self._context.to(step), torch_ops(self.kernels):
            embeds = self.layers.owners[self.layout.token_embedding](self._as_read(step))[0]
        if step.images is not None:
            embeds[step.images.rows] = step.images.features[0]
        return embeds

    def run(self, step: Step, embeds: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] -> the backbone's last hidden states."""
        family = self.description.family
        extras: dict[str, Any] = {"use_cache": False} if family.decoder else {}
        if step.images is not None:
            extras |= backbone_inputs(step.images, len(embeds))
        if family.token_types:
            extras["token_type_ids"] = step.token_type_ids
        with self._context.to(step), torch_ops(self.kernels):
            if family.token_inputs:
                extras |= family.token_inputs(self.layers.backbone, self._as_read(step))
            output = self.layers.backbone(
                inputs_embeds=embeds[None], position_ids=step.positions, **extras
            )
        return output[0][0]

    def _as_read(self, step: Step) -> torch.Tensor:
        ids = step.token_ids
        for each in self.description.padded_token_ids:
            ids = ids.masked_fill(ids == each, self.description.config.pad_token_id)
        return ids
