"""Weights packed into panels, and the launches that multiply by them and add the adapters."""

import math
from functools import cache
from typing import NamedTuple

import torch

from raylora.kernels.cpu import linear
from raylora.kernels.cpu.memory import HugePageSlabs
from raylora.kernels.cpu.plans import LoRAPlan
from raylora.kernels.cpu.routing import Routing
from raylora.kernels.cpu.tiles import DOT_COLUMNS, PANEL, pitch
from raylora.kernels.cpu.workspace import Workspace, require_floats
from raylora.kernels.interface import Site


def to_panels(weights: torch.Tensor, slabs: HugePageSlabs) -> torch.Tensor:
    """[count, out, in] -> [count, panels, in, PANEL], converted as it is copied."""
    count, width, depth = weights.shape
    whole, shape = width // PANEL, (count, -(-width // PANEL), depth, PANEL)
    panels = slabs.zeros(math.prod(shape)).view(shape)
    panels[:, :whole] = weights[:, : whole * PANEL].unflatten(1, (whole, PANEL)).mT
    panels[:, whole:, :, : width % PANEL] = weights[:, None, whole * PANEL :].mT
    return panels


class PanelWeight(NamedTuple):
    # [panels, in, PANEL]: what one tile reads is contiguous.
    panels: torch.Tensor
    width: int
    work: Workspace

    def linear(
        self, x: torch.Tensor, bias: torch.Tensor | None, site: Site, plan: LoRAPlan
    ) -> torch.Tensor:
        work, threads, (rows, depth) = self.work, torch.get_num_threads(), x.shape
        if depth != self.panels.shape[1]:
            raise ValueError(f"linear cannot multiply {x.shape} by {self.panels.shape[1]} inputs")
        y = work.output(rows, self.width)
        bias_at = work.zeros_for(self.width) if bias is None else bias.data_ptr()
        call = linear_call(work, y, x, self.panels.data_ptr(), bias_at, site, plan)
        if rows >= threads * linear.ROWS_WORTH_A_THREAD:
            work.run(linear.linear_by_rows, threads, call)
        else:
            work.run(linear.base_by_panels, threads, call)
            launch_lora(work, call)
        return y

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self.panels[indices // PANEL, :, indices % PANEL].contiguous()


class PanelExperts(NamedTuple):
    # [experts, panels, in, PANEL]
    panels: torch.Tensor
    width: int
    work: Workspace

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        index: int,
        routing: Routing,
        by_token: bool,
    ) -> torch.Tensor:
        from raylora.kernels.cpu import experts

        work, threads, pieces = self.work, torch.get_num_threads(), len(routing.pieces)
        count, panels, depth, _ = self.panels.shape
        require_floats("linear", x, bias)
        rows = len(routing.places if by_token else routing.pairs)
        if x.shape != (rows, depth) or routing.experts != count:
            raise ValueError(f"linear needs [{rows}, {depth}], routed among {count} experts")
        y = work.output(len(routing.pairs), self.width)
        biases = (
            (work.zeros_for(self.width), 0) if bias is None else (bias.data_ptr(), bias.stride(0))
        )
        # With fewer pieces than threads, several threads share each one.
        parts = min(panels, -(-threads // max(1, pieces)))
        floats = experts.scratch_floats(routing.longest, depth, routing.max_rank)
        call = experts.ExpertsCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), by_token, self.panels.data_ptr(), *biases),
            *(self.width, depth, pitch(depth), index),
            *(routing.pairs.data_ptr(), routing.pieces.data_ptr(), pieces, routing.longest),
            *(parts, *work.scratch_for(threads, floats)),
        )
        work.run(experts.experts_linear, threads, call)
        return y


def launch_lora(work: Workspace, call: linear.LinearCall) -> None:
    if call.tile_count:
        threads = torch.get_num_threads() if call.tile_count > 1 else 1
        work.run(linear.adapters_by_tiles, threads, call)


def linear_call(
    work: Workspace,
    y: torch.Tensor,
    x: torch.Tensor,
    weight: int,
    bias: int,
    site: Site,
    plan: LoRAPlan,
) -> linear.LinearCall:
    (rows, depth), width = x.shape, y.shape[1]
    if x.dtype != torch.float32 or rows != plan.rows or x.stride(1) != 1:
        raise ValueError(f"linear cannot read {x.dtype} {x.shape} with strides {x.stride()}")
    x_pitch, copied = linear.block_copy(rows, depth, x.stride(0))
    floats = max(copied, linear.LORA_TILE_ROWS * (plan.max_rank + DOT_COLUMNS))
    return linear.LinearCall(
        *(y.data_ptr(), x.data_ptr(), x.stride(0), x_pitch, weight, bias),
        *(rows, width, depth, plan.tiles.data_ptr(), plan.count),
        *work.scratch_for(torch.get_num_threads(), floats),
        *(site.first_slice, len(site.widths), _widths(site.widths).data_ptr()),
    )


@cache
def _widths(widths: tuple[int, ...]) -> torch.Tensor:
    """Kept for good, since a kernel is given its address."""
    return torch.tensor(widths, dtype=torch.int64, device="cpu")
