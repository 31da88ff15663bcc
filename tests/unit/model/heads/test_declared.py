"""A head follows what its model and its folder declare, or the row is refused."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from raylora import LLM, AdapterError, ConfigError, PoolingParams, RequestError
from raylora.model.description import describe
from raylora.stage.results import result_table
from raylora.tasks import TASKS
from tests.support.adapter_files import copy, edit_config, request, train
from tests.support.tiny import EOS, adapted, make_adapter, save_adapter, tiny_model

BERT = tiny_model("bert", num_labels=1)
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
SENTENCE_CONFIG = "config_sentence_transformers.json"
TOKENS = [0, 40, 50, 60, EOS]
PROMPT = {"prompt_token_ids": TOKENS}


def with_json(folder, name="config.json", **values):
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))
    return str(folder)


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def engines():
    with LLM(BERT, "classify") as classify, LLM(BERT, "score") as score:
        yield {"classify": classify, "score": score}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """By the number of outputs: an adapter's folder, and its logits in PEFT."""
    folders = {count: tmp_path_factory.mktemp("head") for count in (1, 3)}
    return {
        count: (folder, logits_of(train(BERT, folder, task="classify", labels=count)))
        for count, folder in folders.items()
    }


def raw(logits):
    return logits


def softmax(logits):
    return logits.softmax(0)


REGRESSION = {"config.json": {"problem_type": "regression"}}
OLDEST = {"sbert_ce_default_activation_function": IDENTITY}
OLDER = {"sentence_transformers": {"activation_fn": TANH}}


@pytest.mark.parametrize(
    ("task", "count", "files", "data", "activated"),
    [
        ("classify", 3, {}, softmax, softmax),
        ("classify", 1, REGRESSION, raw, raw),
        ("classify", 3, REGRESSION, raw, raw),
        ("classify", 3, {SENTENCE_CONFIG: {"activation_fn": IDENTITY}}, softmax, raw),
        ("score", 1, {}, torch.sigmoid, torch.sigmoid),
        ("score", 1, REGRESSION, torch.sigmoid, raw),
        ("score", 1, {"config.json": OLDEST}, torch.sigmoid, raw),
        ("score", 1, {"config.json": OLDEST | OLDER}, torch.sigmoid, torch.tanh),
        (
            "score",
            1,
            {"config.json": OLDER, SENTENCE_CONFIG: {"activation_fn": IDENTITY}},
            torch.sigmoid,
            raw,
        ),
    ],
)
def test_an_adapters_activation(task, count, files, data, activated, engines, heads, tmp_path):
    source, logits = heads[count]
    folder = copy(source, tmp_path / "adapter")
    for name, values in files.items():
        with_json(folder, name, **values)
    params = [PoolingParams(), PoolingParams(use_activation=False)]
    usual, bare = engines[task].encode([PROMPT] * 2, params, request(folder))
    assert_close(usual.outputs.data, data(logits))
    assert_close(usual.outputs.activated, activated(logits))
    for values in (usual.outputs.logits, bare.outputs.data, bare.outputs.activated):
        assert_close(values, logits)


@pytest.mark.parametrize(
    ("fields", "data"), [(OLDEST, torch.sigmoid), ({"problem_type": "regression"}, raw)]
)
def test_the_bases_activation_holds_until_an_adapter_declares_one(fields, data, heads, tmp_path):
    base = with_json(copy(BERT, tmp_path / "base"), **fields)
    silent, logits = heads[1]
    own = with_json(copy(silent, tmp_path / "own"), problem_type="multi_label_classification")
    with LLM(base, "classify") as llm:
        plain, inherited, declared = llm.encode(
            [PROMPT] * 3, None, [*map(request, (None, silent, own))]
        )
    expected = logits_of(transformers.AutoModelForSequenceClassification.from_pretrained(base))
    assert_close(plain.outputs.activated, expected)
    assert_close(plain.outputs.data, data(expected))
    assert_close(inherited.outputs.activated, logits)
    assert_close(declared.outputs.activated, logits.sigmoid())


@pytest.mark.parametrize(("task", "count"), [("classify", 3), ("score", 1)])
def test_the_stage_has_a_logits_column(task, count, engines, heads):
    folder, logits = heads[count]
    (output,) = engines[task].encode([PROMPT], None, request(folder))
    for name in ("data", "logits"):
        setattr(output.outputs, name, torch.as_tensor(getattr(output.outputs, name)).numpy())
    done, failed = result_table(task, [output, None], ["", "error"])["logits"].to_pylist()
    assert_close(done, logits)
    assert failed is None


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("config.json", {"problem_type": "ranking"}, "problem_type='ranking'"),
        ("config.json", {"pad_token_id": "2"}, "pad_token_id='2'"),
        (SENTENCE_CONFIG, {"activation_fn": "mine.Sigmoid"}, "'mine.Sigmoid' is not supported"),
        (SENTENCE_CONFIG, {"model_type": "SentenceTransformer"}, "run embed"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "token_classify"),
        ("config.json", {"auto_map": {"AutoModel": "own.Bert"}}, r"own\.Bert.*auto_map"),
        ("config.json", {"is_decoder": True}, "is_decoder=True"),
        (
            "adapter_config.json",
            {"auto_mapping": {"base_model_class": "MeanPooled", "parent_library": "__main__"}},
            r"__main__\.MeanPooled.*auto_mapping",
        ),
    ],
)
def test_declarations_that_cannot_be_followed(name, values, cause, engines, heads, tmp_path):
    folder = with_json(copy(heads[1][0], tmp_path / "adapter"), name, **values)
    with pytest.raises(AdapterError, match=cause):
        engines["score"].encode([PROMPT], None, request(folder))


@pytest.mark.parametrize("module", ["LogitScore", "Pooling"])
def test_a_cross_encoder_with_other_modules_is_refused(module, engines, heads, tmp_path):
    folder = with_json(
        copy(heads[1][0], tmp_path / "a"), SENTENCE_CONFIG, model_type="CrossEncoder"
    )
    kinds = ("Transformer", module)
    listed = [{"type": f"sentence_transformers.{kind}", "path": ""} for kind in kinds]
    Path(folder, "modules.json").write_text(json.dumps(listed))
    with pytest.raises(AdapterError, match=f"modules are Transformer, {module}"):
        engines["score"].encode([PROMPT], None, request(folder))


def load_as(kind, base=BERT):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    return auto.from_pretrained(base, num_labels=1, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("TokenClassification", {"task_type": "TOKEN_CLS"}, "TOKEN_CLS.*token_classify"),
        ("TokenClassification", {"modules_to_save": ["classifier"]}, "auto_mapping.*each token"),
        ("QuestionAnswering", {"task_type": "QUESTION_ANS"}, "question answering"),
        ("MultipleChoice", {"modules_to_save": ["classifier"]}, "run score"),
    ],
)
def test_an_adapter_for_another_kind_of_head_is_refused(kind, options, cause, engines, tmp_path):
    config = LoraConfig(target_modules=["query"], init_lora_weights=False, **options)
    folder = save_adapter(get_peft_model(load_as(kind), config), tmp_path)
    with pytest.raises(AdapterError, match=cause):
        engines["classify"].encode([PROMPT], None, request(folder))
    with LLM(BERT, "embed") as llm, pytest.raises(AdapterError, match=cause):
        llm.encode([PROMPT], None, request(folder))


def test_a_choice_is_scored_as_its_model_rates_it(engines, tmp_path):
    options = {"task_type": None, "target_modules": ["query"], "modules_to_save": ["classifier"]}
    model = adapted(load_as("MultipleChoice"), task="score", **options).eval()
    (output,) = engines["score"].encode([PROMPT], None, request(save_adapter(model, tmp_path)))
    assert_close(output.outputs.logits, logits_of(model, [TOKENS]))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("TokenClassification", "token_classify"),
        ("QuestionAnswering", "question answering"),
        ("MultipleChoice", "run score"),
    ],
)
def test_a_base_with_another_head_serves_only_adapters_that_replace_it(
    kind, cause, heads, tmp_path
):
    """The checkpoint has every tensor of a sequence classifier, as many public taggers do."""
    base = with_json(copy(BERT, tmp_path / "base"), architectures=[f"BertFor{kind}"])
    own, logits = heads[3]
    unsure = edit_config(copy(own, tmp_path / "unsure"), task_type=None)
    options = {"task_type": None, "target_modules": ["query"]}
    headless = make_adapter(BERT, tmp_path / "headless", task="classify", **options)
    requests = list(map(request, (None, unsure, headless, own)))
    with LLM(base, "classify") as llm:
        plain, tagger, no_head, output = llm.encode(
            [PROMPT] * 4, None, requests, return_exceptions=True
        )
    assert isinstance(plain, RequestError)
    assert cause in str(plain)
    assert cause in str(tagger)
    assert "classifier.weight" in str(no_head)
    assert_close(output.outputs.logits, logits)


def test_a_masked_language_models_head_is_named(tmp_path):
    model = adapted(load_as("MaskedLM"), task="embed", task_type=None, target_modules=["dense"])
    with LLM(BERT, "embed") as llm, pytest.raises(AdapterError, match="masked language model"):
        llm.encode([PROMPT], None, request(save_adapter(model, tmp_path)))


def test_the_pad_token_is_the_one_that_the_folder_records(tmp_path):
    base = with_json(copy(tiny_model("llama"), tmp_path / "base"), pad_token_id=None)
    model = train(base, tmp_path / "silent", task="score")
    at_eos = logits_of(model)
    model.config.pad_token_id = EOS
    before_eos = logits_of(model)
    assert (at_eos - before_eos).abs() > 1e-2

    def variant(name):
        return copy(tmp_path / "silent", tmp_path / name)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>")
    for name in ("tokenizer", "both"):
        tokenizer.save_pretrained(variant(name))
    with_json(tmp_path / "both", pad_token_id=1)
    with_json(variant("config"), pad_token_id=EOS)
    with_json(variant("settings"), "special_tokens_map.json", pad_token="</s>")
    expected = dict.fromkeys(("tokenizer", "config", "settings"), before_eos)
    expected |= {"silent": at_eos, "both": at_eos}
    with LLM(base, "score") as llm:
        outputs = llm.encode([PROMPT] * 5, None, [request(tmp_path / name) for name in expected])
    for output, logits in zip(outputs, expected.values(), strict=True):
        assert_close(output.outputs.logits, logits)


def test_modernberts_pooling_is_the_folders(tmp_path):
    base = tiny_model("modernbert", num_labels=3)
    model = train(base, tmp_path, task="classify")
    first_token = logits_of(model)
    model.config.classifier_pooling = "mean"
    model.config.save_pretrained(tmp_path)
    with LLM(base, "classify") as llm:
        (output,) = llm.encode([PROMPT], None, request(tmp_path))
    assert_close(output.outputs.logits, logits_of(model))
    assert (logits_of(model) - first_token).abs().max() > 1e-2


def config_only(family, folder, **fields):
    shutil.copy(Path(tiny_model(family), "config.json"), folder)
    return with_json(folder, **fields)


@pytest.mark.parametrize(
    ("family", "task", "auto_map"),
    [
        ("qwen2", "embed", {"AutoModel": "modeling_qwen.Qwen2Model"}),
        ("qwen2", "classify", {"AutoModel": "modeling_qwen.Qwen2Model"}),
        ("llama", "score", {"AutoModelForSequenceClassification": "own.LlamaForRewards"}),
        ("llama", "generate", {"AutoModelForCausalLM": "own.LoopedLlama"}),
        ("bert", "embed", {"AutoModel": "org/code--modeling.BertModel"}),
    ],
)
def test_a_model_that_brings_its_own_class_is_refused(family, task, auto_map, tmp_path):
    with pytest.raises(ConfigError, match="own model code"):
        LLM(config_only(family, tmp_path, auto_map=auto_map), task)


def test_a_shipped_copy_of_a_stock_causal_lm_only_warns(tmp_path, caplog):
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    base = config_only("phi3", tmp_path, auto_map=auto_map)
    with caplog.at_level(logging.WARNING, "raylora"):
        for task in ("generate", "embed", "classify", "score"):
            describe(base, TASKS[task])
    assert sum("Phi3ForCausalLM" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("kind", "remedy"), [("Sequence", "classify or score"), ("Token", "token_classify")]
)
def test_a_classifier_does_not_generate_through_its_tied_embedding(kind, remedy, tmp_path):
    with pytest.raises(ConfigError, match=remedy):
        LLM(
            config_only("qwen2", tmp_path, architectures=[f"Qwen2For{kind}Classification"]),
            "generate",
        )
