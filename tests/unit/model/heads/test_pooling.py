"""embed against sentence-transformers itself; classify and score against transformers + PEFT."""

import json
import logging

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from raylora import LLM, ConfigError, LoRARequest, PoolingParams, RequestError
from raylora.model.description import describe
from raylora.model.heads.lookup import Heads
from raylora.tasks import TASKS
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

TEXTS = ["A Short one.", "Naïve café: 東京", "word " * 400]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def embeddings(llm, params=None, request=None):
    return torch.stack([output.outputs.data for output in llm.encode(TEXTS, params, request)])


def their_embeddings(model, **options):
    return model.encode(TEXTS, convert_to_tensor=True, **options)


def sentence_model(
    mode, *, dense=False, normalise=False, chat=False, include_prompt=True, **options
):
    torch.manual_seed(0)
    body = modules.Transformer(tiny_model("bert"), max_seq_length=40)
    if not chat:
        del body.modality_config["message"]
    width = body.auto_model.config.hidden_size
    stack = [body, modules.Pooling(width, mode, include_prompt=include_prompt)]
    width *= 1 if isinstance(mode, str) else len(mode)
    if dense:
        stack += [modules.Dense(width, 12), modules.LayerNorm(12)]
    stack += [modules.Normalize()] if normalise else []
    return SentenceTransformer(modules=stack, device="cpu", **options)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("mean", {"normalise": True}),
        ("cls", {"dense": True}),
        ("mean", {"chat": True, "prompts": {"query": "Find"}, "default_prompt_name": "query"}),
        ("lasttoken", {"prompts": {"query": "query: "}, "default_prompt_name": "query"}),
        (("max", "weightedmean", "mean_sqrt_len_tokens"), {"dense": True, "normalise": True}),
    ],
)
def test_embed_equals_sentence_transformers(mode, options, tmp_path):
    model = sentence_model(mode, **options)
    model.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, task_type="embed") as llm:
        assert_close(embeddings(llm), model.encode(TEXTS, convert_to_tensor=True))
        assert llm.stats().kv_blocks == 0


@pytest.mark.parametrize("default", [None, "query"])
def test_a_prompt_that_is_left_out_of_pooling(default, tmp_path, caplog):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    prompts = {"query": "query: ", "passage": f"the passage ({default}): "}
    model = sentence_model(
        modes, include_prompt=False, prompts=prompts, default_prompt_name=default
    )
    model.save(str(tmp_path), create_model_card=False)
    names = (None, "query", "passage")
    params = [PoolingParams(prompt_name=name) for name in names for _ in TEXTS]
    with LLM(tmp_path, task_type="embed") as llm, caplog.at_level(logging.WARNING, "raylora"):
        actual = torch.stack([output.outputs.data for output in llm.encode(TEXTS * 3, params)])
        llm.encode([prompts["passage"] + "Hello"] * 2)
        with pytest.raises(RequestError, match="did you mean 'query'"):
            llm.encode("Hello", PoolingParams(prompt_name="qeury"))
        with pytest.raises(RequestError, match="not to messages or token ids"):
            llm.encode({"prompt_token_ids": [5]}, PoolingParams(prompt_name="query"))
    assert_close(actual, torch.cat([their_embeddings(model, prompt_name=name) for name in names]))
    model[1].include_prompt = True
    assert (actual[3:6] - their_embeddings(model, prompt_name="query")).abs().max() > 1e-2
    assert sum("prompt_name='passage'" in line for line in caplog.messages) == (default is None)


@pytest.mark.parametrize("restore_suffix", [True, False])
def test_an_embedder_that_reads_chats(restore_suffix, tmp_path):
    """Its prompt is the system's turn, and a chat that is cut keeps the template's ending."""
    prompts = {"prompts": {"query": "Find"}, "default_prompt_name": "query"}
    model = sentence_model("lasttoken", chat=True, **prompts)
    model[0].processing_kwargs = {"chat_template": {"restore_suffix": restore_suffix}}
    model.save(str(tmp_path), create_model_card=False)
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "word " * 40)]
    given = [{"messages": form(chat)} for form in (list, json.dumps) for chat in chats]
    given += [{"prompt": chat[0]["content"], "chat_template_kwargs": {}} for chat in chats]
    with LLM(tmp_path, task_type="embed") as llm:
        actual = torch.stack([output.outputs.data for output in llm.encode(given)])
        shorter = llm.encode(given[1:2], tokenization_kwargs={"max_length": 30})[0].outputs.data
    assert_close(actual, model.encode(chats * 3, convert_to_tensor=True))
    model.max_seq_length = 30
    assert_close(shorter, model.encode(chats[1:], convert_to_tensor=True)[0])


def test_a_huge_text_is_embedded_from_its_start(tmp_path):
    """It is above the most that is ever tokenised, so it cannot have been tokenised whole."""
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    model = sentence_model("mean", include_prompt=False, **prompts)
    model.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, task_type="embed") as llm:
        (output,) = llm.encode("word " * 3_000_000)
    assert_close(output.outputs.data, model.encode("word " * 100, convert_to_tensor=True))


def test_dense_modules_go_to_the_device_once(tmp_path):
    sentence_model("mean", dense=True).save(str(tmp_path), create_model_card=False)
    on_host = Heads(describe(str(tmp_path), TASKS["embed"])).base
    device = torch.device("meta")
    head = on_host.to(device)
    dense, _ = head.modules.stages
    assert dense(torch.zeros(2, 64, device=device)).shape == (2, 12)
    assert {tensor.device for each in head.modules.stages for tensor in each.tensors.values()} == {
        device
    }
    assert (
        head.to(device).modules.stages[0].tensors["linear.weight"] is dense.tensors["linear.weight"]
    )
    assert on_host.modules.stages[0].tensors["linear.weight"].is_cpu


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "'is_causal'"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method_output_name": "pooler_output"}}},
            "pooler_output",
        ),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "run score"),
    ],
)
def test_an_embedder_that_asks_for_more_is_refused(name, values, cause, tmp_path):
    sentence_model("mean", dense=True).save(str(tmp_path), create_model_card=False)
    (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | values))
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, task_type="embed")


def test_an_adapter_saved_by_sentence_transformers_brings_its_own_pooling(tmp_path):
    from peft import LoraConfig

    model = sentence_model("cls", dense=True)
    base = model.encode(TEXTS, convert_to_tensor=True)
    model.add_adapter(LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    model.save(str(tmp_path), create_model_card=False)
    expected = model.encode(TEXTS, convert_to_tensor=True)
    with LLM(tiny_model("bert"), task_type="embed") as llm:
        assert_close(embeddings(llm, request=LoRARequest("own", 1, str(tmp_path))), expected)
        with pytest.raises(RequestError, match="512"):
            embeddings(llm)
        with pytest.raises(RequestError, match="prompt_name needs"):
            llm.encode("Hello", PoolingParams(prompt_name="query"))
    assert (expected - base).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_score_reads_pairs_as_the_tokenizer_joins_them(family, tmp_path):
    model = tiny_model(family, num_labels=1)
    adapter = make_adapter(model, tmp_path, task="score", num_labels=1)
    pair = ("a question", "its answer")
    encoded = AutoTokenizer.from_pretrained(model)(*pair)
    request = LoRARequest("a", 1, adapter)
    with LLM(model, task_type="score") as llm:
        adapted, plain = llm.encode([pair, pair], lora_request=[request, None])
        (logit,) = llm.encode(pair, PoolingParams(use_activation=False), request)
    types = encoded["token_type_ids"] if family == "bert" else None
    assert adapted.prompt_token_ids == encoded["input_ids"]
    assert_exact(adapted, model, adapter, "score", types)
    assert_exact(plain, model, None, "score", types)
    assert_close(logit.outputs.data.sigmoid(), adapted.outputs.data)


def test_a_multi_label_adapter_gets_a_probability_for_each_label_alone(tmp_path):
    model = tiny_model("bert", num_labels=3)
    adapter = make_adapter(model, tmp_path, task="classify", num_labels=4)
    (tmp_path / "config.json").write_text('{"problem_type": "multi_label_classification"}')
    request = LoRARequest("tags", 1, adapter)
    params = [PoolingParams(), PoolingParams(use_activation=False), PoolingParams()]
    with LLM(model, task_type="classify") as llm:
        tags, logits, base = llm.encode(["Hello"] * 3, params, [request, request, None])
    assert_exact(tags, model, adapter, "classify")
    assert_close(tags.outputs.data, logits.outputs.data.sigmoid())
    assert float(base.outputs.data.sum()) == pytest.approx(1)


def test_chunked_feed_forward_is_exact_and_results_are_ordinary_tensors(tmp_path):
    model = tiny_model("bert", chunk_size_feed_forward=1)
    adapter = make_adapter(model, tmp_path, task="embed")
    with LLM(model, task_type="embed") as llm:
        (output,) = llm.encode("Hello", lora_request=LoRARequest("a", 1, adapter))
    assert_exact(output, model, adapter, "embed")
    assert not output.outputs.data.is_inference()


def test_a_head_that_is_missing_or_the_wrong_size_is_an_error():
    with (
        LLM(tiny_model("bert"), task_type="classify") as llm,
        pytest.raises(RequestError, match="no trained 'classifier'"),
    ):
        llm.encode("Hello")
    with (
        LLM(tiny_model("bert", num_labels=3), task_type="score") as llm,
        pytest.raises(RequestError, match="one output"),
    ):
        llm.encode("Hello")
