import random

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.support.sampling import (
    completion,
    feed,
    ids_of,
    processor_of,
    sentencepiece_processor,
    tiny_processor,
)
from tests.support.tiny import BOS, EOS, PAD

CODECS = pytest.mark.parametrize("make_codec", [tiny_processor, sentencepiece_processor])


def outcome(token_ids, processor=None, **params):
    params = {"max_tokens": len(token_ids), "vocab_size": 1000} | params
    output = feed(completion(processor=processor, **params), token_ids).output()
    return output.text, len(output.token_ids), output.finish_reason, output.stop_reason


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, ("abc", 4, "stop", None)),
        ({"max_tokens": 2}, ("ab", 2, "length", None)),
        ({"max_tokens": 4}, ("abc", 4, "stop", None)),
        ({"ignore_eos": True}, ("abcde", 6, "length", None)),
        ({"ignore_eos": True, "skip_special_tokens": False}, ("abc</s>de", 6, "length", None)),
        ({"skip_special_tokens": False}, ("abc", 4, "stop", None)),
        ({"stop_token_ids": [69]}, ("a", 2, "stop", 69)),
        ({"stop_token_ids": [69], "include_stop_str_in_output": True}, ("ab", 2, "stop", 69)),
        ({"stop": ["bc"]}, ("a", 3, "stop", "bc")),
        ({"stop": ["bc"], "max_tokens": 3}, ("a", 3, "stop", "bc")),
        ({"stop": ["bc"], "include_stop_str_in_output": True}, ("abc", 3, "stop", "bc")),
        ({"stop": ["c", "abc"]}, ("", 3, "stop", "abc")),
        ({"stop": ["a"], "min_tokens": 1}, ("abc", 4, "stop", None)),
        ({"stop": ["ab"], "min_tokens": 1}, ("", 2, "stop", "ab")),
        ({"stop": ["cd"], "ignore_eos": True}, ("ab", 5, "stop", "cd")),
        ({"detokenize": False}, ("", 4, "stop", None)),
    ],
)
def test_stops(params, expected):
    assert outcome([*ids_of("abc"), EOS, *ids_of("de")], **params) == expected


@CODECS
def test_stop_strings_cut_the_text_where_a_search_of_the_whole_would(make_codec):
    processor, rng = make_codec(), random.Random(0)
    alphabet = "ab ab é語🙂"
    for _ in range(300):
        text = "b" + "".join(rng.choices(alphabet, k=20))
        token_ids = ids_of(text, processor)
        text = " " + text if make_codec is sentencepiece_processor else text
        stops = ["".join(rng.choices(alphabet, k=rng.randint(1, 3))) for _ in range(2)]
        hits = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
        actual, count, _, reason = outcome(token_ids, processor, stop=stops)
        assert (actual, reason) == ((text[: min(hits)[1]], min(hits)[2]) if hits else (text, None))
        if hits:
            assert reason not in outcome([BOS, *token_ids[: count - 1]], processor)[0]


@CODECS
def test_a_character_cut_short_spoils_only_itself(make_codec):
    processor = make_codec()
    text, *_ = outcome(ids_of("語🙂🙂", processor)[:-1], processor)
    assert text.endswith("\ufffd") and text.strip(" \ufffd") == "語🙂"


def test_stray_bytes_before_a_stop_string_decode_as_they_do_at_the_end():
    rng, tokenizer = random.Random(0), tiny_processor().tokenizer
    high_bytes = [i for i in range(260) if tokenizer.decode_token(i) == "\ufffd"]
    for _ in range(50):
        noise = rng.choices(high_bytes, k=60)
        assert outcome([*noise, *ids_of("end!")], stop="end")[0] == tokenizer.decode(noise, True)


def test_a_stop_string_is_seen_in_a_token_that_opens_the_next_character():
    # In the byte-level alphabet, "Ã©" is the two bytes of "é".
    backend = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, ".Ã": 3, "©": 4}, []))
    backend.decoder = decoders.ByteLevel()
    processor = processor_of(backend)
    assert outcome([2, 3, 4, 2], processor, stop=".") == ("a", 2, "stop", ".")
    assert outcome([2, 3, 4, 2], processor, stop=".é") == ("a", 3, "stop", ".é")
    assert outcome([2, 3, 4, 2], processor, stop=".", min_tokens=2) == ("a.éa", 4, "length", None)


def test_sentencepiece_keeps_the_space_that_opens_the_output():
    processor = sentencepiece_processor()
    (word,) = ids_of("ab", processor)
    assert outcome([word, word], processor)[0] == " ab ab"
    assert processor.decode_token(word) == " ab"


def test_ids_that_only_pad_the_embedding_table_have_no_text():
    assert outcome([68, 900, PAD, 69])[0] == "ab"


def test_spaces_between_special_tokens():
    # With no decoder, tokens are joined by spaces.
    processor = processor_of(Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a")))
    shown = {"skip_special_tokens": False}
    assert outcome([2, 0, 0], processor, **shown)[0] == " a <s> <s>"
    assert (
        outcome([2, 0, 0], processor, **shown, spaces_between_special_tokens=False)[0]
        == " a <s><s>"
    )
