"""A model on the Triton kernels that a test steps by hand, and a record of what a step does."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from raylora.adapters.build import load_adapter
from raylora.adapters.sources import AdapterSources
from raylora.engine.execution.graphs import GraphRunner
from raylora.kernels.operands import BASE_SLOT, NO_STATE, StateColumn
from raylora.kernels.triton.backend import TritonKernels
from raylora.model.description import describe
from raylora.model.packed import PackedModel
from raylora.model.step import Spans
from raylora.tasks import TASKS

BLOCK_SIZE = 16
MAX_BLOCKS = 64
MAX_ROWS = 20
MAX_TOKENS = 1280
SLOT_BYTES = 4 << 20


def spans_of(rows):
    """`rows` is (slot, token ids, cached tokens, blocks) for each span."""
    slots, tokens, cached, blocks = zip(*rows, strict=True)
    tables = np.zeros((len(rows), max(map(len, blocks))), np.int32)
    for table, own in zip(tables, blocks, strict=True):
        table[: len(own)] = own
    lens, cached, slots = (np.array(c, np.int32) for c in ([*map(len, tokens)], cached, slots))
    ids = np.concatenate(tokens)
    return Spans(lens, cached, tables if tables.size else None, slots, 0 * lens, ids, 0 * ids)


class Stepper:
    def __init__(self, folder, device="cpu", dtype=torch.float32, task="generate"):
        self.model = PackedModel(describe(folder, TASKS[task]), TritonKernels(device, dtype))
        self._blocks = blocks = MAX_BLOCKS * TASKS[task].generates
        self.model.allocate(8, 8 * SLOT_BYTES, MAX_ROWS * blocks, BLOCK_SIZE, MAX_ROWS)
        for layer in self.model.layers.caching if blocks else ():
            layer.cache.keys.normal_()
            layer.cache.values.normal_()
        self.graphs = GraphRunner.of(self.model, MAX_ROWS, MAX_TOKENS, blocks, BLOCK_SIZE)
        self.graphs.capture()

    def slot(self, adapter):
        if adapter is None:
            return BASE_SLOT
        model, files = self.model, AdapterSources(None, None).read(adapter)
        loaded = load_adapter(files, model.layout, model.base_tensor, model.kernels.dtype, None)
        slot = len(model.slots) - 1
        model.load(slot, slot * SLOT_BYTES, loaded)
        return slot

    def decoding(self, slots, cached_lens):
        return self.spans(slots, cached_lens, [1] * len(slots))

    def spans(self, slots, cached_lens, query_lens):
        """Each comes after a context of random keys and values."""
        rows = []
        for row, (slot, cached, new) in enumerate(zip(slots, cached_lens, query_lens, strict=True)):
            blocks = np.arange(self._blocks)[: (cached + new - 1) // BLOCK_SIZE + 1]
            rows.append((slot, 5 + (row + np.arange(new)) % 50, cached, row * MAX_BLOCKS + blocks))
        spans = spans_of(rows)
        states = np.full((len(slots), len(StateColumn)), NO_STATE, np.int32)
        states[:, StateColumn.WRITE] = range(len(slots))
        return replace(spans, states=states)

    def check_replay(self, spans):
        with torch.inference_mode():
            replayed = self.graphs.replay(spans).float()
            expected = self.model.forward(spans).float()
        error = (replayed - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() <= max(8 * torch.finfo(self.model.kernels.dtype).eps, 1e-5)


def check_bucket_edges(stepper, adapters, sizes):
    """Largest first, so that each step finds a larger one's tables in the buffer."""
    slots = [stepper.slot(adapter) for adapter in (None, *adapters)]
    for size in sorted(sizes, reverse=True):
        lengths = [(530 if row == size % 3 else 3 * row) for row in range(size)]
        mix = [slots[(row + size) % len(slots)] for row in range(size)]
        stepper.check_replay(stepper.decoding(mix, lengths))


def check_mixed_steps(stepper, adapters, prompts):
    """Prompts beside decoding rows, with adapters and without."""
    base, *slots = (stepper.slot(adapter) for adapter in (None, *adapters))
    for prompt in sorted(prompts, reverse=True):
        for mix in ([slots[0], base, slots[-1], slots[-1]], [base] * 4):
            stepper.check_replay(stepper.spans(mix, [0, 20, 530, 3], [prompt, 2, 1, 1]))


class Recording(TorchDispatchMode):
    """Every torch op and kernel launch, with its scalars, grid, shapes, strides and addresses.

    Memory allocated during the recording is named by the order of its allocation, as a graph's own
    pool would place it. All other memory is named by its address.
    """

    def __init__(self):
        super().__init__()
        self.calls = []
        self.launches = 0
        self.host_traffic = []
        self._allocations = {}
        # Nothing seen is freed, so no address can mean two things, in this recording or the next.
        self._alive = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._note(str(op), (args, kwargs))
        self.launches += not (op.is_view or "empty" in str(op) or "_unsafe_view" in str(op))
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on values.
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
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
        self.launches += 1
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
