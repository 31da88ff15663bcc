"""Every kernel that the engine launches at real shapes compiles well, for GPUs that are not here.

The real model code runs on the meta device, which has shapes and strides but no memory.
Lone layers call the kernels directly, at the sizes of further models.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.gpu_models import config_of
from raylora.adapters.adapter import Adapter
from raylora.engine.execution.graphs import GraphRunner
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import (
    ABSENT,
    BASE_SLOT,
    AttentionOptions,
    AttentionShape,
    Column,
    ConvSizes,
    DeltaRuleSizes,
    ExpertsSizes,
    LayerSizes,
    RelativeBias,
    Sequences,
)
from raylora.kernels.triton.backend import TritonKernels
from raylora.kernels.triton.invariant import InvariantTritonKernels
from raylora.kernels.triton.lora import MAX_SHORT_ROWS
from raylora.kernels.triton.sampling import launch_sample
from raylora.model import packed
from raylora.model.attention import ATTENTION_NAME
from raylora.model.description import describe
from raylora.model.heads.lm import LMHead
from raylora.tasks import TASKS
from tests.support.ahead_of_time import Variants, compile_launch
from tests.support.kernel_cases import segments_of
from tests.support.stepper import spans_of

MODELS = {"llama-8b": "generate", "qwen3-0.6b": "generate", "bert": "embed"}
MULTIPLY = {"lora_shrink", "lora_expand", "paged_attention"}
FUSED = {"lora_expand_act_and_mul", "lora_expand_rope_write_kv"}
MULTIPLY_IN_LONE_LAYERS = {"expert_matmul", "delta_rule_solve", "delta_rule_scan"}
# These read only indices.
ROUTING = {"sort_by_expert", "cut_expert_tiles"}
# These may not know how a row is aligned.
UNALIGNED = {"row_sums", "log_softmax"}
# A kernel that is given one of these reads it a number at a time.
GATHERED = {
    "paged_attention": ("sinks", "by_query"),
    "delta_rule_decode": ("a",),
    "delta_rule_solve": ("a",),
    "expert_matmul": ("bias",),
    "matmul": ("bias",),
    "combine_experts": ("weights",),
    "rms_norm": ("weight",),
}
REGISTERS = 1 << 16
CAPABILITIES = (80, 90, 100)
# sm_86 and sm_89 have the least of any card from Ampere on.
SHARED_BYTES = 99 << 10
MAX_BLOCKS = 512


def attention(*shape, window=0, sinks=False, bias=False):
    options = AttentionOptions(0.1, not bias, window, 0.0)
    return LayerSizes(0, AttentionShape(*shape), options, not bias, 0 if bias else 16, sinks, bias)


# A use that differs from another only in a constant names the one target that CI compiles it for.
EVERY_TARGET = bool(os.environ.get("COMPILE_FOR_EVERY_TARGET"))
USES = {
    "qwen3.5 8/2": (attention(8, 2, 256), None),
    "qwen3.5 16/2": (attention(16, 2, 256), 90),
    "gemma-4 8/1 sliding": (attention(8, 1, 256, window=512), 100),
    "gemma-4 8/2 sliding": (attention(8, 2, 256, window=512), 80),
    "gemma-4 8/1 full": (attention(8, 1, 512), None),
    "gemma-4 8/2 full": (attention(8, 2, 512), 90),
    "gpt-oss sliding": (attention(64, 8, 64, window=128, sinks=True), None),
    "gpt-oss full": (attention(64, 8, 64, sinks=True), 80),
    "deberta": (attention(12, 12, 64, bias=True), None),
    "mpnet": (attention(12, 12, 64, bias=True), 80),
    "lfm2 conv": (ConvSizes(1024, 3, False, False), None),
    "lfm2 biased conv": (ConvSizes(2048, 3, True, False), 90),
    **{f"qwen3.5 conv {n}": (ConvSizes(n, 4, False, True), None) for n in (6144, 8192)},
    **{f"qwen3.5 delta {n}": (DeltaRuleSizes(16, n, 128, 128), None) for n in (16, 32, 48)},
    "qwen3-30b experts": (ExpertsSizes(128, 8, 2048, 768, False), None),
    "qwen3.5-35b experts": (ExpertsSizes(256, 8, 2048, 512, False), None),
    "gpt-oss-20b experts": (ExpertsSizes(32, 4, 2880, 2880, True), None),
}


class ShapesOnly:
    """One layer of a model, and steps to run through it."""

    def __init__(self, folder, task, dtype, variants, backend=TritonKernels):
        def load(description, dtype):
            with torch.device("meta"):
                model = description.model_class._from_config(
                    description.whole_config, dtype=dtype, attn_implementation=ATTENTION_NAME
                )
            return model.eval().requires_grad_(False), description

        kernels = backend("meta", dtype)
        kernels.launch = variants
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(packed, "load_checkpoint", load)
            self.model = packed.PackedModel(describe(str(folder), TASKS[task]), kernels)
        self.generates = task == "generate"
        self.model.allocate(64, 1 << 30, 4096 if self.generates else 0, 16)
        self.graphs = GraphRunner.of(self.model, 256, 8192, MAX_BLOCKS * self.generates, 16)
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
        self.graphs.replay(spans)
        if self.generates:
            logits = LMHead(self.model).logits(hidden[: len(rows)], self.model.runs(spans.slots))
            tables = np.zeros((len(rows), 4), np.int64), np.zeros((len(rows), 3), np.float32)
            for mask in (False, True):
                launch_sample(self.model.kernels.launch, logits, *logits.max(1), *tables, mask)
            with torch_ops(self.model.kernels):
                logits.log_softmax(1).sum(1)


class LoneLayer:
    """One of `USES`, and steps as `ShapesOnly` takes them."""

    def __init__(self, name, dtype, variants, backend=TritonKernels):
        self.name, (self.use, _) = name, USES[name]
        self.kernels = backend("meta", dtype)
        self.kernels.launch = variants
        self.empty = partial(torch.empty, dtype=dtype, device="meta")
        self.bank, self.slots = self.kernels.new_bank(8, 2, 1 << 20), {0: BASE_SLOT}

    def step(self, rows):
        ranks, new, cached = np.array(rows, np.int32).T
        if isinstance(self.use, LayerSizes):
            self._attend(new, cached)
        elif isinstance(self.use, ExpertsSizes):
            self._experts(np.repeat([*map(self._slot, ranks)], new))
        else:
            run = self._conv if isinstance(self.use, ConvSizes) else self._delta_rule
            run(int(new.sum()), self.kernels.plan_states(Sequences(new, cached, None)))

    def _slot(self, rank):
        if rank not in self.slots:
            self.slots[rank] = slot = len(self.slots)
            table = np.array([[rank, 0, 0, ABSENT, ABSENT]] * 2)
            self.bank.place(slot, slot << 10, torch.zeros(16, dtype=self.kernels.dtype), table)
        return self.slots[rank]

    def _attend(self, new, cached):
        kernels, use, tokens = self.kernels, self.use, int(new.sum())
        heads, kv_heads, dim = use.attention
        q, k, v = self.empty(tokens, heads + 2 * kv_heads, dim).split(
            [heads, kv_heads, kv_heads], 1
        )
        sinks, bias = self.empty(heads) if use.has_sinks else None, None
        if use.has_bias:
            cache, sequences = None, Sequences(new, 0 * cached, None)
            buckets = self.empty(2 * new.max() - 1, dtype=torch.int32)
            bias = RelativeBias(buckets, *self.empty(2, heads, tokens, 512).transpose(1, 2))
            if self.name == "mpnet":
                bias = RelativeBias(buckets, self.empty(heads, 32).expand(tokens, -1, -1), None)
        else:
            cache = kernels.new_cache(use.attention, MAX_BLOCKS, use.block_size)
            sequences = Sequences(new, cached, np.zeros((len(new), MAX_BLOCKS), np.int32))
        plan = kernels.plan_attention(sequences, use.attention)
        kernels.attention(q, k, v, cache, plan, use.options, sinks, bias)

    def _conv(self, tokens, plan):
        channels, taps, has_bias, silu = self.use
        x, weight = self.empty(tokens, 3 * channels)[:, -channels:], self.empty(taps, channels)
        bias, states = self.empty(channels) if has_bias else None, self.empty(9, taps - 1, channels)
        self.kernels.causal_conv(x, weight, bias, silu, states, plan)

    def _delta_rule(self, tokens, plan):
        k_heads, heads, dk, dv = self.use
        q, k, v = self.empty(tokens, 2 * k_heads + heads, dk).split([k_heads, k_heads, heads], 1)
        a, b = self.empty(tokens, 2 * heads).chunk(2, 1)
        gates = self.empty(2, heads, dtype=torch.float32)
        states = self.empty(9, heads, dk * dv, dtype=torch.float32)
        self.kernels.gated_delta_rule(q, k, v, a, b, gates, states, plan)

    def _experts(self, slots):
        kernels, (experts, top_k, hidden, inner, has_bias) = self.kernels, self.use
        ids = self.empty(len(slots), top_k, dtype=torch.int64)
        routing = kernels.route(ids, experts, kernels.plan_lora(segments_of(slots), self.bank))
        y = self.empty(len(slots), hidden)
        for index, (width, depth) in enumerate([(2 * inner, hidden), (hidden, inner)]):
            packed = kernels.pack_experts(self.empty(experts, width, depth))
            bias = self.empty(experts, width) if has_bias else None
            y = packed.linear(y[:, :depth], bias, index, routing, by_token=index == 0)
        kernels.combine(y, self.empty(ids.shape), routing)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for name in MODELS:
        config_of(name, num_hidden_layers=1).save_pretrained(root / name)
    return root


@pytest.fixture(autouse=True)
def nothing_to_pin(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


@pytest.fixture(autouse=True)
def no_line_numbers(monkeypatch):
    """Only a profiler reads them, and they slow the compiler down."""
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")


def warmed_up(folder, task, dtype, variants):
    return _warmed(ShapesOnly(folder, task, dtype, variants))


def warmed_layer(name, dtype, variants):
    return _warmed(LoneLayer(name, dtype, variants))


def _warmed(model):
    model.step([(16, 5, 0), (16, 1, 3000)])
    model.step([(0, 5, 0), (0, 1, 3000)])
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


def buffered(compiled):
    """How many 16-bit operands have two buffers or more, so that one is read while one is used."""
    return len(
        re.findall(r"local_alloc : \(\) -> !ttg.memdesc<[2-9]x\d+x\d+xb?f16", compiled.ttgir)
    )


def faults_of(launch, capability):
    kernel, args, named = launch
    name, compiled = kernel.fn.__name__, compile_launch(*launch, capability)
    given = dict(zip(kernel.arg_names, args, strict=False))
    gathers = any(given[argument] is not None for argument in GATHERED.get(name, ()))
    # Hopper's and Blackwell's own instructions take 64 rows at least.
    tall = {90: "wgmma.mma_async", 100: "tcgen05.mma"} if named.get("BLOCK_M") == 64 else {}
    reads_ahead = name == "lora_shrink" or (named.get("SPLIT") and named["BLOCK_D"] <= 128)
    # A thread that has one column of each of two blocks reads one gain and one shift for each.
    lone = 4 * (name.startswith("lora_expand") and named["BLOCK_N"] <= 32 * named["num_warps"])
    checks = {
        f"spills {compiled.spilled_bytes} bytes": compiled.spilled_bytes > 0,
        f"takes {compiled.shared_bytes} shared bytes": compiled.shared_bytes > SHARED_BYTES,
        "uses no tensor cores": name in {*MULTIPLY, *FUSED, *MULTIPLY_IN_LONE_LAYERS, "matmul"}
        and tall.get(capability, "mma.sync") not in compiled.ptx,
        "loads 16 bits at a time": not gathers and compiled.ptx.count("ld.global.b16") > lone,
        "has no 16-byte loads": name not in ROUTING | UNALIGNED
        and not re.search(r"ld\.global\.v4|cp\.async\.cg", compiled.ptx),
        "reads nothing ahead": reads_ahead and buffered(compiled) < 2,
        f"has {compiled.registers} registers, too many for two programs at once": name.startswith(
            "lora"
        )
        and capability == 90
        and 2 * 32 * named["num_warps"] * compiled.registers > REGISTERS,
        "uses atomics": re.search(r"\b(atom|red)\.global", compiled.ptx),
    }
    return [f"{name} {named} {fault}" for fault, found in checks.items() if found]


def assert_compile_well(variants, capability):
    # The compiler lets go of the GIL.
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(partial(faults_of, capability=capability), variants.launches.values())
        faults = [fault for each in found for fault in each]
    assert not faults, "\n".join(faults)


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
    assert names == {
        *MULTIPLY,
        *FUSED,
        "merge_attn_states",
        "rms_norm",
        "act_and_mul",
        "random_sample",
    }

    assert_compile_well(variants, capability)


def test_float32_is_never_rounded_to_tf32(folders):
    variants = Variants()
    warmed_up(folders / "qwen3-0.6b", "generate", torch.float32, variants)
    products = [launch for (name, *_), launch in variants.launches.items() if name in MULTIPLY]
    assert len(products) == 7
    for launch in products:
        compiled = compile_launch(*launch, 90)
        assert "tf32" not in compiled.ptx and compiled.shared_bytes <= SHARED_BYTES


@pytest.mark.parametrize("name", USES)
def test_no_batch_needs_a_new_compilation_of_a_lone_layer(name):
    variants = Variants()
    layer = warmed_layer(name, torch.bfloat16, variants)
    known = set(variants.launches)
    for rows in random_steps(2):
        layer.step(rows)
    assert set(variants.launches) == known


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_lone_layer_compiles_well(capability):
    variants = Variants()
    for name, (_, only) in USES.items():
        if EVERY_TARGET or only in (None, capability):
            warmed_layer(name, torch.bfloat16, variants)
    assert {name for name, *_ in variants.launches} == {
        *(*MULTIPLY, *MULTIPLY_IN_LONE_LAYERS, *ROUTING, "write_kv", "merge_attn_states"),
        *("causal_conv", "write_conv_states", "delta_rule_decode", "combine_experts"),
    }
    assert_compile_well(variants, capability)


def test_no_product_of_a_lone_layer_is_left_to_default_to_tf32():
    """From the source, since float32 products are slow to compile."""
    variants = Variants()
    for name in USES:
        warmed_layer(name, torch.float32, variants)
    for kernel, *_ in variants.launches.values():
        assert kernel.src.count("tl.dot(") == kernel.src.count('input_precision="ieee"')


def invariant_uses(folders, variants):
    backend = torch.bfloat16, variants, InvariantTritonKernels
    layers = ("qwen3.5 delta 32", "gpt-oss sliding", "qwen3-30b experts")
    return [
        *(ShapesOnly(folders / name, MODELS[name], *backend) for name in ("qwen3-0.6b", "bert")),
        *(LoneLayer(name, *backend) for name in layers),
    ]


def test_batch_invariant_steps_of_any_size_run_the_same_compiled_code(folders):
    """Other code may sum in another order, which the interpreter would not show."""
    variants = Variants()
    for use in invariant_uses(folders, variants):
        use.step([(16, 2, 0)])
        known = set(variants.launches)
        for rows in ([(16, 1, 3000)], [(0, 1, 0)], [(16, 512, 0)] * 3, *random_steps(0)):
            use.step(rows)
        assert set(variants.launches) == known


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_batch_invariant_kernels_compile_well(folders, capability):
    variants = Variants()
    for use in invariant_uses(folders, variants):
        use.step([(16, 2, 0)])
    # The others compile as they do without the setting.
    own = {"matmul", "delta_rule_decode", *UNALIGNED, *["paged_attention"] * (capability == 90)}
    variants.launches = {key: each for key, each in variants.launches.items() if key[0] in own}
    assert {name for name, *_ in variants.launches} == own
    assert_compile_well(variants, capability)
