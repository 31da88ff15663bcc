"""A call's rows travel together, and each still has its own adapter, result and error."""

import gc
import random
import shutil

import pytest
import torch

from raylora import LLM, AdapterError, LoRARequest, PoolingParams, RequestError
from raylora.adapters.sources.reader import FolderSource
from tests.support.parity import assert_exact
from tests.support.scheduling import tokens
from tests.support.tiny import make_adapter, tiny_model


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = [make_adapter(tiny_model(), folder / str(i), i, "embed") for i in range(2)]
    return [LoRARequest(str(i), i, path) for i, path in enumerate(paths)]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), "embed") as llm:
        yield llm


@pytest.mark.parametrize("queued", [None, 100])
def test_a_call_too_large_to_gather_is_exact_and_in_order(adapters, either_pace, queued):
    rng, named, thresholds = random.Random(0), [*adapters, None], gc.get_threshold()
    prompts = [tokens(rng, length) for length in (2, 3, 4, 5, 6)]
    with LLM(tiny_model(), "embed", max_queued_requests=queued) as llm:
        outputs = llm.encode(prompts * 1200, lora_request=named * 2000)
        assert llm._engine.adapters.holds == 0
    assert [output.request_id for output in outputs] == [*map(str, range(6000))]
    for output, request in zip(outputs[:15], named * 5, strict=True):
        assert_exact(output, tiny_model(), request and request.path, "embed")
    vectors = torch.stack([output.outputs.data for output in outputs]).view(400, 15, -1)
    assert (vectors - vectors[0]).abs().max() < 1e-5
    assert gc.get_threshold() == thresholds


def test_an_adapter_is_checked_once_a_call_and_every_call(llm, adapters, tmp_path, monkeypatch):
    checks, version = [], FolderSource.version
    monkeypatch.setattr(FolderSource, "version", lambda source: checks.append(1) or version(source))
    path = tmp_path / "changing"
    rows = [LoRARequest(f"name {i}", i, path) for i in range(200)]
    for calls, adapter in enumerate(adapters, 1):
        shutil.copytree(adapter.path, path, dirs_exist_ok=True)
        outputs = llm.encode(["Hello"] * len(rows), lora_request=rows)
        assert len(checks) == calls and [output.lora_request for output in outputs] == rows
        assert_exact(outputs[-1], tiny_model(), adapter.path, "embed")
    shutil.rmtree(path)
    errors = llm.encode(["Hello"] * len(rows), lora_request=rows, return_exceptions=True)
    assert {type(error) for error in errors} == {AdapterError}
    assert len(set(map(id, errors))) == len(rows)


def test_rows_that_are_prepared_together_fail_alone(llm, adapters):
    usual, wide = PoolingParams(), PoolingParams(dimensions=999)
    rows = [("x" * 300, usual)] * 10 + [("", usual), ("x" * 600, usual), ([5, 999], usual)]
    rows += [("Hi", wide), ("Hi", wide), ("Hi", None), ("Hi", usual)]
    prompts, params = map(list, zip(*rows, strict=True))
    outputs = llm.encode(prompts, params, adapters[0], return_exceptions=True)
    causes = ["is empty", "601 tokens", "token id 999", "dimensions", "dimensions", "not NoneType"]
    for error, cause in zip(outputs[10:-1], causes, strict=True):
        assert isinstance(error, RequestError) and cause in str(error)
    for output in (outputs[0], outputs[-1]):
        assert_exact(output, tiny_model(), adapters[0].path, "embed")
    with pytest.raises(RequestError, match="is empty"):
        llm.encode(prompts, params, adapters[0])


def test_a_pooled_prompt_shares_its_prefix_only_within_its_salt(llm):
    ids = tokens(random.Random(1), 35)
    prompts = [{"prompt_token_ids": ids, "cache_salt": salt} for salt in ("a", "b", None, "a")]
    outputs = llm.encode(prompts)
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 32]
    assert_exact(outputs[-1], tiny_model(), None, "embed")
    with pytest.raises(RequestError, match="cache_salt must be text"):
        llm.encode({"prompt": "Hi", "cache_salt": 7})
