"""`embed`, `classify` and `score` as vLLM's scripts call them, with no `task_type`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from raylora import (
    LLM,
    AdapterError,
    ConfigError,
    EmbeddingRequestOutput,
    EngineDeadError,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from raylora.engine.model_defaults import candidate_configs
from raylora.pooling_params import PoolingParams
from tests.support.parity import assert_exact, reference
from tests.support.tiny import make_adapter, tiny_model

TEXTS = ["Where is Paris?", "It is in France.", "Naïve café"]
PROMPTS = {"query": "query: ", "document": "passage: "}


def assert_close(actual, expected, base=None):
    actual = torch.as_tensor(actual)
    torch.testing.assert_close(actual, torch.as_tensor(expected), atol=1e-4, rtol=0)
    assert base is None or (actual - torch.as_tensor(base)).abs().max() > 1e-3


def embedder(family, **options):
    body = modules.Transformer(tiny_model(family))
    del body.modality_config["message"]
    return SentenceTransformer(modules=[body, modules.Pooling(64, "mean")], device="cpu", **options)


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return str(folder)


def with_config(model, folder, **fields):
    file = Path(shutil.copytree(model, folder)) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return str(folder)


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    """The engine, an adapter with prompts of its own, and sentence-transformers' two models."""
    folder = tmp_path_factory.mktemp("embedders")
    base = saved(embedder("bert", prompts=PROMPTS), folder / "base")
    tuned = SentenceTransformer(base, device="cpu", prompts={"query": "Find: ", "document": "D: "})
    tuned.load_adapter(make_adapter(base, folder / "weights", task="embed"))
    request = LoRARequest("tuned", 1, saved(tuned, folder / "tuned"))
    with LLM(model=base) as llm:
        yield llm, request, SentenceTransformer(base, device="cpu"), tuned


@pytest.mark.parametrize("name", [None, "query", "document"])
def test_embed_uses_the_prompt_that_the_adapter_or_the_base_saved(embedders, name):
    llm, request, base, tuned = embedders
    params = PoolingParams(prompt_name=name)
    outputs = llm.embed(TEXTS * 2, pooling_params=params, lora_request=[request] * 3 + [None] * 3)
    vectors = [output.outputs.embedding for output in outputs]
    assert_close(vectors[:3], tuned.encode(TEXTS, prompt_name=name), vectors[3:])
    assert_close(vectors[3:], base.encode(TEXTS, prompt_name=name), name and base.encode(TEXTS))
    assert isinstance(outputs[0], EmbeddingRequestOutput) and type(vectors[0][0]) is float
    assert outputs[0].outputs.hidden_size == 64 and outputs[0].lora_digest


def test_embed_takes_one_text_or_tokens_and_agrees_with_encode(embedders):
    llm, request, *_ = embedders
    params = PoolingParams(dimensions=8)
    (text,) = llm.embed(TEXTS[0], pooling_params=params, lora_request=request, use_tqdm=False)
    (ids,) = llm.encode(text.prompt_token_ids, params, lora_request=request, pooling_task="embed")
    assert_close(text.outputs.embedding, ids.outputs.data)


@pytest.mark.parametrize("first", [TEXTS[0], TEXTS[:1], TEXTS[::-1]], ids=["text", "1:N", "N:N"])
def test_an_embedder_scores_by_cosine(embedders, first):
    llm, request, base, tuned = embedders
    before = llm.stats().prompt_tokens
    outputs = llm.score(first, TEXTS, lora_request=request)
    assert llm.stats().prompt_tokens - before == sum(len(text.encode()) + 2 for text in TEXTS)
    firsts = first if len(first) == 3 else TEXTS[:1] * 3
    expected, plain = (
        m.similarity_pairwise(m.encode(firsts), m.encode(TEXTS)) for m in (tuned, base)
    )
    assert_close([output.outputs.score for output in outputs], expected, plain)


def test_a_pair_fails_alone_and_each_may_have_its_own_adapter(embedders, tmp_path):
    llm, request, *_ = embedders
    adapters = [request, None, LoRARequest("gone", 2, tmp_path / "gone"), None]
    tuned, plain, gone, empty = llm.score(
        "a", ["b", "b", "b", ""], lora_request=adapters, return_exceptions=True
    )
    assert (tuned.lora_request, plain.lora_digest) == (request, None)
    assert tuned.outputs.score == pytest.approx(
        llm.score("a", "b", lora_request=request)[0].outputs.score
    )
    assert tuned.outputs.score != pytest.approx(plain.outputs.score)
    assert isinstance(gone, AdapterError) and isinstance(empty, RequestError)


def test_the_wrong_call_says_what_to_do(embedders):
    llm = embedders[0]
    for call, message in [
        (lambda: llm.classify("a"), r"LLM\(model, convert='classify'\)"),
        (lambda: llm.encode("a", pooling_task="token_embed"), "'token_embed' cannot be honoured"),
        (lambda: llm.score(["a", "b"], "c"), "data_1 has 2 texts and data_2 has 1"),
        (lambda: llm.score("a", {"content": []}), "data_2 must be text"),
        (lambda: llm.score("a", "b", chat_template="{{ 1 }}"), "for a cross-encoder"),
        (lambda: llm.generate("a"), "task_type='embed'"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()


@pytest.mark.parametrize("family", ["bert", "qwen2"])
def test_classify_equals_peft(family, tmp_path):
    model = tiny_model(family, num_labels=3)
    request = LoRARequest("a", 1, make_adapter(model, tmp_path, task="classify"))
    with LLM(model=model, runner="pooling", enforce_eager=True) as llm:
        outputs = llm.classify(TEXTS, lora_request=request)
        (raw,) = llm.classify(
            TEXTS[0], pooling_params=PoolingParams(use_activation=False), lora_request=request
        )
        with pytest.raises(RequestError, match="one output, and this has 3"):
            llm.score("a", "b")
    for output in outputs:
        expected, plain = (
            reference(model, path, "classify").pool(output.prompt_token_ids)
            for path in (request.path, None)
        )
        assert_close(output.outputs.probs, expected, plain)
        assert (output.outputs.num_classes, output.outputs.label) == (
            3,
            f"LABEL_{expected.argmax()}",
        )
    assert_close(torch.tensor(raw.outputs.probs).softmax(0), outputs[0].outputs.probs)


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("task", [{}, {"task": "score"}])
def test_a_cross_encoder_scores_with_the_activation_it_declares(activation, task, tmp_path):
    declared = {"sbert_ce_default_activation_function": f"torch.nn.{activation}"}
    model = with_config(tiny_model("bert", num_labels=1), tmp_path / "model", **declared)
    request = LoRARequest("a", 1, make_adapter(model, tmp_path / "a", task="score"))
    pairs = [(TEXTS[0], text) for text in TEXTS]
    with LLM(model, **task) as llm:
        outputs = llm.score(TEXTS[0], TEXTS, lora_request=request)
        released = llm.encode(pairs, lora_request=request)
        assert llm.classify("a")[0].outputs.num_classes == 1
    peer = CrossEncoder(model, device="cpu")
    peer[0].modality_config.pop("message", None)
    plain = peer.predict(pairs)
    peer.load_adapter(request.path)
    scores = torch.tensor([output.outputs.score for output in outputs])
    assert_close(scores, peer.predict(pairs), plain)
    sigmoid = scores if activation == "Sigmoid" else scores.sigmoid()
    assert_close(torch.cat([output.outputs.data for output in released]), sigmoid)


def test_a_rerankers_template_writes_the_pair():
    model = tiny_model("qwen2", num_labels=1)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    with LLM(model) as llm:
        (output,) = llm.score("a", "b", chat_template=template)
        assert output.prompt_token_ids == llm.get_tokenizer().encode("query: a;document: b;")
    assert_close(
        [output.outputs.score], reference(model, None, "score").pool(output.prompt_token_ids)
    )


@pytest.mark.parametrize(
    ("model", "given", "task"),
    [
        (("llama",), {}, "generate"),
        (("gpt2",), {"runner": "auto", "convert": "none"}, "generate"),
        (("llama",), {"runner": "pooling"}, "embed"),
        (("llama",), {"convert": "classify"}, "classify"),
        (("llama",), {"task": "embed"}, "embed"),
        (("llama",), {"task": "score"}, "score"),
        (("bert",), {}, "embed"),
        (("bert",), {"task": "score"}, "embed"),
        (("bert", 2), {}, "classify"),
        (("bert", 2), {"runner": "pooling", "convert": "embed"}, "embed"),
    ],
)
def test_the_task_is_chosen_as_vllm_chooses_it(model, given, task):
    assert [config.task_type for config in candidate_configs(tiny_model(*model), given)] == [task]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"task_type": "generate"}, "cannot generate"),
        ({"runner": "generate"}, "cannot generate"),
        ({"runner": "generate", "convert": "embed"}, "runner='generate' cannot be honoured"),
        ({"task": "reward"}, "task='reward' cannot be honoured"),
    ],
)
def test_a_task_that_cannot_be_had_is_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model("bert"), **given)


def test_a_decoder_saved_as_an_embedder_does_what_it_is_first_asked(tmp_path):
    peer = embedder("qwen3")
    model = saved(peer, tmp_path / "model")
    with LLM(model) as llm:
        assert_close([output.outputs.embedding for output in llm.embed(TEXTS)], peer.encode(TEXTS))
    with LLM(model) as llm:
        (output,) = llm.generate("Hi", SamplingParams(temperature=0, logprobs=1))
    assert_exact(output, tiny_model("qwen3"), None)
    (llm := LLM(model)).shutdown()
    with pytest.raises(EngineDeadError):
        llm.generate("Hi")


def test_a_decoder_whose_pooling_cannot_be_run_still_generates(tmp_path, caplog):
    model = saved(embedder("qwen3"), tmp_path)
    listed = json.loads((file := tmp_path / "modules.json").read_text())
    file.write_text(json.dumps([*listed, {"type": "own.Module", "path": "2_Own"}]))
    with LLM(model) as llm:
        (output,) = llm.generate("Hi", SamplingParams(temperature=0, logprobs=1))
    assert_exact(output, tiny_model("qwen3"), None)
    assert "own.Module" in caplog.text
