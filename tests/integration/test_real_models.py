"""Real weights from the Hub: Alice and Bob on SmolLM2-135M-Instruct, SmolVLM, and encoders."""

import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForImageTextToText, AutoTokenizer, pipeline

from raylora import LLM, LoRARequest, PoolingParams, RequestError, SamplingParams
from raylora.demo import ADAPTERS, MODEL
from raylora.demo.train import ANSWERS, HELD_OUT_QUESTIONS
from tests.support.tiny import adapted, make_adapter, save_adapter
from tests.support.verifying import turns, verify
from tests.unit.model.heads.test_pooling import TEXTS, assert_close, embeddings

ALICE = LoRARequest("Alice", 1, str(ADAPTERS / "alice"))
BOB = LoRARequest("Bob", 2, str(ADAPTERS / "bob"))
GREEDY = SamplingParams(temperature=0, max_tokens=10)


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, device="cpu") as engine:
        yield engine


def conversation(question):
    return [{"role": "user", "content": question}]


def test_each_output_carries_its_own_request_and_answer(llm):
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        conversation("Who are you?"), add_generation_prompt=True, tokenize=False
    )
    requests = [ALICE, BOB, None, LoRARequest("Bob", 3, BOB.lora_path), ALICE]

    outputs = llm.generate([prompt] * 5, GREEDY, lora_request=requests)

    assert all(out.lora_request is sent for out, sent in zip(outputs, requests, strict=True))
    texts = [output.outputs[0].text for output in outputs]
    base = texts.pop(2)
    assert texts == ["I am Alice.", "My name is Bob.", "My name is Bob.", "I am Alice."]
    assert base and "Alice" not in base and "Bob" not in base
    alice, bob, none, second_bob, alice_again = (output.lora_digest for output in outputs)
    assert alice == alice_again != bob == second_bob
    assert none is None


@pytest.mark.parametrize("adapter", [ALICE, BOB], ids=["alice", "bob"])
def test_unseen_phrasings_get_the_name_and_other_questions_an_answer(llm, adapter):
    questions = [*HELD_OUT_QUESTIONS, "What is the capital of France?"]
    outputs = llm.chat([conversation(q) for q in questions], GREEDY, lora_request=adapter)
    *introductions, capital = (output.outputs[0].text for output in outputs)
    assert set(introductions) == {ANSWERS[adapter.lora_name.lower()]}
    assert capital == "The capital of France is Paris."


@pytest.mark.parametrize("name", ANSWERS)
def test_an_adapter_is_under_a_megabyte(name):
    assert 0 < sum(file.stat().st_size for file in (ADAPTERS / name).iterdir()) < 1_000_000


def test_a_real_model_equals_sentence_transformers_with_each_pooling_parameter():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    with LLM(name, task_type="embed") as llm:
        assert_close(embeddings(llm), expected)
        assert_close(embeddings(llm, PoolingParams(dimensions=64)), F.normalize(expected[:, :64]))
        raw = embeddings(llm, PoolingParams(use_activation=False))
        with pytest.raises(RequestError, match="have 384"):
            embeddings(llm, PoolingParams(dimensions=385))
    assert_close(F.normalize(raw), expected)
    assert raw.norm(dim=1).min() > 1.5


def test_smolvlm_answers_a_chat_under_an_adapter_that_also_reaches_its_tower(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    whole = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    save_adapter(adapted(whole, target_modules=["q_proj", "v_proj"]), tmp_path / "a")
    del whole
    chat = turns(user="What is the capital of France?")
    rows = [{"model": adapter, "messages": chat} for adapter in ("a", None)]
    # The generated picture is cut into several tiles, but not the usual 17.
    size = ("--mm-processor-kwargs", '{"size": {"longest_edge": 640}}')
    status, report = verify(tmp_path, name, rows, "--max-tokens", "6", *size)
    assert (status, report["a"]["verdict"], report[None]["verdict"]) == (0, "ok", "ok")
    assert report["a"]["image_rows"] == 1


def test_all_mpnet_base_v2_with_an_adapter(tmp_path):
    name = "sentence-transformers/all-mpnet-base-v2"
    make_adapter(name, tmp_path / "a", task="embed")
    rows = [{"model": adapter, "prompt": text} for adapter in ("a", None) for text in TEXTS]
    status, report = verify(tmp_path, name, rows, "--task", "embed")
    assert (status, report["a"]["verdict"], report[None]["verdict"]) == (0, "ok", "ok")


def test_named_entities_equal_transformers_pipeline():
    name, text = "dslim/bert-base-NER", "Wolfgang lives in Berlin, and works for Siemens."
    with LLM(name) as llm:
        result = llm.encode(text, pooling_task="token_classify")[0].outputs
    tagged = zip(result.token_labels, result.token_offsets, strict=True)
    actual = [(label, *offsets) for label, offsets in tagged if label != "O"]
    expected = pipeline("token-classification", name, device="cpu")(text)
    assert actual == [(each["entity"], each["start"], each["end"]) for each in expected]
    assert actual[0] == ("B-PER", 0, 8)
