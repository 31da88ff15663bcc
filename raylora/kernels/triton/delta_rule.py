"""Launches the gated delta rule: recurrent for one-token spans, and chunked for the others."""

import torch

from raylora.kernels.triton.delta_rule_kernels import (
    delta_rule_decode,
    delta_rule_scan,
    delta_rule_solve,
)
from raylora.kernels.triton.launch import Launch, ceil_div, power_of_two_from, stride, strides
from raylora.kernels.triton.states import CHUNK, StatePlan

# How many of a state's entries one program holds.
_DECODE_ENTRIES = 4096
_SCAN_ROWS = 64


def launch_delta_rule(
    launch: Launch,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    gates: torch.Tensor,
    states: torch.Tensor | None,
    plan: StatePlan[torch.Tensor],
    recurrent: bool,
) -> torch.Tensor:
    """With `recurrent` no span is chunked, so it cannot matter where a prompt was cut."""
    (rows, heads, dv), (_, k_heads, dk) = v.shape, k.shape
    group = heads // k_heads
    block_k = max(16, power_of_two_from(dk))
    gate_strides = (stride(a, 0), stride(b, 0))
    state_stride = 0 if states is None else states.stride(0)
    out = torch.empty(v.shape, dtype=v.dtype, device=v.device)
    spans = plan.spans if recurrent else plan.decode
    if len(spans):
        block_v = min(power_of_two_from(heads * dv), ceil_div(_DECODE_ENTRIES, block_k))
        launch(
            delta_rule_decode,
            (len(spans), ceil_div(heads * dv, block_v)),
            *(q, k, v, a, b, gates, states, out, spans),
            *(*strides(q, k, v), *gate_strides, state_stride, heads, group),
            DK=dk,
            DV=dv,
            BLOCK_V=block_v,
            BLOCK_K=block_k,
            WHOLE=recurrent,
        )
    if len(plan.prefill) and not recurrent:
        units = v.new_empty(rows, k_heads, 2, dk)
        squares = v.new_empty(rows, heads, 2, CHUNK)
        decays = v.new_empty(rows, heads, 2, dtype=torch.float32)
        launch(
            delta_rule_solve,
            (len(plan.chunks), heads),
            *(q, k, a, b, gates, units, squares, decays, plan.chunks),
            *(*strides(q, k), *gate_strides, group),
            DK=dk,
            BLOCK_K=block_k,
            num_stages=1,
        )
        half = v.itemsize == 2
        block_m = min(max(16, power_of_two_from(dv)), _SCAN_ROWS if half else _SCAN_ROWS // 2)
        launch(
            delta_rule_scan,
            (len(plan.prefill), heads, ceil_div(dv, block_m)),
            *(v, units, squares, decays, states, out, plan.prefill, plan.chunks),
            *(*strides(v), state_stride, group),
            DK=dk,
            DV=dv,
            BLOCK_M=block_m,
            BLOCK_K=block_k,
            num_warps=4 if half else 8,
            num_stages=2 if half else 1,
        )
    return out
