"""Weights packed into panels, and the launches that multiply by them and add the adapters."""

from functools import cache

import torch
import torch.nn.functional as F

from raylora.kernels.cpu import linear
from raylora.kernels.cpu.epilogues import Epilogue
from raylora.kernels.cpu.lora import LORA_TILE_ROWS, shrunk_floats
from raylora.kernels.cpu.memory import HugePageSlabs
from raylora.kernels.cpu.panels import Format, Layout, widened_floats
from raylora.kernels.cpu.plans import LoRAPlan
from raylora.kernels.cpu.routing import Routing
from raylora.kernels.cpu.tiles import LINE_FLOATS, PANEL, pitch
from raylora.kernels.cpu.workspace import Workspace, require_floats, threads_for
from raylora.kernels.operands import Site

# Weights are packed this many at a time, to bound the temporaries.
_PIECE = 1 << 20
# Rows that lie a multiple of this apart all fall in one set of L1, which holds this many.
_L1_SET_FLOATS, _L1_WAYS = 1024, 8
_NO_PANELS = Layout(0, 0, 0, 0, 1, 0, 0, 0)


_NOTHING = Epilogue()


def to_panels(weights: torch.Tensor, form: Format, slabs: HugePageSlabs) -> torch.Tensor:
    """[count, out, in] -> uint8 [count, panels, bytes], converted as it is copied."""
    count, width, depth = weights.shape
    each, step = form.layout(depth).panel_bytes, max(1, _PIECE // (PANEL * depth))
    panels = slabs.zeros(count * -(-width // PANEL) * each).view(count, -1, each)
    for own, weight in zip(panels, weights, strict=True):
        for target, piece in zip(own.split(step), weight.split(step * PANEL), strict=True):
            whole = F.pad(piece, (0, 0, 0, -len(piece) % PANEL)) if len(piece) % PANEL else piece
            form.write(target, whole.unflatten(0, (-1, PANEL)))
    return panels


class PanelWeight:
    def __init__(
        self, weight: torch.Tensor, form: Format, slabs: HugePageSlabs, work: Workspace
    ) -> None:
        self.width, depth = weight.shape
        self._shape = (self.width, depth)
        self.panels = to_panels(weight[None], form, slabs)[0]
        self._address = self.panels.data_ptr()
        self._format, self._layout, self._work = form, form.layout(depth), work

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        site: Site,
        plan: LoRAPlan,
        epilogue: Epilogue = _NOTHING,
    ) -> torch.Tensor:
        y = self._work.output(plan.rows, self.width)
        self.linear_into(y.data_ptr(), x, bias, site, plan, epilogue)
        return y

    def linear_into(
        self,
        y: int,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        site: Site,
        plan: LoRAPlan,
        epilogue: Epilogue,
    ) -> None:
        base = (self._address, 0 if bias is None else bias.data_ptr())
        launch_linear(self._work, y, x, self._shape, site, plan, base, self._layout, epilogue)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._format.rows(self.panels, indices, self._shape[1])


class PanelExperts:
    def __init__(
        self, weights: torch.Tensor, form: Format, slabs: HugePageSlabs, work: Workspace
    ) -> None:
        _, self.width, self._depth = weights.shape
        self.panels = to_panels(weights, form, slabs)
        self._layout, self._work = form.layout(self._depth), work

    def linear(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        index: int,
        routing: Routing,
        by_token: bool,
    ) -> torch.Tensor:
        from raylora.kernels.cpu import experts

        work, threads, pieces = self._work, torch.get_num_threads(), len(routing.pieces)
        (count, panels, _), depth = self.panels.shape, self._depth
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
        floats = experts.scratch_floats(routing.longest, depth, self._layout, routing.max_rank)
        call = experts.ExpertsCall(
            *(y.data_ptr(), x.data_ptr(), x.stride(0), by_token, self.panels.data_ptr(), *biases),
            *(self.width, depth, pitch(depth), index),
            *(routing.pairs.data_ptr(), routing.pieces.data_ptr(), pieces, routing.longest),
            *(parts, *work.scratch_for(threads, floats)),
        )
        work.run(experts.experts_linear, threads, call, self._layout)
        return y


def launch_linear(
    work: Workspace,
    y: int,
    x: torch.Tensor,
    shape: tuple[int, int],
    site: Site,
    plan: LoRAPlan,
    base: tuple[int, int] = (0, 0),
    layout: Layout = _NO_PANELS,
    epilogue: Epilogue = _NOTHING,
) -> None:
    """`base` has the addresses of the panels and the bias. Without panels, y holds their part."""
    rows, (width, depth), (x_stride, step) = plan.rows, shape, x.stride()
    if x.dtype != torch.float32 or x.shape != (rows, depth) or (step != 1 and depth > 1):
        raise ValueError(
            f"linear needs float32 [{rows}, {depth}], and cannot read {x.dtype} {x.shape} with "
            f"strides {x.stride()}"
        )
    threads, zeros, (weight, bias) = torch.get_num_threads(), work.zeros_for(width), base
    by_rows = weight != 0 and rows >= threads * linear.ROWS_WORTH_A_THREAD
    block_rows = linear.block_rows(depth, layout, by_rows)
    staged = bool(layout.convert) or (x_stride % _L1_SET_FLOATS == 0 and rows > _L1_WAYS)
    floats = -(-shrunk_floats(plan.max_rank) // LINE_FLOATS) * LINE_FLOATS
    if staged:
        floats += min(rows, block_rows) * layout.pitch // 4
    widened, updates = 4 * floats, 0
    floats += widened_floats(layout, rows, depth)
    if plan.count and by_rows:
        updates, floats = 4 * floats, floats + LORA_TILE_ROWS * width
    elif plan.count:
        updates = work.updates_for(rows * width)
    call = linear.MatmulCall(
        *(y, x.data_ptr(), x_stride, staged, weight, bias or zeros, zeros),
        *(rows, width, depth, plan.tiles.data_ptr(), plan.count),
        *(site.first_slice, len(site.widths), _widths(site.widths)[0]),
        *work.scratch_for(threads, floats),
        *(widened, updates, block_rows),
    )
    if by_rows:
        work.run(linear.linear_by_rows, threads, call, layout, epilogue)
        return
    work.run(linear.linear_by_panels, threads, call, layout, epilogue)
    if plan.count or epilogue.kind:
        work.again(linear.finish_rows, threads_for(rows * width))


@cache
def _widths(widths: tuple[int, ...]) -> tuple[int, torch.Tensor]:
    """Their address, and the tensor that must be kept for good."""
    kept = torch.tensor(widths, dtype=torch.int64, device="cpu")
    return kept.data_ptr(), kept
