"""The short causal convolution, which carries each sequence's last inputs from step to step."""

from typing import NamedTuple

from raylora.kernels.cpu.simd import LANES, clear, compiled, copy, exp, load, prefetch, splat, store
from raylora.kernels.cpu.spans import span_at
from raylora.kernels.cpu.threads import arguments, kernel, next_task, next_worker
from raylora.kernels.operands import NO_STATE

# A task is this many channels of one span, so no two tasks touch the same part of a state.
TASK_CHANNELS = 512


class ConvCall(NamedTuple):
    y: int
    x: int
    x_stride: int
    weight: int
    bias: int
    channels: int
    taps: int
    silu: int
    states: int
    state_stride: int
    spans: int
    span_count: int
    scratch: int
    scratch_bytes: int


@compiled
def _input(token: int, x: int, x_stride: int, earlier: int) -> int:
    """Tokens before the span's first are negative, and lie before the address `earlier`."""
    return x + 4 * token * x_stride if token >= 0 else earlier + 4 * token * TASK_CHANNELS


@kernel
def causal_conv(launch: int) -> None:
    call = arguments(launch, ConvCall)
    channels, kept = call.channels, call.taps - 1
    scratch = call.scratch + call.scratch_bytes * next_worker(launch)
    earlier = scratch + 4 * kept * TASK_CHANNELS
    parts = (channels + TASK_CHANNELS - 1) // TASK_CHANNELS
    task = next_task(launch)
    while task < call.span_count * parts:
        span, first = span_at(call.spans, task // parts), task % parts * TASK_CHANNELS
        width, states = min(TASK_CHANNELS, channels - first), call.states + 4 * first
        x = call.x + 4 * (span.row * call.x_stride + first)
        # A copy, since the span may write the state that it reads.
        for row in range(kept):
            target = scratch + 4 * row * TASK_CHANNELS
            if span.read == NO_STATE:
                clear(target, width)
            else:
                copy(target, states + 4 * (span.read * call.state_stride + row * channels), width)
        for token in range(span.rows):
            for i in range(0, width, LANES):
                prefetch(x + 4 * ((token + 2) * call.x_stride + i))
                y = load(call.bias, first + i, width - i, 0.0)
                for tap in range(call.taps):
                    seen = _input(token - kept + tap, x, call.x_stride, earlier)
                    weight = load(call.weight, tap * channels + first + i, width - i, 0.0)
                    y = y + weight * load(seen, i, width - i, 0.0)
                if call.silu:
                    y = y / (splat(1.0) + exp(splat(0.0) - y))
                store(call.y, (span.row + token) * channels + first + i, width - i, y)
        for index, after in ((span.snapshot, span.snapshot_after), (span.write, span.rows)):
            for row in range(0 if index == NO_STATE else kept):
                seen = _input(after - kept + row, x, call.x_stride, earlier)
                copy(states + 4 * (index * call.state_stride + row * channels), seen, width)
        task = next_task(launch)
