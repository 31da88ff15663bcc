"""What a step needs for the rows that hold images' features in place of tokens."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raylora.kernels.interface import Kernels
from raylora.kernels.operands import Sequences
from raylora.kernels.tiling import spread
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.step import BothWays, Spans, Step, StepImages


def with_images(step: Step, spans: Spans, model: ModelDescription, kernels: Kernels) -> Step:
    assert spans.images is not None and model.vision is not None
    _, firsts, lengths = spans.images.runs.T
    rows = upload(_rows(firsts, lengths), kernels.device)
    layers = model.vision.both_ways(model.config)
    again = _both_ways(spans, layers == "all", model, kernels) if layers else None
    return replace(step, images=StepImages(rows, spans.images.features.to(kernels.device), again))


def backbone_inputs(images: StepImages, tokens: int) -> dict[str, Any]:
    """Qwen3-VL adds features from inside its tower to the outputs of its first layers."""
    if len(images.features) == 1:
        return {}
    mask = torch.zeros(1, tokens, dtype=torch.bool, device=images.rows.device)
    mask.index_fill_(1, images.rows, True)
    return {"visual_pos_masks": mask, "deepstack_visual_embeds": list(images.features[1:])}


def _both_ways(spans: Spans, in_all: bool, model: ModelDescription, kernels: Kernels) -> BothWays:
    """Each run is a span that ends with it. The scheduler ends no step inside a run."""
    assert spans.images is not None
    span, firsts, lengths = spans.images.runs.T
    before = firsts - (spans.query_lens.cumsum() - spans.query_lens)[span]
    if spans.block_tables is None:  # With no cache, the rows before it come along.
        along, cached, tables = before, 0 * before, None
    else:
        along, tables = 0 * before, spans.block_tables[span]
        cached = spans.cached_lens[span] + before
    counts = along + lengths
    again = Sequences(counts.astype(np.int32), cached.astype(np.int32), tables)
    plans = {shape: kernels.plan_attention(again, shape) for shape in model.attention_shapes}
    rows, kept = _rows(firsts - along, counts), _rows(counts.cumsum() - lengths, lengths)
    return BothWays(in_all, upload(rows, kernels.device), plans, upload(kept, kernels.device))


def _rows(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    run, within = spread(lengths)
    return (firsts[run] + within).astype(np.int64)
