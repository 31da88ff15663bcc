"""token_classify gives each token what transformers and PEFT give it."""

import asyncio
import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from raylora import LLM, AdapterError, AsyncLLM, PoolingParams, RequestError
from raylora.cli.main import main
from tests.support.adapter_files import copy, edit_config, request
from tests.support.in_process import engines, read_jsonl, write_jsonl  # noqa: F401
from tests.support.taggers import TAGS, load_tagger, save_tagger, token_logits, train_tagger
from tests.support.tiny import make_adapter, tiny_model
from tests.support.verifying import edit_json, verify

TASK = "token_classify"
TEXTS = ["Zoë met Bob.", "é", "A longer text, to be packed between the others."]
COLUMNS = ("token_labels", "token_probs", "token_offsets")


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tagger("bert", tmp_path_factory.mktemp("tagger") / "base")


@pytest.fixture(scope="module")
def root(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    train_tagger(base, folder / "five", 5)
    edit_json(folder / "five/config.json", id2label=dict(enumerate("abcde")))
    return folder


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base) as engine:
        yield engine


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "modernbert", "qwen3", "gemma2", "gpt2"]
)
def test_heads_of_each_size_mix_with_base_rows(family, tmp_path):
    base = save_tagger(family, tmp_path / "base")
    models = {
        None: load_tagger(base),
        tmp_path / "five": train_tagger(base, tmp_path / "five", 5, use_dora=True),
        tmp_path / "three": train_tagger(base, tmp_path / "three", 3, seed=1),
        # It runs the base's head.
        tmp_path / "headless": train_tagger(base, tmp_path / "headless", 3, 2, task_type=None),
    }
    rows = [(text, folder) for text in TEXTS for folder in models]
    with LLM(base, TASK) as llm:
        outputs = llm.encode([text for text, _ in rows], None, [request(f) for _, f in rows])
    tokenizer = AutoTokenizer.from_pretrained(base)
    for (text, folder), output in zip(rows, outputs, strict=True):
        encoded, result = tokenizer(text, return_offsets_mapping=True), output.outputs
        logits, plain = (token_logits(models[f], encoded.input_ids) for f in (folder, None))
        assert_close(result.logits, logits)
        assert_close(result.data, logits.softmax(1))
        assert folder is None or (logits[:, :3] - plain).abs().max() > 1e-2
        names = TAGS if logits.shape[1] == 3 else [f"LABEL_{index}" for index in range(5)]
        assert result.token_labels == [names[index] for index in logits.argmax(1)]
        assert result.token_offsets == encoded.offset_mapping


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("repeats", [1, 200, 5000], ids=["short", "long", "not tokenised whole"])
def test_a_truncated_texts_offsets_are_into_the_whole_text(llm, base, side, repeats):
    text = TEXTS[0] * repeats
    (output,) = llm.encode(text, tokenization_kwargs={"max_length": 9, "truncation_side": side})
    tokenizer = AutoTokenizer.from_pretrained(base, truncation_side=side)
    expected = tokenizer(text, truncation=True, max_length=9, return_offsets_mapping=True)
    assert output.prompt_token_ids == expected.input_ids
    assert output.outputs.token_offsets == expected.offset_mapping
    assert len(output.outputs.token_labels) == 9


def test_only_one_text_has_offsets(llm):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    options = {"add_special_tokens": True}
    for output in llm.encode([[0, 40, 2], ("a", "b"), chat], tokenization_kwargs=options):
        assert output.outputs.token_offsets is None
        assert len(output.outputs.token_labels) == len(output.prompt_token_ids)


def test_vllms_spelling_and_parameters(llm, base):
    (raw,) = llm.encode("Hi", PoolingParams(use_activation=False), pooling_task=TASK)
    assert_close(raw.outputs.data, token_logits(load_tagger(base), raw.prompt_token_ids))
    with pytest.raises(RequestError, match="dimensions applies to embed"):
        llm.encode("Hi", PoolingParams(dimensions=2))
    with pytest.raises(RequestError, match=r"'token_classify', so call encode.*; to classify"):
        llm.classify("Hi")

    async def encode(engine, pooling_task):
        return await anext(engine.encode("Hi", None, "0", pooling_task=pooling_task))

    with AsyncLLM(base, TASK) as engine:
        assert_close(asyncio.run(encode(engine, TASK)).outputs.logits, raw.outputs.data)
    with AsyncLLM(base, "embed") as engine, pytest.raises(RequestError, match="task_type='token"):
        asyncio.run(encode(engine, TASK))


def test_a_sequence_classifiers_head_labels_no_tokens(llm, root, tmp_path):
    """BERT's two heads have the same name and shape."""
    base = tiny_model("bert", num_labels=3)
    declared = make_adapter(base, tmp_path / "declared", task="classify")
    silent = edit_config(copy(declared, tmp_path / "silent"), task_type=None)
    with pytest.raises(AdapterError, match=r"SEQ_CLS.*labels a whole text.*task classify"):
        llm.encode("Hi", None, request(declared))
    requests = [None, request(silent), request(root / "five")]
    with LLM(base, TASK) as engine:
        *errors, tagged = engine.encode(["Hi"] * 3, None, requests, return_exceptions=True)
    assert all("labels a whole text" in str(error) for error in errors)
    assert tagged.outputs.data.shape == (4, 5)

    unnamed = copy(base, tmp_path / "unnamed")
    edit_json(unnamed / "config.json", architectures=None)
    with LLM(unnamed, TASK) as engine:
        plain, unsure = engine.encode(["Hi"] * 2, None, requests[:2], return_exceptions=True)
    assert "no trained 'classifier' head" in str(plain)
    assert '"task_type": "TOKEN_CLS"' in str(unsure)


def read_back(path):
    """The rows of an output file, with lists as lists."""
    if path.endswith(".jsonl"):
        return read_jsonl(path)
    if path.endswith(".csv"):
        rows = list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))
    elif path.endswith(".xlsx"):
        names, *cells = openpyxl.load_workbook(path).active.values
        rows = [dict(zip(names, row, strict=True)) for row in cells]
    else:
        return pq.read_table(path).to_pylist()
    return [{name: json.loads(row[name] or "null") for name in COLUMNS} for row in rows]


@pytest.mark.parametrize("output", ["out", "out.jsonl", "out.csv", "out.xlsx"])
def test_run_writes_the_columns_and_retries_a_failed_row(output, llm, base, root, engines):  # noqa: F811
    adapters = copy(root, "adapters")
    rows = [{"model": name, "prompt": TEXTS[0]} for name in ("five", None, "late")]
    write_jsonl("in.jsonl", [*rows, {"model": "five", "tokenized_prompt": [0, 40, 2]}])
    words = ["run", "in.jsonl", output, "--model", base, "--adapters", "adapters", "--task", TASK]
    main(words)
    assert sum(row["token_labels"] is None for row in read_back(output)) == 1
    copy(adapters / "five", adapters / "late")
    assert main([*words, "--retry-failed"]) == 0
    assert engines[-1].prompt_tokens == len(TEXTS[0].encode()) + 2

    results = read_back(output)
    assert len(results) == 4
    assert sum(row["token_offsets"] is None for row in results) == 1
    for name, count in (("five", 2), (None, 1)):
        expected = llm.encode(TEXTS[0], None, request(name and root / name))[0].outputs
        same = [row for row in results if row["token_labels"] == expected.token_labels]
        assert len(same) == count
        assert_close(same[0]["token_probs"], expected.data)
        assert list(map(tuple, same[0]["token_offsets"])) == expected.token_offsets


def test_check_and_verify(base, root, capsys):
    assert main(["check", str(root), "--model", base, "--task", TASK, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["features"] == ["5-label head", "label names"]

    root = copy(root, root.with_name("verified"))
    train_tagger(base, root / "three", 3)
    cut = {"tokenization_kwargs": {"max_length": 6, "truncation_side": "left"}}
    prompts = [{"prompt": TEXTS[0]}, {"prompt": TEXTS[2], **cut}, {"tokenized_prompt": [0, 9, 2]}]
    rows = [{"model": name, **prompt} for name in ("five", "three", None) for prompt in prompts]
    status, found = verify(root, base, rows, "--task", TASK)
    assert status == 0, found
    assert found["three"]["distance_from_base"] > 1e-2
