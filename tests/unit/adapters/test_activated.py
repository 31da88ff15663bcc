"""Activated LoRA: the adapter applies from its invocation on, after the base's own prefix."""

import random

import pytest
import torch
from peft import PeftModel

from raylora import LLM, AdapterError, RequestError
from tests.support.adapter_files import edit_config, request
from tests.support.parity import assert_exact, reference
from tests.support.scheduling import greedy, tokens
from tests.support.tiny import load_base, make_adapter, tiny_model
from tests.support.verifying import verify

INVOCATION = [7, 8, 9]


def activated(model, folder, seed=0, **options):
    return make_adapter(model, folder, seed, **{"alora_invocation_tokens": INVOCATION} | options)


def test_it_generates_what_peft_generates_from_the_last_invocation(tmp_path):
    model, rng = tiny_model(), random.Random(0)
    adapter = activated(model, tmp_path)
    prompt = tokens(rng, 9) + INVOCATION + tokens(rng, 20) + INVOCATION + tokens(rng, 2)
    with LLM(model) as llm:
        (output,) = llm.generate({"prompt_token_ids": prompt}, greedy(8), request(adapter))
    expected = PeftModel.from_pretrained(load_base(model), adapter).generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None
    )
    assert list(output.outputs[0].token_ids) == expected[0, len(prompt) :].tolist()
    assert_exact(output, model, adapter)


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "cpu"), ("lfm2", "cpu"), ("llama", "triton")]
)
def test_all_share_the_bases_prefix_and_nothing_after_it(family, backend, tmp_path):
    model, rng = tiny_model(family), random.Random(1)
    paths = [None, *(activated(model, tmp_path / str(seed), seed) for seed in range(2))]
    plain = make_adapter(model, tmp_path / "plain")
    prompt = {"prompt_token_ids": tokens(rng, 18) + INVOCATION + tokens(rng, 4)}
    with LLM(model, kernel_backend=backend, block_size=4, max_num_seqs=4) as llm:
        rows = [*paths, plain, paths[1]]
        outputs = [llm.generate(prompt, greedy(2), request(path))[0] for path in rows]
    for output, path in zip(outputs, rows, strict=True):
        assert_exact(output, model, path)
    # A hybrid resumes only where it has a snapshot.
    assert [output.num_cached_tokens for output in outputs] == [
        0,
        16,
        16,
        0,
        16 if family == "lfm2" else 24,
    ]


@pytest.mark.parametrize(("backend", "budget"), [("cpu", 5), ("cpu", 64), ("triton", 1)])
def test_chunks_preemption_and_prompt_logprobs_keep_the_boundary(backend, budget, tmp_path):
    model, rng = tiny_model(num_hidden_layers=1), random.Random(2)
    adapter = activated(model, tmp_path, target_modules=["k_proj", "v_proj", "lm_head"])
    starts = (3,) if backend == "triton" else (0, 4, 11, 6)
    prompts = [{"prompt_token_ids": tokens(rng, n) + INVOCATION + tokens(rng, 2)} for n in starts]
    settings = {"block_size": 4, "num_gpu_blocks_override": 8, "max_num_batched_tokens": budget}
    with LLM(model, kernel_backend=backend, **settings) as llm:
        outputs = llm.generate(prompts, greedy(10, prompt_logprobs=1), request(adapter))
        assert llm.stats().graph_replays if backend == "triton" else llm.stats().preemptions
    for output in outputs:
        assert_exact(output, model, adapter)


def test_a_completion_may_hold_the_invocation(tmp_path):
    model, prompt, completion = tiny_model(), list(range(20, 40)), [50, *INVOCATION, 60, 61]
    adapter = activated(model, tmp_path)
    with LLM(model) as llm:
        (output,) = llm.likelihood([{"prompt_token_ids": prompt}], [completion], request(adapter))
    trained = PeftModel.from_pretrained(load_base(model), adapter)
    table = trained(input_ids=torch.tensor([prompt + completion])).logits[0].log_softmax(-1)
    assert output.logprobs == pytest.approx(table[range(19, 25), completion].tolist(), abs=1e-3)
    base = reference(model, None).logprobs(prompt + completion)
    assert abs(output.logprobs[-1] - base[24, 61]) > 0.01


def test_what_would_be_the_base_or_is_always_on_is_refused(tmp_path):
    model = tiny_model()
    adapter, saved = (
        activated(model, tmp_path / "a"),
        activated(model, tmp_path / "b", modules_to_save=["norm"]),
    )
    with LLM(model) as llm:
        with pytest.raises(RequestError, match=r"lacks its alora_invocation_tokens \[7, 8, 9\]"):
            llm.generate({"prompt_token_ids": [7, 8, 10, 7, 8]}, greedy(1), request(adapter))
        with pytest.raises(AdapterError, match=r"also changes .*norm.* from the first token"):
            llm.generate({"prompt_token_ids": INVOCATION}, greedy(1), request(saved))
        with pytest.raises(AdapterError, match="must be a list of token ids"):
            llm.generate("Hi", greedy(1), request(edit_config(saved, alora_invocation_tokens="x")))
    with LLM(model, "embed") as llm, pytest.raises(AdapterError, match="which cannot embed"):
        llm.encode("Hi", lora_request=request(adapter))


def test_verify_covers_it(tmp_path):
    model = tiny_model()
    invocation = reference(model, None).tokenizer.encode("[judge]", add_special_tokens=False)
    activated(model, tmp_path / "a", alora_invocation_tokens=invocation)
    status, report = verify(tmp_path, model, [{"model": "a", "prompt": "Some text. [judge] So"}])
    assert (status, report["a"]["verdict"]) == (0, "ok")
