"""The whole engine on the Triton kernels: on a GPU, or on a CPU under the interpreter."""

import numpy as np
import torch

from raylora import LLM, LoRARequest, SamplingParams
from raylora.engine import sizing
from raylora.reference import Reference
from raylora.tasks import TASKS
from tests.support.adapter_files import train
from tests.support.parity import LOGPROB_TOLERANCE, assert_exact
from tests.support.steering import wait_until
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=8)
# In a 16-bit type we may be this many times as far from float32 as PEFT is in that type.
ROUNDING_ALLOWANCE = 3
# The interpreter's time goes by layers and heads.
SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def triton_engine(model, device, dtype, task="generate", **engine_kwargs):
    small = {"max_num_seqs": 20, "lora_device_bytes": 8 << 20, "num_scheduler_steps": 4}
    llm = LLM(
        model, task, device=device, dtype=dtype, kernel_backend="triton", **small | engine_kwargs
    )
    assert llm._engine.loop.runner.model.kernels.name == "triton", "the start-up check fell back"
    return llm


def prompts_of(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [{"prompt_token_ids": rng.integers(4, VOCAB_SIZE, n).tolist()} for n in lengths]


def requests_for(adapters):
    return [adapter and LoRARequest("adapter", 1, adapter) for adapter in adapters]


def assert_parity(output, model, adapter, device, dtype, task="generate"):
    if dtype == torch.float32 and task != "likelihood":
        return assert_exact(output, model, adapter, task)

    if task == "generate":
        (completion,) = output.outputs
        tokens = [*output.prompt_token_ids, *completion.token_ids[:-1]]
        steps = enumerate(completion.logprobs, len(output.prompt_token_ids) - 1)
        entries = [
            (row, token, entry.logprob) for row, top in steps for token, entry in top.items()
        ]
        rows, ids, actual = (torch.tensor(column) for column in zip(*entries, strict=True))
    elif task == "likelihood":
        tokens, actual = output.prompt_token_ids + output.token_ids, torch.tensor(output.logprobs)
        rows, ids = list(range(len(output.prompt_token_ids) - 1, len(tokens) - 1)), output.token_ids
    else:
        tokens, actual = output.prompt_token_ids, output.outputs.data

    def reference(adapter, dtype=torch.float32, device="cpu"):
        peft = Reference(model, adapter, task, dtype, device)
        return peft.logprobs(tokens)[rows, ids] if TASKS[task].generates else peft.pool(tokens)

    exact = reference(adapter)
    error = (actual - exact).norm()
    # With few outputs, PEFT's roundings may happen to cancel.
    least = torch.finfo(dtype).eps * exact.norm() * (4 if len(exact) < 8 else 0)
    least = LOGPROB_TOLERANCE if dtype == torch.float32 else least
    peft_error = max((reference(adapter, dtype, device) - exact).norm(), least)
    assert error <= ROUNDING_ALLOWANCE * peft_error, f"off by {error:.3g}; PEFT {peft_error:.3g}"
    if adapter is not None:
        assert (actual - reference(None)).norm() > 2 * error, "the result is the base model's"


def check_generation(folder, device, dtype, family):
    """Adapters that arrive after the graphs were captured and first replayed with base rows."""
    model = tiny_model(family)
    adapters = [
        make_adapter(model, folder / "plain"),
        None,
        make_adapter(model, folder / "dora", seed=1, r=20, use_dora=True),
    ]
    with triton_engine(model, device, dtype) as llm:
        llm.generate(prompts_of([2, 3, 2], seed=1), SamplingParams(max_tokens=2, ignore_eos=True))
        before = llm.stats().graph_replays
        outputs = llm.generate(prompts_of([19, 5, 14]), GREEDY, requests_for(adapters))
        replays = llm.stats().graph_replays - before
    assert (before, replays) == (2, GREEDY.max_tokens)
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype)


def check_likelihood(folder, device, dtype):
    """The first and the last row share a block of context."""
    model = tiny_model("llama")
    adapter = make_adapter(model, folder)
    adapters = [adapter, None, adapter]
    completions = [prompt["prompt_token_ids"] for prompt in prompts_of([12, 9, 10], seed=1)]
    with triton_engine(model, device, dtype) as llm:
        outputs = llm.likelihood(prompts_of([19]), completions, requests_for(adapters))
    assert sorted(output.num_cached_tokens for output in outputs) == [0, 0, 16]
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype, "likelihood")


def check_pooling(folder, device, dtype, family, task):
    labels = {"embed": None, "classify": 3, "score": 1}[task]
    model = tiny_model(family, num_labels=labels)
    adapters = [
        make_adapter(model, folder / "first", task=task),
        None,
        make_adapter(model, folder / "second", seed=1, task=task, r=20),
    ]
    with triton_engine(model, device, dtype, task) as llm:
        outputs = llm.encode(prompts_of([70, 1, 9]), lora_request=requests_for(adapters))
        assert bool(llm.stats().graph_replays) == (family not in ("mpnet", "deberta-v2"))
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype, task)


def check_shrinking_batch(folder, device, dtype, rows):
    """Rows finish one by one, so a bucket is reused with fewer rows and other adapters.

    With two slots for three adapters, a slot is also refilled between replays.
    """
    model = tiny_model("llama", num_hidden_layers=1)
    choices = [None, *(make_adapter(model, folder / str(i), seed=i, r=4 + i) for i in range(3))]
    adapters = [choices[row % 4] for row in range(rows)]
    params = [
        SamplingParams(temperature=0, max_tokens=2 + row, ignore_eos=True, logprobs=8)
        for row in range(rows)
    ]
    with triton_engine(model, device, dtype, max_loras=2, max_num_seqs=rows) as llm:
        outputs = llm.generate(prompts_of([14] * rows), params, requests_for(adapters))
        stats = llm.stats()
    assert stats.graph_replays > 0 and stats.adapter_evictions > 0
    for output, adapter in zip(outputs, adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype)


def check_borrowing(folder, device, dtype, monkeypatch):
    """Base rows fill the adapters' room with KV. Adapters then take it, and all rows are right."""
    model = tiny_model("llama", **SMALL | {"num_hidden_layers": 2})
    adapters = [None, None, *(make_adapter(model, folder / str(i), seed=i) for i in range(2))]
    block_bytes = 16 * 2 * 2 * 32 * dtype.itemsize
    spare = sizing._UNMEASURED_BYTES + 24 * block_bytes
    card = sizing.Card(1 << 30, spare, 0, step_bytes=lambda tokens, seats: 0)
    monkeypatch.setattr("raylora.engine.start_up.measure_card", lambda model: card)
    settings = {"lora_device_bytes": None, "max_model_len": 100, "max_lora_rank": 8}
    with triton_engine(model, device, dtype, **settings) as llm:
        before = llm.stats().kv_blocks
        prompts = prompts_of([88] * 4)
        first = llm.generate(prompts, GREEDY)
        assert before == 24 and not llm.stats().preemptions
        second = llm.generate(prompts, GREEDY, requests_for(adapters))
        stats = llm.stats()
    assert before - stats.kv_blocks == -(-stats.device_adapter_bytes // block_bytes) > 0
    assert stats.graph_replays and stats.prefix_hit_tokens
    for output, adapter in zip(first + second, [None] * 4 + adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype)


def check_sleeping(folder, device, dtype):
    """A folder's adapter, a live one, and one that is loaded while asleep, under graphs."""
    model = tiny_model("llama", **SMALL)
    trained = [train(model, folder / str(i), seed=i) for i in range(3)]
    prompts = prompts_of([5, 6, 7])
    with triton_engine(model, device, dtype) as llm:
        requests = [None, *requests_for([str(folder / "0")]), llm.load_adapter("a", trained[1])]
        before = llm.generate(prompts, GREEDY, requests)
        llm.sleep()
        late, replays = llm.load_adapter("b", trained[2]), llm.stats().graph_replays
        llm.wake_up()
        after = llm.generate(prompts, GREEDY, requests)
        (last,) = llm.generate(prompts[0], GREEDY, late)
        assert llm.stats().graph_replays > replays > 0
        held = llm.stats().device_adapter_bytes
        llm.unload_adapter(late)
        wait_until(lambda: llm.stats().device_adapter_bytes < held)
    assert [output.outputs for output in after] == [output.outputs for output in before]
    adapters = [None, *(str(folder / str(i)) for i in range(3))]
    for output, adapter in zip([*after, last], adapters, strict=True):
        assert_parity(output, model, adapter, device, dtype)


def check_repeatable(folder, device, dtype, lengths):
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=2048)
    adapters = [make_adapter(model, folder / str(i), seed=i) for i in range(2)]
    requests = requests_for(adapters[row % 2] for row in range(len(lengths)))
    runs = []
    for _ in range(2):
        with triton_engine(model, device, dtype) as llm:
            outputs = llm.generate(prompts_of(lengths), GREEDY, requests)
        runs.append([output.outputs for output in outputs])
    assert runs[0] == runs[1]
