"""`return_token_ids`: all that a trainer needs of a rollout, in the stage's columns."""

import pyarrow as pa
import pytest

from raylora import ConfigError
from raylora.stage.schema import output_schema
from tests.support.in_process import engines, read_jsonl, write_jsonl  # noqa: F401
from tests.support.parity import reference
from tests.unit.stage.test_built_rows import GREEDY, JOB, chat_ids, computed, run


def test_each_samples_logprobs_can_be_computed_again_from_the_row_alone():
    table = pa.table({"model": ["alice", "nobody"], "prompt": ["Hi", "Hi"]})
    arguments = {
        "chat": True,
        "return_token_ids": True,
        "should_continue_on_error": True,
        "sampling_params": {"n": 3, "logprobs": 0, "max_tokens": 5, "seed": 0},
    }
    row, failed = computed(table, **arguments)

    prompt = row["prompt_token_ids"]
    assert prompt == chat_ids(user="Hi") and failed["prompt_token_ids"] is None
    assert len({tuple(sample["token_ids"]) for sample in row["outputs"]}) == 3
    for sample in row["outputs"]:
        tokens, drawn = sample["token_ids"], [at[0] for at in sample["logprobs"]]
        assert [each["token_id"] for each in drawn] == tokens
        for adapter in (JOB.root / "alice", None):
            table = reference(JOB.model, adapter).logprobs(prompt + tokens[:-1], len(tokens))
            expected = pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=1e-3)
            assert ([each["logprob"] for each in drawn] == expected) == (adapter is not None)


def test_the_column_is_there_only_if_asked_for():
    assert "prompt_token_ids" not in output_schema("generate").names
    with pytest.raises(ConfigError, match="return_token_ids must be"):
        computed(None, return_token_ids="yes")


def test_the_flag_adds_the_column_and_is_part_of_what_the_job_is(engines, capsys):  # noqa: F811
    input = write_jsonl("in.jsonl", [{"model": "bob", "prompt": "Hi", "prompt_token_ids": [1]}])
    assert run(input, *GREEDY, "--return-token-ids") == 0
    (row,) = read_jsonl("out.jsonl")
    JOB.assert_exact(row, "bob", row["prompt_token_ids"])
    assert row["input_prompt_token_ids"] == [1]

    assert run(input, *GREEDY) == 2
    assert "return_token_ids was True and is not set" in capsys.readouterr().err


def test_the_flag_is_refused_for_answers_in_openais_format(engines, capsys):  # noqa: F811
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"model": "bob", "prompt": "a"}}
    assert run(write_jsonl("in.jsonl", [request]), "--return-token-ids") == 2
    assert "Batch output format has no place" in capsys.readouterr().err and not engines
