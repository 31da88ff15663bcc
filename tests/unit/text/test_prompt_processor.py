import copy
import gc
import itertools
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizer

from raylora.errors import AdapterError, ConfigError, RequestError
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer
from tests.support.sampling import (
    completion,
    ids_of,
    processor_of,
    sentencepiece_processor,
    tiny_processor,
)
from tests.support.tiny import BOS, EOS, tiny_model

HELLO = [{"role": "user", "content": "hi"}]


def encode(prompt, kwargs=None, processor=None, **settings):
    defaults = {"max_len": 100, "truncate": False, "vocab_size": 260, "pair_types": False}
    return PromptEncoder(processor or tiny_processor(), kwargs, **defaults | settings)(prompt)


def chat(messages=HELLO, processor=None, **options):
    return encode({"messages": messages, "chat_template_kwargs": options}, processor=processor)


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_model())


def test_every_kind_of_prompt_has_one_bos(tokenizer):
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    text, token_ids, _ = chat()
    assert token_ids == expected and token_ids.count(BOS) == 1
    assert encode(text).token_ids == expected
    assert encode({"messages": HELLO}, {"add_special_tokens": True}).token_ids == expected
    assert encode("hi").token_ids == [BOS, *ids_of("hi")]
    assert encode("hi", {"add_special_tokens": False}).token_ids == ids_of("hi")
    assert (
        encode("<s>ab", processor=sentencepiece_processor(), vocab_size=300).token_ids.count(BOS)
        == 1
    )
    assert encode({"prompt_token_ids": np.array([BOS, BOS, 5.0])}).token_ids == [BOS, BOS, 5]


def test_messages_as_arrow_and_numpy_deliver_them():
    template = (
        "{% for m in messages %}{{ m.keys() | sort | join('+') }}={{ m.content }};{% endfor %}"
    )
    turns = [{"role": "user", "content": "a"}, {"role": "user", "content": "b", "name": "Al"}]
    (delivered,) = pa.array([turns]).to_numpy(zero_copy_only=False)
    for messages in (delivered, json.dumps(turns)):
        assert chat(messages, chat_template=template).text == "content+role=a;content+name+role=b;"
    parts = np.array([{"type": "text", "text": "a", "image_url": None}, {"text": "b"}])
    assert "] a\nb<" in chat([{"role": "user", "content": parts}]).text


def test_chat_options():
    assert chat(add_generation_prompt=False).text == "<s>[user] hi</s>"
    assert encode({"messages": HELLO}, generating=False).text == "<s>[user] hi</s>"
    assert chat(continue_final_message=True).text == "<s>[user] hi"
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"arguments": '{"x": 1}'}}],
    }
    template = "{{ mood }}{{ tools[0].name }}{{ messages[0].tool_calls[0].function | tojson }}"
    text = chat([call], chat_template=template, mood="m", tools=[{"name": "t"}]).text
    assert text == 'mt{"arguments": {"x": 1}}'


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "not null"),
        (float("nan"), "not null"),
        ("", "is empty"),
        (b"hi", "must be text"),
        ("a\ud83d", "character 1 is the lone surrogate"),
        ("a" * 100, "101 tokens and the limit is 100"),
        (("a", None), "text_2 must be text"),
        ({"prompt": None}, "is null"),
        ({"promt": "a"}, "did you mean 'prompt'"),
        ({"prompt_token_ids": []}, "is empty"),
        ({"prompt_token_ids": [5] * 101}, "101 tokens and the limit is 100"),
        ({"prompt_token_ids": [5, 260]}, "260, outside this row's vocabulary of 260"),
        ({"prompt_token_ids": [5, -1]}, r"\[1\] must be at least 0"),
        ({"prompt_token_ids": [5, None]}, "whole number"),
        ({"prompt_token_ids": [True]}, "whole number"),
        ({"prompt_token_ids": [5], "token_type_ids": [0, 0]}, "2 token_type_ids for 1"),
        ({"prompt_token_ids": [5], "token_type_ids": [1]}, "no token types"),
        ({"messages": []}, "is empty"),
        ({"messages": "hi"}, "must be a list"),
        ({"messages": ["hi"]}, r"messages\[0\] must be a mapping"),
        ({"messages": [{"from": "human", "value": "hi"}]}, "has no 'role'"),
        ({"messages": [{"role": "user", "content": None}]}, "has no 'content'"),
        ({"messages": [{"role": "user", "content": 5}]}, "content must be text"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": HELLO, "chat_template_kwargs": {"tokenize": True}}, "cannot set"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{% if"}},
            "template failed",
        ),
    ],
    ids=lambda value: None if not isinstance(value, str) else ascii(value[:20]),
)
def test_a_bad_prompt_names_its_cause(prompt, message):
    with pytest.raises(RequestError, match=message):
        encode(prompt)


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_truncation_and_token_types_equal_transformers(family):
    reference, processor = AutoTokenizer.from_pretrained(tiny_model(family)), tiny_processor(family)
    pool = partial(encode, processor=processor, generating=False, pair_types=True)
    texts = ["ab", "cdefg", "hi</s>jkl", "mnopqrstuvwxyz"]
    for side, limit, first, second in itertools.product(
        ("left", "right"), (8, 9, 13), texts, [None, *texts]
    ):
        reference.truncation_side = side
        expected = reference(first, second, truncation=True, max_length=limit)
        prompt = (first, second) if second else first
        options = {"max_length": limit, "truncation_side": side}
        _, token_ids, types = pool(prompt, options)
        assert token_ids == expected["input_ids"]
        assert types == (expected.get("token_type_ids") if second else None)
    long_pair = "abc" * 700, "de"
    expected = reference(*long_pair, truncation=True, max_length=2000)
    _, token_ids, types = pool(long_pair, {"truncation_side": side}, max_len=2000, truncate=True)
    assert (token_ids, types) == (expected["input_ids"], expected.get("token_type_ids"))
    for strategy in ("only_first", "only_second"):
        expected = reference("abcdef", "ghijkl", truncation=strategy, max_length=12)["input_ids"]
        assert pool(("abcdef", "ghijkl"), {"truncation": strategy}, max_len=12)[1] == expected


def test_truncation_keeps_the_special_tokens():
    last = {"truncate_prompt_tokens": 3}
    assert encode("abcde", last)[1] == encode("<s>abcde", last)[1] == [BOS, *ids_of("de")]
    assert encode("abcde", last, generating=False)[1] == [BOS, *ids_of("ab")]
    assert encode("abcde", {"truncate_prompt_tokens": -1}, max_len=2)[1] == [BOS, *ids_of("e")]
    assert encode({"messages": HELLO}, last)[1] == [BOS, *ids_of("] ")]
    assert encode({"prompt_token_ids": [5, 6, 7, 8]}, last)[1] == [6, 7, 8]
    closed = {"prompt_token_ids": [BOS, 6, 7, EOS]}
    bert = tiny_processor("bert")
    assert encode(closed, None, bert, truncate=True, max_len=3, generating=False)[1] == [
        BOS,
        6,
        EOS,
    ]


def test_a_prompt_to_continue_is_cut_at_its_start():
    ids, cut = {"prompt_token_ids": list(range(100, 110))}, {"truncation": True, "max_length": 4}
    assert encode(ids, cut).token_ids == [106, 107, 108, 109]
    assert encode(ids, {"truncation": True}, max_len=4).token_ids == [106, 107, 108, 109]
    assert encode(ids, cut | {"truncation_side": "right"}).token_ids == [100, 101, 102, 103]
    assert encode(ids, cut, generating=False).token_ids == [100, 101, 102, 103]
    assert encode("abcde", cut).token_ids == [BOS, *ids_of("cde")]
    long_chat = {"messages": [{"role": "user", "content": "a" * 200 + "why?"}]}
    assert encode(long_chat, {"max_length": 18}).token_ids == ids_of("<s>why?</s>[assistant] ")


def test_a_prompt_to_continue_gets_no_closing_eos(tokenizer, tmp_path):
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    processor = tiny_processor().for_adapter(saved(tokenizer, tmp_path))
    assert encode("hi", None, processor, generating=False).token_ids == [BOS, *ids_of("hi"), EOS]
    assert encode("hi", None, processor).token_ids == [BOS, *ids_of("hi")]
    assert encode("hi</s>", None, processor).token_ids == [BOS, *ids_of("hi"), EOS]
    assert encode("<s>abc", {"max_length": 3}, processor).token_ids == [BOS, *ids_of("bc")]


def test_a_field_that_is_not_read_is_named(caplog):
    processor = PromptProcessor.load(tiny_model(), None, False, [EOS])
    assert encode({"prompt_token_ids": [5], "prompt": "a"}, None, processor) == ("a", [5], None)
    assert encode({"prompt_token_ids": [5], "messages": HELLO}, None, processor)[1] == [5]
    encode({"prompt": "a", "chat_template_kwargs": {"mood": 1}}, None, processor)
    ignored = [message.rpartition("; ")[2] for message in caplog.messages]
    assert ignored == ["'messages' is ignored", "'chat_template_kwargs' is ignored"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_very_long_text_is_cut_to_the_tokens_that_the_whole_would_give(side):
    words = np.random.default_rng(0).choice(["ab", "a", "b", "é", "abab"], 40_000)
    text, options = " ".join(words), {"max_length": 64, "truncation_side": side}
    for processor in (sentencepiece_processor(), tiny_processor("bert")):
        reference = copy.deepcopy(processor.tokenizer.hf)
        reference.truncation_side = side
        for prompt in (text, (text, "ab"), ("ab", text)):
            texts = [prompt] if isinstance(prompt, str) else prompt
            expected = reference(*texts, truncation=True, max_length=64)["input_ids"]
            assert (
                encode(prompt, options, processor, vocab_size=300, generating=False)[1] == expected
            )
    whole = ids_of(f"[user] {text}</s>[assistant] ")
    encoded = encode({"messages": [{"role": "user", "content": text}]}, options)
    assert encoded.token_ids == [BOS, *(whole[-63:] if side == "left" else whole[:63])]


def test_a_very_long_text_of_few_tokens_is_read_up_to_a_limit():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    processor = processor_of(backend)
    assert encode("a" + " " * 999_998 + "a", None, processor).token_ids == [2, 2]
    with pytest.raises(RequestError, match="the limit is 1,000,000 characters"):
        encode("a" + " " * 999_999 + "a", {"truncation": True}, processor)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"truncation": False}, "6 tokens and the limit is 4"),
        ({"max_length": 1}, "would leave no text"),
        ({"truncate": True}, "did you mean"),
        ({"truncation": "left"}, "unknown truncation"),
        ({"truncation_side": "top"}, "unknown truncation_side"),
        ({"truncate_prompt_tokens": 0}, "-1 or at least 1"),
    ],
)
def test_bad_tokenization_kwargs(kwargs, message):
    with pytest.raises(RequestError, match=message):
        encode("abcde", kwargs, truncate=True, max_len=4)


def test_padding_and_truncation_saved_in_a_tokenizer_do_not_leak(tokenizer, tmp_path):
    tokenizer.backend_tokenizer.enable_padding(length=9)
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.save_pretrained(tmp_path)
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert encode(
        "hello", processor=PromptProcessor.load(str(tmp_path), None, False, [])
    ) == encode("hello")


def test_threads_with_different_limits_do_not_disturb_each_other():
    limits = list(range(2, 50)) * 4
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda limit: encode("a" * 2500, {"max_length": limit}), limits)
    assert [len(result.token_ids) for result in results] == limits


def test_byte_fallback_tokens_know_their_bytes():
    tokenizer = sentencepiece_processor().tokenizer
    ids = tokenizer.encode("😀", None, False).ids[-4:]
    assert b"".join(map(tokenizer.partial_bytes, ids)) == "😀".encode()


def test_a_tokenizer_written_in_python():
    class Letters(PreTrainedTokenizer):
        vocab_size = 128

        def get_vocab(self):
            return {chr(code): code for code in range(128)}

        def _tokenize(self, text):
            return list(text)

        _convert_token_to_id = staticmethod(ord)
        _convert_id_to_token = staticmethod(chr)
        convert_tokens_to_string = staticmethod("".join)

    processor = PromptProcessor(Tokenizer(Letters()), None, [])
    assert encode("hello", {"max_length": 2}, processor).token_ids == [108, 111]
    assert processor.tokenizer.decode([104, 500, 105], True) == "hi"


def test_a_model_with_no_tokenizer_serves_token_ids(tmp_path):
    shutil.copy(Path(tiny_model()) / "config.json", tmp_path)
    processor = PromptProcessor.load(str(tmp_path), None, False, [EOS])
    assert encode({"prompt_token_ids": [5]}, processor=processor) == (None, [5], None)
    assert processor.decode_token(5) == ""
    with pytest.raises(RequestError, match="needs a tokenizer"):
        encode("hi", processor=processor)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot load the tokenizer"):
        PromptProcessor.load(str(tmp_path), None, False, [EOS])


def test_an_adapter_that_changes_nothing_shares_the_bases_codec(tokenizer, tmp_path):
    base, files = tiny_processor(), saved(tokenizer, tmp_path)
    assert base.for_adapter({"modules.json": b"[]"}) is base
    assert base.for_adapter(files | {"generation_config.json": b'{"eos_token_id": 2}'}) is base
    for name in files:
        assert base.for_adapter({name: files[name]}) is base


OWN = "Q: {{ messages[0].content }}{{ eos_token }}"


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": OWN},
        {"chat_template.json": {"chat_template": OWN}},
        {"tokenizer_config.json": {"chat_template": OWN}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": OWN}]}},
        {"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": OWN},
    ],
)
def test_a_template_alone_is_used_for_its_adapter_only(files):
    texts = {name: each if each is OWN else json.dumps(each) for name, each in files.items()}
    processor = tiny_processor().for_adapter({name: text.encode() for name, text in texts.items()})
    assert chat(processor=processor).token_ids == [*ids_of("Q: hi"), EOS]
    assert processor.tokenizer is tiny_processor().tokenizer
    assert chat().text.startswith("<s>[user]")


def test_added_tokens_and_eos_are_the_adapters_own(tokenizer, tmp_path):
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    files = saved(tokenizer, tmp_path)
    legacy = {
        "added_tokens.json": b'{"<end>": 260}',
        "special_tokens_map.json": b'{"eos_token": "<end>"}',
    }
    for processor in map(tiny_processor().for_adapter, (files, legacy)):
        assert encode("a<end>", processor=processor, vocab_size=261).token_ids == [BOS, 68, 260]
        assert processor.eos_token_ids == {EOS, 260} and processor.decode_token(260) == "<end>"
        with pytest.raises(RequestError, match="'<end>' was added to the tokenizer, but no embed"):
            encode("a<end>", processor=processor)
    assert tiny_processor().eos_token_ids == {EOS} and 260 not in encode("a<end>").token_ids

    processor = tiny_processor().for_adapter(files)
    copy = tiny_processor().for_adapter({n: bytes(bytearray(b)) for n, b in files.items()})
    assert copy.tokenizer is processor.tokenizer
    other = tiny_processor().for_adapter(
        files | {"generation_config.json": b'{"eos_token_id": [7, 8]}'}
    )
    assert other.eos_token_ids == {7, 8, 260} and other.tokenizer is processor.tokenizer


def test_an_adapters_tokenizer_is_kept_by_nothing_but_its_processor():
    processor = tiny_processor().for_adapter({"added_tokens.json": b'{"<own>": 260}'})
    completion(processor=processor, structured_outputs={"regex": "a"})
    tokenizer = weakref.ref(processor.tokenizer)
    del processor
    gc.collect()
    assert tokenizer() is None


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": b"version https://git-lfs.github.com/spec/v1"},
        {"tokenizer_config.json": b"[]"},
        {"tokenizer.model": b"x", "tokenizer_config.json": b'{"auto_map": {}}'},
        {"chat_template.jinja": b"\xff"},
        {"chat_template.jinja": b""},
        {"generation_config.json": b'{"eos_token_id": "</s>"}'},
    ],
)
def test_unusable_tokenizer_files_fail_the_adapter(files):
    with pytest.raises(AdapterError, match=r"the adapter's|must hold a JSON object"):
        tiny_processor().for_adapter(files)


def test_an_adapter_folder_cannot_run_code(tokenizer, tmp_path):
    marker = tmp_path / "ran"
    files = saved(tokenizer, tmp_path)
    config = json.loads(files["tokenizer_config.json"])
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    files["tokenizer_config.json"] = json.dumps(config).encode()
    files["own.py"] = f"open({str(marker)!r}, 'w')".encode()
    files["chat_template.jinja"] = b"{{ messages.__class__.__mro__ }}"
    processor = tiny_processor().for_adapter(files)
    assert encode("hi", processor=processor) == encode("hi") and not marker.exists()
    with pytest.raises(RequestError, match="SecurityError"):
        chat(processor=processor)
