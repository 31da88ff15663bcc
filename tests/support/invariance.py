"""Batch invariance as a seeded property: random rows, alone and then under random schedules."""

import random
from dataclasses import asdict

import numpy as np
import torch

from raylora import LLM, SamplingParams
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import BASE_SLOT, Site
from raylora.tasks import TASKS
from tests.support.adapter_files import request, train
from tests.support.kernel_cases import LinearCase, noise, segments_of
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy, tokens
from tests.support.tiny import VOCAB_SIZE, WITH_EXPERTS, make_adapter, tiny_model

SHAPING = [
    {"temperature": 0.8},
    {"top_p": 0.9, "n": 2},
    {"temperature": 1.4, "top_k": 20, "min_p": 0.01, "prompt_logprobs": 2},
    {"top_k": 50, "top_p": 0.7, "repetition_penalty": 1.2, "logit_bias": {9: 2.0}},
]


def odd_model(family, num_labels=None, **overrides):
    """Its MLP's rows end within a vector."""
    width = {"gpt2": "n_inner", "distilbert": "hidden_dim"}.get(family, "intermediate_size")
    return tiny_model(family, num_labels, **{width: 100} | overrides)


def mixed_adapters(family, model, folder, task="generate"):
    """With the base. Llama and Qwen3 also get those that torch applies, and a wider vocabulary."""
    second = {"r": 3} if family in WITH_EXPERTS else {"use_dora": True}
    paths = [
        make_adapter(model, folder / str(seed), seed, task, **options)
        for seed, options in enumerate([{"r": 20}, second])
    ]
    if family in ("llama", "qwen3") and task == "generate":
        saved = ["k_proj", "q_norm", "layers.0.mlp", "input_layernorm", "lm_head"]
        train(model, folder / "saved", 2, target_modules=["q_proj"], modules_to_save=saved)
        both = ["embed_tokens", "lm_head"]
        train(model, folder / "wider", 3, vocab=VOCAB_SIZE + 19, target_modules=both)
        train(model, folder / "head", 4, target_modules=both)
        paths += [folder / "saved", folder / "wider", folder / "head"]
        paths.append(make_adapter(model, folder / "late", 5, alora_invocation_tokens=[7]))
    return [*paths, None]


def random_schedule(rng, task, longest, crowded):
    """A `crowded` one chunks, preempts and evicts."""
    size = rng.choice([2, 4] if crowded else [1, 4, 16, 32])
    settings = {
        "block_size": size,
        "max_num_seqs": 8 if crowded else rng.choice([3, 8, 16]),
        "max_loras": 2 if crowded else rng.choice([1, 3, 8]),
        "enable_prefix_caching": crowded or rng.random() < 0.5,
        "enforce_eager": not crowded and rng.random() < 0.5,
    }
    if not TASKS[task].generates:
        return settings | {"max_num_batched_tokens": rng.choice([longest, 600])}
    return settings | {
        "max_num_batched_tokens": rng.randint(9, 23) if crowded else rng.choice([37, 600]),
        "num_scheduler_steps": 4 if crowded else rng.choice([1, 8]),
        "num_gpu_blocks_override": (longest // size + 2) * (1 if crowded else 40),
    }


def bits_of(output):
    """Python's floats hold float32 exactly. Lists keep the order of the likeliest tokens."""
    if hasattr(output, "is_greedy"):
        return output.logprobs, output.is_greedy
    if not isinstance(output.outputs, list):
        fields = asdict(output.outputs).values()
        return [value.tolist() if hasattr(value, "tolist") else value for value in fields]
    places = [*(output.prompt_logprobs or [])[1:], *(p for s in output.outputs for p in s.logprobs)]
    return [s.token_ids for s in output.outputs], [list(place.items()) for place in places]


def check_invariance(
    model, paths, task="generate", seed=0, rows=8, length=40, schedules=2, exact=True, **settings
):
    """Returns the first schedule's counters. `exact` also holds rows to transformers + PEFT.

    Rows alone run on one thread, and the others on up to three, by the seed.
    """
    rng, new = random.Random(seed), max(3, length // 4)
    prefix, jobs = tokens(rng, length), []
    for row in range(max(rows, len(paths))):
        prompt = [*prefix[: rng.randint(length // 3, length - 4)], 7, *tokens(rng, row % 4)]
        params = None
        if task == "generate":
            shaping = {"seed": row, "logprobs": rng.choice([0, 3, 9]), **rng.choice(SHAPING)}
            sampled = SamplingParams(max_tokens=rng.randint(2, new), ignore_eos=True, **shaping)
            params = sampled if row % 2 else greedy(new)
        elif task == "likelihood":
            params = tokens(rng, rng.randint(1, new))
        jobs.append((prompt, params, paths[(row + row // len(paths)) % len(paths)]))

    def engine(**schedule):
        own = {"lora_device_bytes": 8 << 20, "max_model_len": length + new + 1, **schedule}
        return LLM(model, task, **{"batch_invariant": True} | own | settings)

    def run(llm, some):
        prompts, params, adapters = map(list, zip(*some, strict=True))
        requests = list(map(request, adapters))
        if task == "likelihood":
            return llm.likelihood(prompts, params, lora_request=requests)
        if task == "generate":
            return llm.generate(prompts, params, requests)
        return llm.encode(prompts, None, requests)

    with engine(
        enable_prefix_caching=False, enforce_eager=True, max_num_seqs=1, num_threads=1
    ) as llm:
        alone = [run(llm, [job])[0] for job in jobs]
    for output, (_, params, path) in zip(alone, jobs, strict=True):
        if exact and (task in ("embed", "classify", "score") or getattr(params, "greedy", False)):
            assert_exact(output, model, path and str(path), task)
    counters = []
    for index in range(schedules):
        schedule = random_schedule(rng, task, length + new + 1, crowded=index == 0)
        with engine(**schedule, num_threads=1 + seed % 3) as llm:
            # The second call finds the first one's prompts in the cache, and other slots.
            for count in (len(jobs), len(jobs) // 2):
                order = rng.sample(range(len(jobs)), count)
                for row, output in zip(order, run(llm, [jobs[i] for i in order]), strict=True):
                    assert bits_of(output) == bits_of(alone[row]), f"{row} differs in {schedule}"
            counters.append(llm.stats())
    return counters[0]


def check_linear_rows(kernels, rows):
    """An adapter's row and a base row, alone and at the end of a step of many."""
    case = LinearCase(kernels, depth=272, widths=(16, 16, 16))
    case.place(0, case.adapter(17, gain=True))
    x = noise(case.rng, kernels.dtype, rows, case.depth).to(kernels.device)

    def results(x, slots):
        plan = kernels.plan_lora(segments_of(slots), case.bank)
        return case.packed.linear(x, case.bias.to(x.device), Site(1, case.widths), plan)

    slots = np.repeat([BASE_SLOT, 0], [rows - 9, 9])
    together = results(x, slots)
    for row in (rows - 10, rows - 1):
        assert torch.equal(results(x[row : row + 1], slots[row : row + 1])[0], together[row])


def _likeliest(x, _):
    values, indices = x.round().topk(min(len(x) + 2, 30))  # A neighbour may ask for more.
    return torch.cat([values[:, :3], indices[:, :3].float()], 1)


TORCH_OPS = {
    "linear": lambda x, w: torch.nn.functional.linear(x, w, w[:, 0]),
    "batched matmul": lambda x, w: (x.expand(2, -1, -1) @ torch.stack([w.T, -w.T]))[1],
    "sum": lambda x, _: x.T.sum(0)[:, None],
    "mean": lambda x, _: x.mean(-1, keepdim=True),
    "normalize": lambda x, _: torch.nn.functional.normalize(x, dim=-1),
    "softmax": lambda x, _: torch.nn.functional.softmax(x, dim=-1, dtype=torch.float32),
    "log_softmax": lambda x, _: x.log_softmax(1),
    "silu": lambda x, _: torch.nn.functional.silu(x),
    "powers": lambda x, w: x.abs() ** w[0] + 1.5**x,
    "in place": lambda x, _: x.clone().exp2_() + x.repeat(1, 2)[:, ::2].sigmoid_(),
    "topk": _likeliest,
}


def check_torch_op(kernels, name, rows, width):
    rng, op = np.random.default_rng(0), TORCH_OPS[name]
    x, weight = (noise(rng, torch.float32, n, width).to(kernels.device) for n in (rows, 7))
    with torch_ops(kernels):
        together = op(x, weight)
        for row in {0, 1, rows // 2, rows - 1}:
            assert torch.equal(op(x[row : row + 1], weight)[0], together[row])
    expected = op(x, weight)
    if name == "topk":
        expected[:, 3:] = x.round().sort(descending=True, stable=True).indices[:, :3]
    torch.testing.assert_close(together, expected, atol=1e-5 * width**0.5, rtol=1e-5)
