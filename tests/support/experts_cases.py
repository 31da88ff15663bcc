"""Checks of the experts' kernels, against each token and expert on its own in float64.

The order of pairs is the backend's own, so results are judged once they are combined.
"""

import math

import numpy as np
import torch

from raylora.kernels.operands import ABSENT, BANK_ALIGNMENT, BASE_SLOT, Column
from tests.support.kernel_cases import assert_close, flatten, noise, segments_of, strided


class ExpertsCase:
    """Two layers of experts, up and down. They are slices 1 and 2, and slice 0 is never read."""

    def __init__(self, kernels, ranks, experts=4, top_k=2, hidden=19, inner=35, bias=True):
        """`ranks` has, for each slot, its adapter's rank on each layer."""
        self.kernels, self.experts, self.top_k, self.hidden = kernels, experts, top_k, hidden
        self.rng, dtype, device = np.random.default_rng(0), kernels.dtype, kernels.device
        self.sizes = {1: (inner, hidden), 2: (hidden, inner)}
        self.weights = {i: self._matrices(*size, size[1]) for i, size in self.sizes.items()}
        self.biases = {
            index: noise(self.rng, dtype, experts, width) if bias else None
            for index, (width, _) in self.sizes.items()
        }
        # Some checkpoints hold them transposed, and in another type than the engine's.
        given = {1: self.weights[1].clone(), 2: self.weights[2].mT.contiguous().mT.double()}
        self.packed = {i: kernels.pack_experts(weight.to(device)) for i, weight in given.items()}
        self.adapters = [self._adapter(*pair) for pair in ranks]
        tables = [np.full((3, len(Column)), ABSENT, np.int64) for _ in ranks]
        flat = [flatten(*each, dtype) for each in zip(self.adapters, tables, strict=True)]
        room = (
            max((each.nbytes for each in flat), default=0) // BANK_ALIGNMENT + 1
        ) * BANK_ALIGNMENT
        self.bank = kernels.new_bank(len(ranks) + 1, 3, (len(ranks) + 1) * room)
        for slot, table in enumerate(tables):
            table[:, Column.RANK] = (0, *ranks[slot])
            self.bank.place(slot, slot * room, flat[slot], table)

    def _matrices(self, rows, columns, summed):
        return noise(self.rng, self.kernels.dtype, self.experts, rows, columns, scale=summed**-0.5)

    def _adapter(self, *ranks):
        tensors = {}
        for (index, (width, depth)), rank in zip(self.sizes.items(), ranks, strict=True):
            if rank:
                tensors[index, Column.A] = self._matrices(rank, depth, depth)
                tensors[index, Column.B] = self._matrices(rank, width, rank)
        return tensors

    def tokens(self, count, choices=None):
        """Random inputs, their experts from among `choices`, and those experts' weights."""
        choices = range(self.experts) if choices is None else choices
        ids = np.stack([self.rng.permutation(choices)[: self.top_k] for _ in range(count)])
        x, shares = (
            noise(self.rng, self.kernels.dtype, count, n) for n in (self.hidden, self.top_k)
        )
        return x, torch.from_numpy(ids), shares

    def launch(self, slots, x, ids, shares):
        kernels, device = self.kernels, self.kernels.device
        plan = kernels.plan_lora(segments_of(slots), self.bank)
        routing, y = kernels.route(ids.to(device), self.experts, plan), x
        for index, packed in self.packed.items():
            bias = None if self.biases[index] is None else self.biases[index].to(device)
            y = packed.linear(strided(y, device), bias, index, routing, by_token=index == 1)
            assert y.shape == (ids.numel(), self.sizes[index][0]) and y.is_contiguous()
        return kernels.combine(y, shares.to(device), routing)

    def _through(self, expert, slot, x):
        own = {} if slot == BASE_SLOT else self.adapters[slot]
        for index, weight in self.weights.items():
            y = weight[expert].double() @ x
            if self.biases[index] is not None:
                y += self.biases[index][expert]
            if (index, Column.A) in own:
                a, b = (own[index, column][expert].double() for column in (Column.A, Column.B))
                y += a @ x @ b
            x = y
        return x

    def check(self, slots, choices=None):
        x, ids, shares = self.tokens(len(slots), choices)
        expected = torch.zeros(x.shape, dtype=torch.float64)
        for token, slot in enumerate(slots):
            for expert, share in zip(ids[token].tolist(), shares[token].tolist(), strict=True):
                expected[token] += share * self._through(expert, slot, x[token].double())
        assert_close(self.launch(slots, x, ids, shares), expected, self.kernels.dtype)


def check_mixed_adapters(kernels, **sizes):
    """Of different ranks, on one layer or both, beside base rows. A slot may come twice."""
    case = ExpertsCase(kernels, [(3, 17), (0, 8), (5, 0)], **sizes)
    case.check([1, 1, BASE_SLOT, 0, 0, 0, 2, 1])


def check_base_alone(kernels):
    case = ExpertsCase(kernels, [], experts=3, top_k=1, bias=False)
    case.check([BASE_SLOT] * 5)
    case.check([BASE_SLOT])


def check_crowded_experts(kernels, tokens=70, **sizes):
    """All tokens choose the same few, and the others get none."""
    case = ExpertsCase(kernels, [(4, 4), (2, 1)], experts=5, **sizes)
    case.check([1] * (tokens - 3) + [0, 0, BASE_SLOT], choices=(1, 3))


def check_tokens_before(kernels):
    """Not by a bit, even when those are all NaN."""
    case, slots = ExpertsCase(kernels, [(3, 2)], experts=2), [BASE_SLOT, 0, 0, 0]
    x, ids, shares = case.tokens(len(slots))
    first = case.launch(slots, x, ids, shares)[2:]
    x[:2] = math.nan
    assert torch.equal(case.launch(slots, x, ids, shares)[2:], first)
