"""The scheduling matrix: mixed rows that share a prefix, under any mix of features."""

import itertools
import random

from raylora import LLM, LoRARequest, SamplingParams
from tests.support.parity import assert_exact
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

FEATURES = ("multi_step", "caching", "chunking", "preemption", "few_slots")
EVERY_MIX = list(itertools.product([False, True], repeat=len(FEATURES)))


def tokens(rng, count):
    return [rng.randrange(4, VOCAB_SIZE) for _ in range(count)]


def greedy(count, **others):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=2, ignore_eos=True, **others)


def named(paths):
    return [path and LoRARequest("adapter", 1, path) for path in paths]


def scheduled_adapters(folder):
    shapes = [
        {"r": 64},
        {"r": 8, "use_dora": True},
        # Last, so that with two slots it takes over one whose adapter had more modules.
        {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    ]
    return [make_adapter(tiny_model(), folder / str(i), seed=i, **s) for i, s in enumerate(shapes)]


def run_with(model, adapters, backend, longest, switches, **settings):
    """`switches` follow FEATURES. Each must have fired if it is on, and not if it is off."""
    multi_step, caching, chunking, preemption, few_slots = switches
    rng = random.Random(0)
    prefix = tokens(rng, 13)
    paths = [*adapters, None] * 2
    prompts = [{"prompt_token_ids": prefix + tokens(rng, 1 + i)} for i in range(len(paths))]
    with LLM(
        model,
        kernel_backend=backend,
        block_size=4,
        num_scheduler_steps=8 if multi_step else 1,
        enable_prefix_caching=caching,
        enable_chunked_prefill=chunking,
        max_num_batched_tokens=18,
        num_gpu_blocks_override=longest // 2 + 7 if preemption else 200,
        max_loras=2 if few_slots else 8,
        **settings,
    ) as llm:
        outputs = llm.generate(
            prompts, [greedy(longest - i // 2) for i in range(len(paths))], named(paths)
        )
        stats = llm.stats()
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path)
        assert (output.lora_request and output.lora_request.lora_path) == path
    assert [len(output.outputs[0].token_ids) for output in outputs] == [
        longest - i // 2 for i in range(len(paths))
    ]
    fired = (
        stats.multi_step_decodes,
        stats.prefix_hit_tokens,
        stats.prefill_chunks,
        stats.preemptions,
        stats.adapter_evictions,
    )
    assert tuple(map(bool, fired)) == tuple(switches)
    assert (stats.leases, stats.kv_blocks_used) == (0, 0)
    return stats


def describe(switches):
    return "+".join(itertools.compress(FEATURES, switches)) or "plain"
