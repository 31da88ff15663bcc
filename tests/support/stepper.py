"""A model on the Triton kernels that a test steps by hand, and a record of what a step does."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from raylora.adapters.adapter import BASE
from raylora.adapters.build import load_adapter
from raylora.adapters.pool import AdapterPool
from raylora.adapters.sources import AdapterSources
from raylora.engine.execution.forward import EagerForward
from raylora.engine.execution.graphs import GraphForward
from raylora.kernels.triton.backend import TritonKernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.model.step import Span
from raylora.outputs import EngineStats
from raylora.tasks import TASKS

BLOCK_SIZE = 16
MAX_BLOCKS = 64
MAX_ROWS = 20


class Stepper:
    def __init__(self, folder, device="cpu", dtype=torch.float32):
        self.model = PackedModel(describe(folder, TASKS["generate"]), TritonKernels(device, dtype))
        self.model.allocate(8, 16 << 20, MAX_ROWS * MAX_BLOCKS, BLOCK_SIZE)
        for layer in self.model.attentions:
            layer.cache.keys.normal_()
            layer.cache.values.normal_()
        self.stats = EngineStats()
        self.eager = EagerForward(self.model)
        shapes = self.model.description.attention_shapes
        graphs = self.model.kernels.new_graphs(self.model.bank, shapes, 4, MAX_ROWS, MAX_BLOCKS)
        self.graphs = GraphForward(self.model, graphs, self.stats)
        self.graphs.capture()
        self._pool = AdapterPool(self.model.bank, 8)

    def lease(self, adapter):
        if adapter is None:
            return self._pool.acquire(BASE)
        model, files = self.model, AdapterSources(None, None).read(adapter)
        loaded = load_adapter(files, model.layout, model.base_tensor, model.kernels.dtype, None)
        return self._pool.acquire(loaded)

    def decoding(self, leases, cached_lens):
        """One-token spans, each after a context of random keys and values."""
        return [
            Span(
                lease, [5 + row], cached, [*range(row * MAX_BLOCKS, (row + 1) * MAX_BLOCKS)][:used]
            )
            for row, (lease, cached) in enumerate(zip(leases, cached_lens, strict=True))
            for used in [cached // BLOCK_SIZE + 1]
        ]

    def check_replay(self, spans):
        before = self.stats.graph_replays
        with torch.inference_mode():
            replayed = self.graphs.hidden(spans, None).float()
            expected = self.eager.hidden(spans, None).float()
        assert self.stats.graph_replays == before + 1
        error = (replayed - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() <= max(8 * torch.finfo(self.model.kernels.dtype).eps, 1e-5)


def check_bucket_edges(stepper, adapters, sizes):
    """Largest first, so that each step finds a larger one's tables in the buffer."""
    leases = [stepper.lease(adapter) for adapter in (None, *adapters)]
    for size in sorted(sizes, reverse=True):
        lengths = [(530 if row == size % 3 else 3 * row) for row in range(size)]
        mix = [leases[(row + size) % len(leases)] for row in range(size)]
        stepper.check_replay(stepper.decoding(mix, lengths))


class Recording(TorchDispatchMode):
    """Every torch op and kernel launch, with its scalars, grid, shapes, strides and addresses.

    Memory allocated during the recording is named by the order of its allocation, as a graph's own
    pool would place it. All other memory is named by its address.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self.host_traffic = []
        self._allocations = {}
        # Nothing seen is freed, so no address can mean two things, in this recording or the next.
        self._alive = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._note(str(op), (args, kwargs))
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if reads or op is torch.ops.aten.lift_fresh.default:
            self.host_traffic.append(str(op))
        result = op(*args, **kwargs or {})
        given = {_base(leaf) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and _base(leaf) not in given:
                self._allocations.setdefault(_base(leaf), f"new {len(self._allocations)}")
                self._alive.append(leaf)
        return result

    def launch(self, kernel, grid, *args, **named):
        self._note(kernel.fn.__name__, (grid, args, named))

    @contextmanager
    def of(self, kernels, monkeypatch):
        """Kernels are recorded and not run. On a CPU, `tolist` and `numpy` bypass dispatch."""
        with monkeypatch.context() as patch, self:
            patch.setattr(kernels, "launch", self.launch)
            for name in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, name, lambda _, n=name: self.host_traffic.append(n))
            yield self

    def _note(self, name, arguments):
        self.calls.append((name, tree_map(self._describe, arguments)))

    def _describe(self, value):
        if not torch.is_tensor(value):
            return value
        self._alive.append(value)
        memory = self._allocations.get(_base(value), _base(value))
        return f"{memory}+{value.storage_offset()} {value.dtype} {value.shape} {value.stride()}"


def _base(tensor):
    return tensor.untyped_storage().data_ptr()
