import dataclasses
import json
import math
import pickle

import numpy as np
import pyarrow as pa
import pytest

from raylora.errors import RequestError
from raylora.params import PoolingParams, SamplingParams, StructuredOutputsParams


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def test_defaults_are_vllms():
    params = SamplingParams()
    assert (params.n, params.max_tokens, params.min_tokens, params.seed) == (1, 16, 0, None)
    assert (params.temperature, params.top_p, params.top_k, params.min_p) == (1, 1, 0, 0)
    assert params.skip_special_tokens and not params.has_penalties and not params.ignore_eos
    assert SamplingParams(seed=-1, stop=None, n=None) == params


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n": 0}, "n must be from 1 to 4096"),
        ({"n": True}, "whole number, not True"),
        ({"n": 10**5000}, "bits"),
        ({"max_tokens": 0}, "at least 1"),
        ({"max_tokens": 2.5}, "whole number"),
        ({"max_tokens": "8"}, "whole number"),
        ({"max_tokens": math.inf}, "whole number"),
        ({"min_tokens": 17}, r"min_tokens \(17\) is above max_tokens \(16\)"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"temperature": np.True_}, "must be a number"),
        ({"top_p": 0}, r"\(0, 1\]"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 1.5}, "min_p"),
        ({"presence_penalty": 3}, r"\[-2, 2\]"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": float(2**60)}, "lost digits"),
        ({"logprobs": 5000}, "from 0 to 1024"),
        ({"prompt_logprobs": True}, "whole number"),
        ({"ignore_eos": "false"}, "true or false"),
        ({"stop": ["a", ""]}, "empty"),
        ({"stop": [1]}, "must be text"),
        ({"stop": "\ud800"}, "surrogate"),
        ({"stop": "a", "detokenize": False}, "detokenize"),
        ({"stop_token_ids": [-1]}, "at least 0"),
        ({"stop_token_ids": 5}, "must be a list"),
        ({"logit_bias": {"the": 1}}, "token id"),
        ({"logit_bias": {1: math.nan}}, r"logit_bias\[1\]"),
        ({"logit_bias": [1, 2]}, "mapping"),
        ({"bad_words": "word"}, "must be a list"),
        ({"bad_words": ["a", " "]}, "blank"),
        ({"bad_words": ["a"] * 1025}, "limit is 1024"),
        ({"bad_words": ["a" * 50_001]}, "limit is 50000"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [-1]}, "at least 0"),
        ({"allowed_token_ids": range(300_001)}, "limit is 300000"),
        ({"cache_salt": 7}, "must be text"),
        ({"max_token": 3}, "did you mean 'max_tokens'"),
        ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "exactly one"),
        ({"structured_outputs": {"choice": []}}, "at least one"),
        ({"structured_outputs": {"choice": "yes"}}, "must be a list"),
        ({"structured_outputs": {"regex": "a" * 100_001}}, "limit is 100000"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"json": "[" * 100_000}}, "not valid JSON"),
        ({"structured_outputs": {"json": "[1]"}}, "an object"),
        ({"structured_outputs": {"json": {"const": b"x"}}}, "not JSON"),
        ({"structured_outputs": {"json": nested(150)}}, "nested more than 100"),
        ({"structured_outputs": {"json": dict.fromkeys(range(20_001), 1)}}, "20001 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_value_names_its_cause(values, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams.from_mapping(values)


def test_a_row_overrides_the_defaults_unless_it_is_null():
    defaults = {"temperature": 0, "max_tokens": 4, "stop": "x"}
    row = {"temperature": None, "max_tokens": 8.0, "stop": np.array(["a", "b"]), "n": np.int32(2)}
    params = SamplingParams.from_mapping(row, defaults)
    assert params == SamplingParams(temperature=0, max_tokens=8, stop=["a", "b"], n=2)
    assert type(params.max_tokens) is type(params.n) is int
    assert SamplingParams.from_mapping('{"top_k": 3}', defaults).top_k == 3


def test_only_the_defaults_can_lift_max_tokens():
    assert SamplingParams.from_mapping({"max_tokens": None}).max_tokens == 16
    assert SamplingParams.from_mapping({}, {"max_tokens": None}).max_tokens is None
    assert SamplingParams.from_mapping({"max_tokens": 3}, {"max_tokens": None}).max_tokens == 3


def test_rows_of_one_arrow_column_do_not_affect_each_other():
    schemas = [
        {"type": "object", "properties": {"const": {"type": "string", "maxLength": 3}}},
        {"type": "object", "properties": {"const": {"const": 1.5}, "b": {"maxLength": 2.0}}},
    ]
    rows = [
        {"logit_bias": {"7": 1.0}, "structured_outputs": {"json": schemas[0]}},
        {"logit_bias": {"9": 2.0}, "structured_outputs": {"json": schemas[1]}},
        {"structured_outputs": {"regex": "a"}},
        {"temprature": 0},
    ]
    *good, misspelt = pa.array(rows).to_pylist()
    params = [SamplingParams.from_mapping(row) for row in good]
    assert [p.logit_bias for p in params] == [{7: 1}, {9: 2}, None]
    assert [json.loads(p.structured_outputs.json) for p in params[:2]] == schemas
    assert "3.0" not in params[0].structured_outputs.json
    with pytest.raises(RequestError, match="did you mean 'temperature'"):
        SamplingParams.from_mapping(misspelt)


def test_a_null_that_the_schema_means_is_kept():
    schema = {"anyOf": [{"const": None}, {"enum": [None, {"a": None}]}]}
    assert json.loads(StructuredOutputsParams(json=schema).json) == schema


def test_arrow_maps_are_mappings():
    (bias,) = pa.array([[(3, -math.inf), (4, 1.0)]], pa.map_(pa.int32(), pa.float32())).to_pylist()
    assert SamplingParams(logit_bias=bias).logit_bias == {3: -math.inf, 4: 1}
    assert SamplingParams.from_mapping([("top_k", 5.0)]).top_k == 5


def test_params_survive_copying():
    params = SamplingParams(stop="a", logit_bias={1: 2}, structured_outputs={"json": nested(3)})
    assert pickle.loads(pickle.dumps(params)) == dataclasses.replace(params) == params
    assert SamplingParams.from_mapping(dataclasses.asdict(params)) == params


def test_a_clone_shares_nothing_that_can_change():
    params = SamplingParams(stop=["a"], bad_words=["b"], logit_bias={1: 2}, allowed_token_ids=[3])
    twin = params.clone()
    assert twin == params
    for name in ("stop", "bad_words", "logit_bias", "allowed_token_ids"):
        assert getattr(twin, name) is not getattr(params, name)
    assert len({SamplingParams(), SamplingParams(bad_words=[]), PoolingParams().clone()}) == 2


def test_from_optional_takes_none_and_clamps_biases():
    params = SamplingParams.from_optional(n=None, top_p=None, logit_bias={"1": 500, 2: -math.inf})
    assert params == SamplingParams(logit_bias={1: 100, 2: -100})


def test_pooling_params():
    row = {"dimensions": 8.0, "use_activation": None}
    assert PoolingParams.from_mapping(row, {"use_activation": False}) == PoolingParams(8, False)
    for bad in ({"dimensions": 0}, {"use_activation": 1}, {"dimension": 4}):
        with pytest.raises(RequestError, match=next(iter(bad))):
            PoolingParams.from_mapping(bad)
