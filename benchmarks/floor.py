"""A workload's rate if it were only its matmuls, at this machine's best speed."""

import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch

from benchmarks.workloads import Row, Workload, block_linears
from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.operands import BASE_SLOT, Segments, Site
from raylora.model.description import describe
from raylora.tasks import TASKS


@cache
def matmul_flops() -> float:
    """The best of torch's, oneDNN's and our own large float32 matmul, in FLOP/s."""
    x, weight = torch.randn(1536, 768), torch.randn(1536, 768)
    kernels = CPUKernels()
    base_rows = Segments(np.array([len(x)], np.int32), np.array([BASE_SLOT], np.int32))
    plan = kernels.plan_lora(base_rows, kernels.new_bank(1, 1, 0))
    matmuls: list[Callable[[], object]] = [
        partial(torch.nn.functional.linear, x, weight),
        partial(kernels.pack(weight).linear, x, None, Site(0, (1536,)), plan),
    ]
    if torch.backends.mkldnn.is_available():
        matmuls.append(partial(torch.nn.functional.linear, x.to_mkldnn(), weight.to_mkldnn()))
    best = float("inf")
    for matmul in matmuls * 20:
        began = time.perf_counter()
        matmul()
        best = min(best, time.perf_counter() - began)
    return 2 * x.numel() * len(weight) / best


def floor_rate(workload: Workload, rows: list[Row]) -> float:
    model = describe(workload.model, TASKS["embed"])
    config, shapes = model.config, block_linears(workload).values()
    used = [(config.num_experts_per_tok if experts else 1, w, d) for *experts, w, d in shapes]
    base, per_rank = sum(n * w * d for n, w, d in used), sum(n * (w + d) for n, w, d in used)
    query_width = sum(shape.heads * shape.head_dim for shape in model.attention.values())
    products = 0.0
    for row in rows:
        tokens = len(row.token_ids) + max(row.new_tokens - 1, 0)
        rank = 0 if row.adapter is None else workload.ranks[row.adapter]
        keys_seen = tokens / 2 if workload.task == "generate" else tokens
        attention = 2 * keys_seen * query_width
        products += tokens * (base + rank * per_rank + attention)
        products += row.new_tokens * config.vocab_size * config.hidden_size
    return workload.work(rows) / (2 * products / matmul_flops())
