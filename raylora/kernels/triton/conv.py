"""The causal convolution: one launch reads the states, and a second one replaces them."""

import torch
import triton
import triton.language as tl

from raylora.kernels.triton.launch import Launch, ceil_div, power_of_two_from, stride
from raylora.kernels.triton.states import StatePlan

_ENTRIES = 2048
_MAX_COLUMNS = 256


@triton.jit(do_not_specialize=["rows"])
def causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    state_stride: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`bias` and `states` may be None. Grid: (row blocks, column blocks)."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    mask = (row < rows) & (column < width)
    place = tl.load(tokens + row * 2, row < rows, 0)
    read = tl.load(tokens + row * 2 + 1, row < rows, -1).to(tl.int64)
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        lag = TAPS - 1 - tap
        value = tl.load(x + (row - lag) * x_stride + column, mask & (place >= lag), 0.0)
        if states is not None and tap < TAPS - 1:
            earlier = states + read * state_stride + (place + tap) * width
            value = tl.load(earlier + column, mask & (place < lag) & (read >= 0), value)
        total += value.to(tl.float32) * tl.load(weight + tap * width + column, column < width, 0.0)
    if bias is not None:
        total += tl.load(bias + column, column < width, 0.0)
    if SILU:
        total /= 1 + tl.exp(-total)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["count"])
def write_conv_states(
    x: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    state_stride: tl.tensor,
    width: tl.tensor,
    KEPT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (span blocks, column blocks). A span has two rows of a block: WRITE's and SNAPSHOT's.

    Entries go oldest first, and each comes from a later one, so a state can shift in place.
    """
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    entry, real = spans + m // 2 * 6, m // 2 < count
    first_row = tl.load(entry, real, 0).to(tl.int64)
    read = tl.load(entry + 2, real, -1).to(tl.int64)
    target = tl.load(entry + 3 + m % 2, real, -1).to(tl.int64)
    after = tl.load(entry + 1 + m % 2 * 4, real, 0)
    mask = (target >= 0) & (column < width)
    for index in tl.static_range(KEPT):
        place = after + (index - KEPT)
        earlier = states + read * state_stride + (after + index) * width
        value = tl.load(x + (first_row + place) * x_stride + column, mask & (place >= 0), 0.0)
        value = tl.load(earlier + column, mask & (place < 0) & (read >= 0), value)
        # Another thread may be about to read the entry that this one overwrites.
        tl.debug_barrier()
        tl.store(states + target * state_stride + index * width + column, value, mask)


def launch_conv(
    launch: Launch,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    silu: bool,
    states: torch.Tensor | None,
    plan: StatePlan[torch.Tensor],
) -> torch.Tensor:
    (rows, width), taps, spans = x.shape, len(weight), len(plan.spans)
    states = states if taps > 1 else None
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    block_n = min(power_of_two_from(width), _MAX_COLUMNS)
    block_m = _ENTRIES // block_n
    sizes = (stride(x, 0), 0 if states is None else states.stride(0), width)
    launch(
        causal_conv,
        (ceil_div(rows, block_m), ceil_div(width, block_n)),
        *(x, weight, bias, states, out, plan.tokens, rows, *sizes),
        TAPS=taps,
        SILU=bool(silu),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    if states is not None:
        launch(
            write_conv_states,
            (ceil_div(2 * spans, block_m), ceil_div(width, block_n)),
            *(x, states, plan.spans, spans, *sizes),
            KEPT=taps - 1,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )
    return out
