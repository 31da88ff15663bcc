"""A base model that runs many sequences, each with its own adapter, in one forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter, Variant
from raylora.adapters.layout import LM_HEAD
from raylora.kernels.interface import AdapterBank, Kernels
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription, named_modules
from raylora.model.layers import replaced_tokens
from raylora.model.loading import load_checkpoint
from raylora.model.replace_layers import ReplacedLayers
from raylora.model.step import (
    ForwardContext,
    Run,
    Span,
    Step,
    patches_of,
    runs_of,
    segments_of,
    sequences_of,
    token_table,
)


class PackedModel:
    bank: AdapterBank

    def __init__(self, description: ModelDescription, kernels: Kernels) -> None:
        task_model, self.description = load_checkpoint(description, kernels.dtype)
        self.layout = self.description.layout
        self.kernels = kernels
        modules = named_modules(task_model)
        self.head_norm_eps = {
            name: modules[name].eps
            for name in self.layout.classifier
            if hasattr(modules[name], "eps")
        }
        del modules
        self._context = ForwardContext()
        layers = ReplacedLayers(task_model, self.description, kernels, self._context)
        self._backbone = layers.backbone
        self._owners = layers.owners
        self.attentions = layers.attentions
        self._lm_head = layers.lm_head
        self.head_tensors = layers.head_tensors

    def allocate(self, slots: int, adapter_bytes: int, blocks: int, block_size: int) -> None:
        """Make the adapter bank and the KV cache. They are sized once the weights are in."""
        self.bank = self.kernels.new_bank(slots, len(self.layout.slices), adapter_bytes)
        for layer in self.attentions if blocks else ():
            layer.allocate_cache(blocks, block_size)

    def base_tensor(self, module: str, parameter: str) -> torch.Tensor:
        """One of the base's own tensors, on the CPU."""
        if module in self.head_tensors:
            return self.head_tensors[module][parameter].cpu()
        return self._owners[module].base_tensor(module, parameter).cpu()

    def vocab_size(self, variant: Variant) -> int:
        return variant.vocab_size if isinstance(variant, Adapter) else self.layout.vocab_size

    def prepare(self, spans: Sequence[Span]) -> Step:
        """Derive every table of a step from its one list of spans."""
        model = self.description
        runs = runs_of((span.lease, len(span.token_ids)) for span in spans)
        sequences = sequences_of(spans)
        pad_id = model.config.pad_token_id if model.family.positions_follow_pad else None
        table = upload(token_table(spans, sequences, pad_id), self.kernels.device)
        token_ids, positions, rope_lengths, token_type_ids = table.split(1)
        return Step(
            token_ids=token_ids,
            positions=positions,
            rope_lengths=rope_lengths,
            token_type_ids=token_type_ids,
            lora=self.kernels.plan_lora(segments_of(runs), self.bank),
            attention={
                shape: self.kernels.plan_attention(sequences, shape)
                for shape in model.attention_shapes
            },
            patches=patches_of(runs),
        )

    def embed(self, step: Step) -> torch.Tensor:
        """[tokens, hidden]: each token's embedding under its own adapter."""
        with self._context.to(step):
            return self._owners[self.layout.token_embedding](step.token_ids)[0]

    def run(self, step: Step, embeds: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] -> the backbone's last hidden states."""
        family = self.description.family
        extras: dict[str, Any] = {"use_cache": False} if family.decoder else {}
        if family.token_types:
            extras["token_type_ids"] = step.token_type_ids
        with self._context.to(step):
            output = self._backbone(
                inputs_embeds=embeds[None], position_ids=step.positions, **extras
            )
        return output[0][0]

    def logits(self, hidden: torch.Tensor, runs: Sequence[Run]) -> torch.Tensor:
        """float32 [rows, the largest vocabulary among them], with -inf past a row's own."""
        head = self._lm_head
        assert head is not None
        plan = self.kernels.plan_lora(segments_of(runs), self.bank)
        logits = head.packed.linear(hidden, head.bias, head.site, plan).float()
        patched = patches_of(runs).get(LM_HEAD, ())
        sizes = [self.vocab_size(run.lease.variant) for run in runs]
        if max(sizes) > logits.shape[1]:
            logits = F.pad(logits, (0, max(sizes) - logits.shape[1]))
        for run in patched:
            rows, patch = slice(run.start, run.stop), run.lease.patch(LM_HEAD)
            if "weight" in patch:
                own = F.linear(hidden[rows], patch["weight"], patch.get("bias", head.bias))
                logits[rows, : own.shape[1]] = own
            else:
                own = F.linear(hidden[rows], patch["rows"]).float()
                logits[rows].index_copy_(1, replaced_tokens(run, LM_HEAD), own)
        config, family = self.description.config, self.description.family
        if family.logits_divisor:
            logits.div_(getattr(config, family.logits_divisor))
        if family.logits_softcap and (cap := getattr(config, family.logits_softcap)):
            logits.div_(cap).tanh_().mul_(cap)
        for run, size in zip(runs, sizes, strict=True):
            if size < logits.shape[1]:
                logits[run.start : run.stop, size:] = -torch.inf
        return logits
