"""A causal LM that reranks, as Qwen3-Reranker does, scores as `CrossEncoder.predict` does."""

import peft
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from raylora import LLM, AdapterError, ConfigError, PoolingParams, RequestError, SamplingParams
from raylora.cli.main import main
from tests.support.adapter_files import copy, request, train
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model
from tests.support.verifying import edit_json, verify

YES, NO = 90, 80
TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}\n{% endfor %}{{ eos_token }}Answer:"
)
QUERY = "Who is Bob?"
DOCUMENTS = ["Bob is a cook.", "No.", "This one is cut, and keeps the template's end. " * 3]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
OPTIONS = {"prompts": {"web": "Find it.", "code": "Grep."}, "default_prompt_name": "web"}


def reranker(base, tokens=(YES, NO), **options):
    loading = {"attn_implementation": "eager"}
    body = Transformer(
        str(base), transformer_task="text-generation", max_seq_length=96, model_kwargs=loading
    )
    body.tokenizer.chat_template = TEMPLATE
    return CrossEncoder(modules=[body, LogitScore(*tokens)], device="cpu", **OPTIONS | options)


def save_reranker(family, folder):
    model = reranker(tiny_model(family), activation_fn=torch.nn.Identity())
    model.save(str(folder), create_model_card=False)
    return str(folder)


def with_adapter(model, folder, **lora_config):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, **lora_config))
    model.save(str(folder), create_model_card=False)
    return model


def predictions(model, **options):
    return model.predict(PAIRS, convert_to_tensor=True, **options)


def scores(outputs):
    return torch.tensor([output.outputs.score for output in outputs])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_reranker("qwen3", tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, "score") as engine:
        yield engine


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    """An adapter that CrossEncoder saved, with tokens, a prompt and an activation of its own."""
    folder = tmp_path_factory.mktemp("adapters") / "own"
    model = reranker(base, (NO + 1,), default_prompt_name="code", activation_fn=torch.nn.Tanh())
    return folder, with_adapter(model, folder, target_modules=["q_proj", "down_proj"])


# Qwen3 ties its LM head, Llama does not, and Gemma 2 caps its logits.
@pytest.mark.parametrize("family", ["qwen3", "llama", "gemma2"])
def test_adapters_trained_as_a_causal_lm_mix_with_base_rows(family, tmp_path):
    base = save_reranker(family, tmp_path / "base")
    kinds = {
        "layers": {},
        "head": {"target_modules": ["lm_head"], "use_dora": True},
        "embedding": {"target_modules": ["embed_tokens"], "ensure_weight_tying": family != "llama"},
        "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        "rows": {"target_modules": ["q_proj"], "trainable_token_indices": [YES]},
    }
    library = CrossEncoder(base, device="cpu", model_kwargs={"attn_implementation": "eager"})
    expected = {None: predictions(library)}
    for name, options in kinds.items():
        library[0].model = train(base, tmp_path / name, **options).get_base_model()
        expected[tmp_path / name] = predictions(library)
        assert (expected[tmp_path / name] - expected[None]).abs().max() > 1e-3
    requests = [request(folder) for folder in expected for _ in DOCUMENTS]
    with LLM(base) as llm:
        outputs = llm.score(QUERY, DOCUMENTS * len(expected), lora_request=requests)
    assert_close(scores(outputs), torch.cat(list(expected.values())))


def test_an_adapters_own_files_win(llm, saved):
    folder, model = saved
    outputs = llm.score(QUERY, DOCUMENTS, lora_request=request(folder))
    assert_close(scores(outputs), predictions(model))
    named = llm.encode(PAIRS, PoolingParams(prompt_name="web"), request(folder))
    logits = predictions(model, prompt_name="web", activation_fn=torch.nn.Identity())
    assert_close(torch.cat([output.outputs.data for output in named]), logits.sigmoid())


def test_check_and_verify(base, saved, capsys):
    root = saved[0].parent
    make_adapter(base, root / "causal", target_modules=["q_proj", "lm_head"])
    assert main(["check", str(root), "--model", base, "--task", "score"]) == 0
    pairs = [{"text_1": QUERY, "text_2": document} for document in DOCUMENTS]
    rows = [{"model": name, **pair} for name in ("own", "causal", None) for pair in pairs]
    status, found = verify(root, base, rows, "--task", "score")
    assert status == 0, found
    assert found["causal"]["distance_from_base"] > 1e-2


def test_a_first_call_to_generate_gets_the_causal_lm(base):
    with LLM(base) as llm:
        (output,) = llm.generate("Hi", SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 2


def test_an_adapter_with_a_classification_head_runs_under_classify(llm, base, tmp_path):
    model = train(base, tmp_path / "own", task="score")
    with pytest.raises(AdapterError, match="scores by its LM head; run the task classify"):
        llm.score(*PAIRS[0], lora_request=request(tmp_path / "own"))
    with LLM(base, "classify") as engine:
        (output,) = engine.encode("Hi", None, request(tmp_path / "own"))
        with pytest.raises(RequestError, match="no trained 'score' head"):
            engine.encode("Hi")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([output.prompt_token_ids])).logits[0]
    assert_close(output.outputs.logits, logits)
    assert verify(tmp_path, base, [{"model": "own", "prompt": "Hi"}], "--task", "classify")[0] == 0


def test_a_conversion_to_a_sequence_classifier_scores_alike(base, saved, tmp_path):
    original = CrossEncoder(base, device="cpu")
    converted = CrossEncoder(tiny_model("qwen3", num_labels=1), device="cpu", **OPTIONS)
    converted.max_seq_length, converted.tokenizer.chat_template = 96, TEMPLATE
    converted.model.model.load_state_dict(original.model.model.state_dict())
    head = original.model.lm_head.weight.data
    converted.model.score.weight.data = (head[YES] - head[NO])[None]
    converted.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, "score") as llm:
        assert_close(scores(llm.score(QUERY, DOCUMENTS)), predictions(original).sigmoid())
        with pytest.raises(AdapterError, match="only on a base that has them too"):
            llm.score(*PAIRS[0], lora_request=request(saved[0]))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("1_LogitScore/config.json", {"true_token_id": None}, "true_token_id=None"),
        ("1_LogitScore/config.json", {"false_token_id": VOCAB_SIZE}, "false_token_id=260"),
        ("1_LogitScore/config.json", {"module_input_name": "other"}, "module_input_name"),
        ("sentence_bert_config.json", {"transformer_task": "any-to-any"}, "'any-to-any'"),
    ],
)
def test_settings_that_cannot_be_followed(name, values, cause, llm, base, saved, tmp_path):
    adapter, model = copy(saved[0], tmp_path / "adapter"), copy(base, tmp_path / "base")
    for folder in (adapter, model):
        edit_json(folder / name, **values)
    with pytest.raises(AdapterError, match=cause):
        llm.score(*PAIRS[0], lora_request=request(adapter))
    with pytest.raises(ConfigError, match=cause):
        LLM(model, "score")
