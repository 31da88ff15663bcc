"""The random numbers of sampling: a hash of (stream, position, candidate).

There is no generator state for a neighbour, a preemption or padding to disturb.
"""

import torch

# Tokens race in blocks of this many. A block's own number comes after those of a block's tokens.
BLOCK = 256
# Each position has this many numbers of its stream to itself.
PER_POSITION = 1 << 20
# SplitMix64's constants, as signed numbers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def exponential_noise(streams: torch.Tensor, positions: torch.Tensor, count: int) -> torch.Tensor:
    """float64 [rows, count], each above zero and finite."""
    counters = positions[:, None] * PER_POSITION + torch.arange(count, device=streams.device)
    bits = counters.mul_(GOLDEN).add_(streams[:, None])
    for shift, multiplier in MIXERS:
        bits = bits.bitwise_xor_(_high_bits(bits, shift)).mul_(multiplier)
    return _high_bits(bits, 12).double().add_(0.5).mul_(2.0**-52).log_().neg_()


def _high_bits(bits: torch.Tensor, shift: int) -> torch.Tensor:
    # torch has only the shift that copies the sign bit.
    return (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)
