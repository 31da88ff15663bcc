"""Every kind of adapter is exact in one batch with every other kind and with base rows."""

import functools
import json

import pytest
import torch

from raylora import LLM, SamplingParams
from tests.support.adapter_files import request, train
from tests.support.kinds import (
    GREEDY,
    GROWN,
    HEADS,
    KINDS,
    ON_TRITON,
    PROMPT,
    on,
    prompt_for,
    train_each,
)
from tests.support.parity import assert_exact, reference
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """family -> {kind: (folder, the trained model's logprobs before it was saved)}."""

    @functools.cache
    def build(family):
        built = {}
        for seed, (kind, options) in enumerate(KINDS[family].items()):
            built[kind] = (None, None)
            if options is not None:
                folder = tmp_path_factory.mktemp(family)
                trained = train(tiny_model(family), folder, seed, **options)
                with torch.no_grad():
                    logits = trained(torch.tensor([prompt_for(options)])).logits[0]
                built[kind] = (folder, logits.log_softmax(-1))
        return built

    return build


def run_together(family, kinds, adapters, params=GREEDY, **engine_kwargs):
    prompts = [{"prompt_token_ids": prompt_for(KINDS[family][kind])} for kind in kinds]
    requests = [request(adapters(family)[kind][0]) for kind in kinds]
    with LLM(tiny_model(family), **engine_kwargs) as llm:
        outputs = llm.generate(prompts, params, requests, return_exceptions=True)
        assert llm.stats().steps < len(kinds) * params.max_tokens, "the rows did not share steps"
    return dict(zip(kinds, outputs, strict=True))


@pytest.fixture(scope="module")
def outputs(adapters):
    return functools.cache(lambda family: run_together(family, list(KINDS[family]), adapters))


@pytest.mark.parametrize(("family", "kind"), [(f, kind) for f in KINDS for kind in KINDS[f]])
def test_kind_is_exact_among_the_others(family, kind, adapters, outputs):
    folder, before_saving = adapters(family)[kind]
    output = outputs(family)[kind]
    if isinstance(output, Exception):
        raise output
    assert_exact(output, tiny_model(family), folder)
    if folder is not None:  # The reference, too, reads the files as they were meant.
        reloaded = reference(tiny_model(family), folder).logprobs(output.prompt_token_ids)
        torch.testing.assert_close(reloaded, before_saving, atol=1e-4, rtol=0)


def test_kinds_are_exact_on_the_triton_kernels(adapters):
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)
    outputs = run_together("qwen2", ON_TRITON, adapters, params, kernel_backend="triton")
    for kind, output in outputs.items():
        assert_exact(output, tiny_model("qwen2"), adapters("qwen2")[kind][0])


def test_head_only_adapter_scores_its_own_generation_alike(adapters):
    model, folder = tiny_model("llama"), adapters("llama")["only lm_head"][0]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(model) as llm:
        (first,) = llm.generate({"prompt_token_ids": PROMPT}, params, request(folder))
        tokens = first.outputs[0].token_ids
        (second,) = llm.generate({"prompt_token_ids": PROMPT + tokens}, GREEDY, request(folder))
    for token, made, scored in zip(
        tokens, first.outputs[0].logprobs, second.prompt_logprobs[-4:], strict=True
    ):
        assert made[token].logprob == pytest.approx(scored[token].logprob, abs=1e-4)
    assert_exact(second, model, folder)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "llama"])
def test_heads_of_different_sizes_share_a_batch(family, tmp_path):
    model = tiny_model(family, num_labels=3)
    folders = list(train_each(model, HEADS, tmp_path, "classify").values())
    names = {"id2label": dict(enumerate("abcde"))}
    (tmp_path / "5 labels" / "config.json").write_text(json.dumps(names))

    with LLM(model, "classify") as llm:
        outputs = llm.encode(["a short text"] * len(folders), None, list(map(request, folders)))
    assert [len(output.outputs.data) for output in outputs] == [3, 2, 5, 4, 3]
    for output, folder in zip(outputs, folders, strict=True):
        assert_exact(output, model, folder, "classify")
    assert outputs[2].outputs.label == "abcde"[outputs[2].outputs.data.argmax()]


def test_encoder_kinds_embed_exactly(tmp_path):
    model = tiny_model("bert")
    tables = ["word_embeddings", "position_embeddings", "token_type_embeddings"]
    kinds = [
        {"use_dora": True, "bias": "all"},  # With the pooler, which embed does not run.
        on(*tables, use_dora=True),
        on("query", modules_to_save=["LayerNorm", "position_embeddings"]),
        on("query", trainable_token_indices=[7, 45]),
        on("query", vocab=GROWN),
    ]
    folders = [tmp_path / str(seed) for seed in range(len(kinds))]
    for seed, options in enumerate(kinds):
        train(model, folders[seed], seed, "embed", **options)
    prompts = [{"prompt_token_ids": prompt_for(options)} for options in (*kinds, None)]
    with LLM(model, "embed") as llm:
        outputs = llm.encode(prompts, None, [*map(request, folders), None])
    for output, folder in zip(outputs, [*folders, None], strict=True):
        assert_exact(output, model, folder, "embed")
