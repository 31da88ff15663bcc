import json
import math
import re
from importlib.metadata import version

import pytest

from raylora.errors import RequestError
from raylora.text import grammar
from tests.support.sampling import (
    completion,
    ids_of,
    run_to_end,
    sentencepiece_processor,
    tiny_processor,
)
from tests.support.tiny import EOS, UNK

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "pet": {"$ref": "#/$defs/Pet"}},
    "required": ["name", "pet"],
    "additionalProperties": False,
    "$defs": {"Pet": {"enum": ["cat", 3, None]}},
}


def outputs(constraint, count=8, width=260, **params):
    samples = [completion(i, structured_outputs=constraint, **params) for i in range(count)]
    return run_to_end(samples, width)


def test_json_follows_its_schema():
    for output in outputs({"json": PERSON}, max_tokens=500):
        person = json.loads(output.text)
        assert person.keys() == {"name", "pet"} and output.finish_reason == "stop"
        assert len(person["name"]) <= 4 and person["pet"] in ("cat", 3, None)


def test_json_object_and_whitespace():
    (quote,), (brace,), (space,) = ids_of('"'), ids_of("}"), ids_of(" ")
    for output in outputs({"json_object": True}, logit_bias={quote: 6, brace: 6}):
        assert isinstance(json.loads(output.text), dict)
    fond_of_blanks = {"count": 1, "logit_bias": {space: 100, brace: 50}}
    (blank,) = outputs({"json_object": True}, **fond_of_blanks)
    if version("llguidance").startswith("1.7."):  # It repeats the pattern, so there is no bound.
        assert blank.finish_reason == "length"
    else:
        assert blank.text == "{" + " " * 40 + "}"
    compact = {"json_object": True, "disable_any_whitespace": True}
    assert outputs(compact, **fond_of_blanks)[0].text == "{}"


def test_choices_are_literal_and_may_be_prefixes_of_each_other():
    choices = ["a.b", "(é|/\\", "語\n🙂", "x", "xy", ""]
    assert {output.text for output in outputs({"choice": choices}, count=80)} == set(choices)


def test_rows_with_different_tokenizers_and_no_grammar_share_a_step():
    pattern = r"(ab ){2}é\d{2,4}"
    samples = [
        completion(
            index, processor=processor, vocab_size=size, structured_outputs={"regex": pattern}
        )
        for index in range(4)
        for processor, size in ((tiny_processor(), 260), (sentencepiece_processor(), 300))
    ]
    *constrained, free = run_to_end([*samples, completion(max_tokens=9, ignore_eos=True)], 300)
    assert all(re.fullmatch(pattern, output.text, re.ASCII) for output in constrained)
    assert len(free.token_ids) == 9 and not free.text.startswith("a")


@pytest.mark.parametrize(
    ("regex", "params", "text", "reason"),
    [
        ("a+", {}, "a", "stop"),
        ("a+", {"min_tokens": 3}, "aaa", "stop"),
        ("a+", {"ignore_eos": True}, "aaaaa", "length"),
        ("a{1,2}", {"ignore_eos": True}, "aa", "stop"),
        ("a{1,2}", {"min_tokens": 4}, "aa", "stop"),
        ("", {"min_tokens": 4, "ignore_eos": True}, "", "stop"),
        ("a{5}", {}, "aaaaa", "stop"),
        ("a{6}", {}, "aaaaa", "length"),
        ("abc", {"stop_token_ids": [69]}, "abc", "stop"),
        ("abc", {"stop_token_ids": [69], "min_tokens": 3}, "abc", "stop"),
        ("abc", {"stop": "c"}, "ab", "stop"),
    ],
)
def test_the_grammar_decides_where_parameters_would_leave_no_token(regex, params, text, reason):
    (output,) = outputs({"regex": regex}, 1, max_tokens=5, logit_bias={EOS: 100}, **params)
    assert (output.text, output.finish_reason) == (text, reason)


def test_a_stop_token_ends_only_a_complete_output():
    (quote,) = ids_of('"')
    for output in outputs({"json": PERSON}, max_tokens=500, stop_token_ids=[quote]):
        assert json.loads(output.text).keys() == {"name", "pet"}
    (output,) = outputs({"regex": "a{2,}"}, 1, stop_token_ids=[UNK], logit_bias={UNK: 100})
    assert (output.text, output.stop_reason) == ("aa", UNK)


def test_a_bias_that_bans_all_the_grammar_allows_is_an_error():
    with pytest.raises(RequestError, match="no token is allowed at output token 1"):
        outputs({"regex": "ab"}, 1, logit_bias={69: -math.inf})


def test_an_adapters_eos_ends_its_structured_rows():
    processor = tiny_processor().for_adapter({"generation_config.json": b'{"eos_token_id": 3}'})
    params = {"count": 1, "logit_bias": {3: 100, EOS: -100}, "max_tokens": 4}
    assert outputs({"regex": "a+"}, processor=processor, **params)[0].token_ids == [68, 3]
    assert outputs({"regex": "a+"}, **params)[0].token_ids == [68] * 4


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"$ref": "#"}}, "no text can match"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"regex": "("}, "unclosed group"),
    ],
)
def test_a_bad_constraint_fails_before_any_step(constraint, message):
    for _ in range(2):
        with pytest.raises(RequestError, match=message):
            completion(structured_outputs=constraint)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"5000": {"type": "null"}}}
    assert outputs({"json": schema}, 1)[0].text == "null"


def test_grammars_compile_once_and_their_cache_is_bounded(monkeypatch):
    compiled, real = [], grammar._compile
    monkeypatch.setattr(grammar, "_compile", lambda *args: compiled.append(1) or real(*args))
    outputs({"regex": "once"}, count=5)
    assert len(compiled) == 1
    for number in range(100):
        completion(structured_outputs={"regex": str(number)})
    compiled.clear()
    for number in (36, 35):
        completion(structured_outputs={"regex": str(number)})
        assert len(compiled) == 36 - number


@pytest.mark.parametrize("text", ['start: "a" /[0-9]{2}/', 'root ::= "a" [0-9]{2}'])
def test_a_grammar_is_lark_or_gbnf(text):
    assert all(re.fullmatch(r"a\d\d", output.text) for output in outputs({"grammar": text}))
    assert outputs({"grammar": text.replace('"a"', '"b"')})[0].text.startswith("b")


def test_a_grammar_may_be_deep_but_not_without_limit():
    def chain(count):
        rules = "".join(f"r{index}: r{index + 1}\n" for index in range(count))
        return {"grammar": f'start: r0\n{rules}r{count}: "a"'}

    assert outputs(chain(20_000), count=1)[0].text == "a"
    for constraint, cause in [
        (chain(grammar.MAX_GRAMMAR_PARTS), "the limit is 50,000"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "GBNF"),
    ]:
        with pytest.raises(RequestError, match=f"unusable grammar: .*{cause}"):
            outputs(constraint)
