"""Every kernel that the engine launches at real shapes compiles well, for GPUs that are not here.

The real model code runs on the meta device, which has shapes and strides but no memory.
"""

import re

import numpy as np
import pytest
import torch

from benchmarks.gpu_models import config_of
from raylora.adapters.adapter import Adapter
from raylora.engine.execution.graphs import GraphRunner
from raylora.kernels.interface import ABSENT, BASE_SLOT, Column
from raylora.kernels.triton.backend import TritonKernels
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from raylora.model import packed
from raylora.model.attention import ATTENTION_NAME
from raylora.model.description import describe
from raylora.model.heads.lm import LMHead
from raylora.tasks import TASKS
from tests.support.ahead_of_time import Variants, compile_launch
from tests.support.stepper import spans_of

MODELS = {"llama-8b": "generate", "qwen3-0.6b": "generate", "bert": "embed"}
MULTIPLY = {"lora_shrink", "lora_expand", "paged_attention"}
# sm_86 and sm_89 have the least of any card from Ampere on.
SHARED_BYTES = 99 << 10
MAX_BLOCKS = 512


class ShapesOnly:
    """One layer of a model, and steps to run through it."""

    def __init__(self, folder, task, dtype, variants):
        def load(description, dtype):
            with torch.device("meta"):
                model = description.model_class._from_config(
                    description.whole_config, dtype=dtype, attn_implementation=ATTENTION_NAME
                )
            return model.eval().requires_grad_(False), description

        kernels = TritonKernels("meta", dtype)
        kernels.launch = variants
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(packed, "load_checkpoint", load)
            self.model = packed.PackedModel(describe(str(folder), TASKS[task]), kernels)
        self.generates = task == "generate"
        self.model.allocate(64, 1 << 30, 4096 if self.generates else 0, 16)
        self.graphs = GraphRunner.of(self.model, 256, MAX_BLOCKS) if self.generates else None
        self.slots = {0: BASE_SLOT}

    def slot(self, rank):
        if rank not in self.slots:
            layout, slot = self.model.layout, len(self.slots)
            table = np.full((len(layout.slices), len(Column)), ABSENT)
            table[:, : Column.GAIN] = (rank, 0, 0)
            weights = torch.zeros(16 * rank, dtype=self.model.kernels.dtype)
            adapter = Adapter(str(rank), weights, table, {}, layout.vocab_size, None, {})
            self.model.load(slot, slot << 20, adapter)
            self.slots[rank] = slot
        return self.slots[rank]

    def step(self, rows):
        """`rows` is (rank, new tokens, cached tokens) for each span."""
        spans = spans_of(
            [
                (self.slot(rank), [0] * new, cached, [0] * ((cached + new) // 16 + 1))
                if self.generates
                else (self.slot(rank), [0] * min(new, 512), 0, [])
                for rank, new, cached in rows
            ]
        )
        hidden = self.model.forward(spans)
        if self.generates:
            self.graphs.replay(spans)
            LMHead(self.model).logits(hidden[: len(rows)], self.model.runs(spans.slots))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for name in MODELS:
        config_of(name, num_hidden_layers=1).save_pretrained(root / name)
    return root


@pytest.fixture(autouse=True)
def nothing_to_pin(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def warmed_up(folder, task, dtype, variants):
    model = ShapesOnly(folder, task, dtype, variants)
    model.step([(16, 5, 0), (16, 1, 3000)])
    model.step([(16, 512, 0)] * (MAX_SHORT_ROWS // 512 + 1))
    return model


def random_steps(count):
    rng = np.random.default_rng(0)
    for spans in (1, 2, 15, 16, 17, 256, *rng.integers(1, 200, count)):
        ranks = np.sort(rng.choice([0, 1, 8, 16, 17, 256, 600][: rng.integers(1, 8)], spans))
        cached = rng.integers(0, rng.choice([1, 100, 8000]), spans)
        for longest in (1, rng.choice([16, 64, 700])):
            new = rng.integers(1, longest + 1, spans)
            yield list(zip(ranks.tolist(), new.tolist(), cached.tolist(), strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_no_batch_or_adapter_mix_needs_a_new_compilation(folders, name):
    variants = Variants()
    model = warmed_up(folders / name, MODELS[name], torch.bfloat16, variants)
    known = set(variants.launches)
    for rows in random_steps(6):
        model.step(rows)
    assert set(variants.launches) == known


@pytest.mark.parametrize(
    ("dtype", "capability"),
    [(torch.bfloat16, 80), (torch.bfloat16, 90), (torch.bfloat16, 100), (torch.float16, 90)],
    ids=str,
)
def test_every_variant_compiles_well(folders, dtype, capability):
    variants = Variants()
    for name, task in MODELS.items():
        warmed_up(folders / name, task, dtype, variants)
    names = {name for name, *_ in variants.launches}
    assert names == {*MULTIPLY, "write_kv", "merge_attn_states", "rms_norm", "act_and_mul", "rope"}

    faults = []
    for (name, *_), (kernel, args, named) in variants.launches.items():
        compiled = compile_launch(kernel, args, named, capability)
        # Hopper's and Blackwell's own instructions take 64 rows at least.
        tall = {90: "wgmma.mma_async", 100: "tcgen05.mma"} if named.get("BLOCK_M") == 64 else {}
        checks = {
            f"spills {compiled.spilled_bytes} bytes": compiled.spilled_bytes > 0,
            f"takes {compiled.shared_bytes} shared bytes": compiled.shared_bytes > SHARED_BYTES,
            "uses no tensor cores": name in MULTIPLY
            and tall.get(capability, "mma.sync") not in compiled.ptx,
            "loads 16 bits at a time": name != "rms_norm" and "ld.global.b16" in compiled.ptx,
            "has no 16-byte loads": not re.search(r"ld\.global\.v4|cp\.async\.cg", compiled.ptx),
            "uses atomics": re.search(r"\b(atom|red)\.global", compiled.ptx),
        }
        faults += [f"{name} {named} {fault}" for fault, found in checks.items() if found]
    assert not faults, "\n".join(faults)


def test_float32_is_never_rounded_to_tf32(folders):
    variants = Variants()
    warmed_up(folders / "qwen3-0.6b", "generate", torch.float32, variants)
    products = [launch for (name, *_), launch in variants.launches.items() if name in MULTIPLY]
    assert len(products) == 6
    for launch in products:
        compiled = compile_launch(*launch, 90)
        assert "tf32" not in compiled.ptx and compiled.shared_bytes <= SHARED_BYTES
