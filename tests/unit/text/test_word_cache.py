"""Texts tokenised word by word get the tokens that the tokenizer gives them whole."""

import random
import string

import pytest
from transformers import AddedToken, BertTokenizer

from raylora.text import word_cache
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer

LETTERS = [*string.ascii_letters, *"éσςΣ中文"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "##ing", *LETTERS, *".,[]<>"]
VOCABULARY += [f"##{letter}" for letter in LETTERS]
PIECES = [
    *" " * 12,
    *"\t\n\u00a0\u3000\u200b\0\u0301İΣé中文😀.,a",
    "The",
    "sing",
    "x" * 40,
    "y" * 101,
]
PIECES += ["[SEP]", "[MASK]", "<own>", "<OWN>", "word", "a b"]


def bert(*added, **options):
    tokenizer = BertTokenizer({token: i for i, token in enumerate(VOCABULARY)}, **options)
    tokenizer.add_tokens(list(added))
    return Tokenizer(tokenizer)


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(1, 20))) for _ in range(count)]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("added", "options", "by_words"),
    [
        ((), {}, True),
        ((), {"do_lower_case": False, "split_special_tokens": True}, True),
        (
            (AddedToken("<own>", lstrip=True, rstrip=True), AddedToken("word", single_word=True)),
            {},
            True,
        ),
        (("a b",), {}, False),
    ],
)
def test_tokens_are_the_tokenizers_own(added, options, by_words, special, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 300)
    tokenizer, given = bert(*added, **options), texts(600)
    assert (word_cache.WordCache.of(tokenizer.backend) is not None) == by_words
    for start in range(0, len(given), 50):
        batch = given[start : start + 50]
        rows = tokenizer.encode_each([(text, None) for text in batch], special, False)
        for text, tokens in zip(batch, rows, strict=True):
            whole = tokenizer.backend.encode(text, add_special_tokens=special)
            assert tokens.ids == whole.ids, ascii(text)
            assert tokenizer.added_mask(tokens, special) == whole.special_tokens_mask


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_is_cut_as_transformers_cuts_it(side):
    tokenizer, given = bert(truncation_side=side), texts(50)
    encode = PromptEncoder(PromptProcessor(tokenizer, None, []), None, 8, True, 999, True, False)
    encoded = [each.token_ids for each in encode.each(given)]
    assert encoded == tokenizer.hf(given, truncation=True, max_length=8).input_ids
