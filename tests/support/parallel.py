"""Engines of several ranks, on gloo or on GPUs. They share processes, which take long to start."""

from contextlib import contextmanager

import psutil
import pytest
import torch

from raylora import LLM, AdapterError, SamplingParams
from raylora.adapters.sources import AdapterSources
from raylora.engine.parallel.leader import unload_others
from raylora.engine.parallel.ranks import Ranks
from tests.support.adapter_files import request, train
from tests.support.device_cases import assert_parity, prompts_of
from tests.support.kinds import GREEDY, HEADS, KINDS, PROMPT, on, prompt_for, train_each
from tests.support.parity import assert_exact
from tests.support.steering import wait_until
from tests.support.tiny import DECODERS, make_adapter, tiny_model

PLANNED = [family for family in DECODERS if family != "gpt2"]
# On a GPU an engine would otherwise run in 16 bits, and capture hundreds of graphs.
SMALL = {"dtype": "float32", "max_num_seqs": 40, "max_num_batched_tokens": 128}


class _LentRanks(Ranks):
    """An engine that shuts down leaves these processes running, with no model."""

    def close(self):
        self.on_death = lambda _: None
        unload_others(self)


@contextmanager
def shared_ranks():
    lent = {}

    def lend(size, device):
        if (size, device) not in lent or lent[size, device]._closed.is_set():
            lent[size, device] = _LentRanks(size, device)
        return lent[size, device]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raylora.engine.build.Ranks", lend)
        yield
    for ranks in lent.values():
        Ranks.close(ranks)


def rank_of(llm):
    return psutil.Process(llm._engine.ranks.others[0].process.pid)


def on_others(llm, function, *arguments):
    """Each other rank's `function(follower, *arguments)`."""
    ranks = llm._engine.ranks
    return ranks.ask(function, [arguments] * len(ranks.others))


def assert_own(output, model, folder, task="generate"):
    """Exact, and labelled with its own request and with the digest that one device gives."""
    assert_exact(output, model, folder, task)
    assert output.lora_request == request(folder)
    if folder is not None:
        assert output.lora_digest == AdapterSources(None, None).read(str(folder)).digest


def check_kinds(model, kinds, folders, size, **settings):
    prompts = [{"prompt_token_ids": prompt_for(options)} for options in kinds.values()]
    own = [folders[name] for name in kinds]
    with LLM(model, tensor_parallel_size=size, **SMALL | settings) as llm:
        outputs = llm.generate(prompts, GREEDY, list(map(request, own)))
        assert llm.stats().steps < len(kinds) * GREEDY.max_tokens, "the rows did not share steps"
    for name, output, folder in zip(kinds, outputs, own, strict=True):
        try:
            assert_own(output, model, folder)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error


# Families whose modules are cut in a way of their own, with adapters that replace those modules.
OWN_KINDS = {
    **{family: KINDS[family] for family in ("llama", "qwen2", "gemma2", "qwen3")},
    "phi3": KINDS["phi3"] | {"saved": on("o_proj", modules_to_save=["qkv_proj", "gate_up_proj"])},
    "olmo2": {"base": None, "saved norms": on("q_proj", modules_to_save=["q_norm", "k_norm"])},
    "qwen3_5_text": {
        "base": None,
        "DoRA": {"use_dora": True},
        "saved": on("q_proj", modules_to_save=["in_proj_qkv", "out_proj", "linear_attn.norm"]),
    },
    "lfm2": {"base": None, "DoRA": on("in_proj", "out_proj", use_dora=True)},
    "gemma4_text": {"base": None, "each layer's embeddings": on("embed_tokens_per_layer")},
}
# Nothing divides, and every linear module has a bias.
ODD = {
    "hidden_size": 60,
    "intermediate_size": 91,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 263,
    "attention_bias": True,
    "mlp_bias": True,
}
ODD_KINDS = {
    "base": None,
    "DoRA with all biases": {"use_dora": True, "bias": "all"},
    "lora_bias": {"lora_bias": True},
    "saved": on("q_proj", modules_to_save=["o_proj", "down_proj", "v_proj", "lm_head"]),
    "embeddings": on("embed_tokens", "lm_head", use_dora=True),
    "a vocabulary that ends early": on("q_proj", "lm_head", vocab=202, trainable_token_indices=[7]),
}


def train_kinds(family, folder):
    """A model, its kinds, and each kind's folder. The family may also be "odd"."""
    model = tiny_model("llama", **ODD) if family == "odd" else tiny_model(family)
    kinds = ODD_KINDS if family == "odd" else OWN_KINDS[family]
    return model, kinds, train_each(model, kinds, folder)


def check_family(folder, family, size, **settings):
    model = tiny_model(family)
    first = make_adapter(model, folder / "a", seed=1)
    paths = [first, None, make_adapter(model, folder / "b", seed=2, r=3), first]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
    settings = SMALL | {"max_num_batched_tokens": 48} | settings
    with LLM(model, tensor_parallel_size=size, **settings) as llm:
        outputs = llm.generate(prompts_of([70, 5, 33, 1]), params, list(map(request, paths)))
    for output, path in zip(outputs, paths, strict=True):
        assert_own(output, model, path)


def check_heads(folder, size, **settings):
    model = tiny_model("llama", num_labels=3)
    folders = list(train_each(model, HEADS, folder, "classify").values())
    with LLM(model, "classify", tensor_parallel_size=size, **SMALL | settings) as llm:
        outputs = llm.encode(["a short text"] * len(folders), None, list(map(request, folders)))
    for output, own in zip(outputs, folders, strict=True):
        assert_own(output, model, own, "classify")


def check_graphs(folder, device, dtype):
    """Every step replays, launched before the last one's tokens are read."""
    model = tiny_model("llama", num_hidden_layers=1)
    dora = make_adapter(model, folder / "dora", use_dora=True)
    tables = make_adapter(model, folder / "tables", 1, target_modules=["embed_tokens", "lm_head"])
    paths = [dora, None, tables]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=8)
    settings = SMALL | {"dtype": dtype, "max_num_seqs": 4, "lora_device_bytes": 8 << 20}
    with LLM(
        model, device=device, kernel_backend="triton", tensor_parallel_size=2, **settings
    ) as llm:
        outputs = llm.generate(prompts_of([9, 5, 7]), params, list(map(request, paths)))
        stats = llm.stats()
    assert stats.graph_replays == stats.steps == params.max_tokens
    for output, path in zip(outputs, paths, strict=True):
        assert_parity(output, model, path, device, dtype)


def count_shards(follower):
    return len(follower.shards)


def has_model(follower):
    return hasattr(follower, "runner") or bool(follower.shards)


def check_sleeping(folder, **settings):
    model, prompt = tiny_model(), {"prompt_token_ids": PROMPT}
    first, second = (train(model, folder / str(i), i, use_dora=True) for i in range(2))
    with LLM(model, tensor_parallel_size=2, **SMALL | settings) as llm:
        early = llm.load_adapter("a", first)
        (before,) = llm.generate(prompt, GREEDY, early)
        llm.sleep()
        assert on_others(llm, has_model) == [False]
        late = llm.load_adapter("b", second)
        llm.wake_up()
        outputs = llm.generate([prompt] * 2, GREEDY, [early, late])
        llm.unload_adapter(early)
        with pytest.raises(AdapterError, match="unloaded"):
            llm.generate(prompt, GREEDY, early)
        wait_until(lambda: on_others(llm, count_shards) == [1])
    assert outputs[0].outputs == before.outputs
    for index, output in enumerate(outputs):
        assert_parity(output, model, str(folder / str(index)), "cpu", torch.float32)


def _limit_tokens(model, most, where):
    """As a device that has no room for a larger step, at one place in it."""
    layers = model.layers
    layer = layers.backbone.layers[-1].mlp.down if where == "a layer" else layers.lm_head
    packed = layer.packed

    class Limited:
        rows = packed.rows

        def linear(self, x, *others):
            if len(x) > most:
                raise torch.OutOfMemoryError("no room")
            return packed.linear(x, *others)

    layer.packed = Limited()


def _limit_follower(follower, rank, *limit):
    if follower.group.rank == rank:
        _limit_tokens(follower.runner.model, *limit)


def check_out_of_memory(folder, size, rank, where, **settings):
    model = tiny_model()
    paths = [make_adapter(model, folder), None] * 4
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True)
    with LLM(model, tensor_parallel_size=size, enforce_eager=True, **SMALL | settings) as llm:
        limit = (20 if where == "a layer" else 5), where
        if rank == 0:
            _limit_tokens(llm._engine.loop.runner.model, *limit)
        on_others(llm, _limit_follower, rank, *limit)
        outputs = llm.generate(prompts_of([12] * len(paths)), params, list(map(request, paths)))
        assert llm.stats().out_of_memory_steps > 0
    for output, path in zip(outputs, paths, strict=True):
        assert_own(output, model, path)
