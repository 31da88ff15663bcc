"""`raylora run` on a real Ray, with the real engine."""

import base64
import errno
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raylora.cli.main import main
from tests.support.earlier_jobs import begun_by_the_release
from tests.support.parity import reference
from tests.support.ray_cluster import OBJECT_STORE_BYTES, several_nodes
from tests.support.stage_jobs import GREEDY, job_for

ERROR = "__inference_error__"


@pytest.fixture(scope="module")
def cluster():
    """As clusters are run: the driver reads and writes on a head node that has no CPUs to give."""
    with several_nodes(num_cpus=0, object_store_memory=OBJECT_STORE_BYTES) as nodes:
        nodes.add_node(num_cpus=2, object_store_memory=OBJECT_STORE_BYTES)
        yield nodes


def command(job, input, output, *flags):
    paths = [input, output, "--model", job.model, "--adapters", job.root]
    return ["run", *map(str, paths), *flags]


def write_jsonl(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("\n".join(lines))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_help_imports_nothing_heavy():
    program = (
        "import sys; from raylora.cli.main import build_parser; build_parser().format_help();"
        "print(sorted({'torch', 'ray', 'pyarrow', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_mixed_run_with_bad_rows_then_a_retry(cluster, tmp_path, capsys):
    job = job_for("generate")
    shutil.copytree(job.root, root := tmp_path / "adapters", ignore=shutil.ignore_patterns("bob"))
    turns = [{"role": "user", "content": "hi"}]
    rows = [
        *job.rows(10),
        {"id": 10, "model": 7, "messages": turns, "sampling_params": {"max_tokens": 2.0}},
        {
            "id": 11,
            "model": "alice",
            "prompt": "x",
            "sampling_params": {"temperature": 0.7, "n": 2},
        },
        {"id": 12, "model": "alice", "prompt": "x", "sampling_params": {"max_token": 1}},
        '{"id": 13, "prompt": cut',
    ]
    input, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    flags = ["--adapters", str(root), "--sampling-params", json.dumps(GREEDY), "--json"]

    assert main(command(job, input, output, *flags)) == 1
    summary, first = json.loads(capsys.readouterr().out), read_jsonl(output)
    assert [number for number, row in enumerate(first) if row[ERROR]] == [2, 7, 12, 13]
    assert [(each["rows"], each["first_row"]) for each in summary["failures"]] == [
        (2, 2),
        (1, 12),
        (1, 13),
    ]
    assert summary["adapters"][0] == {"name": "alice", "digest": job.digests["alice"], "rows": 7}
    assert summary["generated_tokens"] == 8 * 4 + 2 + 2 * 4
    assert "did you mean 'max_tokens'" in first[12][ERROR]
    assert first[13][ERROR].startswith("RequestError: in.jsonl, line 14: not valid JSON")
    assert first[2]["generated_text"] is first[13]["generated_text"] is None

    shutil.copytree(job.root / "bob", root / "bob")
    assert main(command(job, input, output, *flags, "--retry-failed")) == 1
    summary, second = json.loads(capsys.readouterr().out), read_jsonl(output)
    assert (summary["this_run"]["rows"], summary["failed_rows"]) == (4, 2)
    job.assert_each_once(second[:10], rows[:10])
    chat = job.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    job.assert_exact(second[10], "7", chat)
    # Its samples are random, so a second computation would show.
    assert second[11] == first[11]
    for row, result in zip(rows[:13], second, strict=False):
        assert result.items() >= row.items()


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{url}", "body": body}


def test_openai_chat_and_completions(cluster, tmp_path):
    job = job_for("generate")
    turns = [{"role": "user", "content": "hi"}]
    greedy = {"temperature": 0, "ignore_eos": True}
    logprobs = {"logprobs": True, "top_logprobs": 2}
    yes_or_no = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    # The first of the two bytes of "é".
    half = job.tokenizer("é", add_special_tokens=False)["input_ids"][-2]
    forced = {"logit_bias": {half: 100}, "max_tokens": 1, "prompt_cache_retention": "24h"}
    requests = [
        request(
            "a", "chat/completions", model="bob", messages=turns, max_tokens=3, **greedy | logprobs
        ),
        request("b", "completions", model="alice", prompt=["one", "two"], logprobs=0, **greedy),
        request("c", "completions", model="nobody", prompt="x"),
        request(
            "d", "chat/completions", model=job.model, messages=turns, n=2, response_format=yes_or_no
        ),
        "not json",
        request("e", "chat/completions", messages=turns, prompt_logprobs=0, **forced | logprobs),
        request("a", "completions", prompt="x"),
    ]
    output = tmp_path / "out.jsonl"
    assert main(command(job, write_jsonl(tmp_path / "in.jsonl", requests), output)) == 1
    lines = read_jsonl(output)
    assert [line["custom_id"] for line in lines] == ["a", "b", "c", "d", None, "e", "a"]
    assert [bool(line["error"]) for line in lines] == [False, False, True, False, True, False, True]
    assert (lines[2]["response"], lines[2]["error"]["code"]) == (None, "adapter_error")
    chat, text, constrained = (lines[number]["response"]["body"] for number in (0, 1, 3))

    def expected(name, prompt, count):
        peft = reference(job.model, job.root / name)
        tokens = peft.greedy(prompt, count)
        logprobs = peft.logprobs(prompt + tokens)[len(prompt) - 1 : -1].max(-1).values
        return job.tokenizer.decode(tokens, skip_special_tokens=True), logprobs.tolist()

    prompt = job.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    content, values = expected("bob", prompt, 3)
    [choice] = chat["choices"]
    assert (chat["object"], chat["model"]) == ("chat.completion", "bob")
    assert chat["lora_digest"] == job.digests["bob"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, "length")
    positions = choice["logprobs"]["content"]
    assert [at["logprob"] for at in positions] == pytest.approx(values, abs=1e-3)
    assert [len(at["top_logprobs"]) for at in positions] == [2, 2, 2]
    assert chat["usage"]["total_tokens"] == len(prompt) + 3

    assert text["object"] == "text_completion"
    for choice, words in zip(text["choices"], ["one", "two"], strict=True):
        content, values = expected("alice", job.tokenizer(words)["input_ids"], 16)
        assert choice["text"] == content
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(values, abs=1e-3)

    assert (constrained["model"], constrained["lora_digest"]) == (job.model, None)
    answers = [json.loads(choice["message"]["content"]) for choice in constrained["choices"]]
    assert list(map(type, answers)) == [bool, bool]

    split = lines[5]["response"]["body"]
    [position] = split["choices"][0]["logprobs"]["content"]
    assert (position["token"], position["bytes"]) == ("\ufffd", [0xC3])
    tops = [top for at in (position, *positions) for top in at["top_logprobs"]]
    assert all(bytes(top["bytes"]).decode(errors="replace") == top["token"] for top in tops)
    assert [at and [*map(int, at)] for at in split["prompt_logprobs"]] == [
        None,
        *([token] for token in prompt[1:]),
    ]
    assert "row 0 has this custom_id" in lines[6]["error"]["message"]


def test_a_csv_that_pandas_wrote_and_its_summary(cluster, tmp_path, capsys):
    job = job_for("generate")
    ends_at_once = {"logit_bias": {job.tokenizer.eos_token_id: 100}, "ignore_eos": False}
    table = {"model": [7, None, 7], "prompt": "Who are you?"}
    input, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    pd.DataFrame(table | {"sampling_params": [None, None, ends_at_once]}).to_csv(input)
    assert "7.0" in input.read_text()
    assert main(command(job, input, output, "--sampling-params", json.dumps(GREEDY))) == 0
    tenant, base, empty = read_jsonl(output)
    assert tenant["lora_digest"] == job.digests["7"]
    job.assert_exact(tenant, tenant["lora_name"])
    job.assert_exact(base, None)
    assert empty["generated_text"] == ""
    shown = capsys.readouterr().out
    assert "3 succeeded, 0 failed; answers: 1 empty, 2 cut off" in shown
    assert "No chat template was applied" in shown and "--max-tokens (it is 4)" in shown


@pytest.mark.parametrize(("task", "name"), [("classify", "out"), ("score", "out.parquet")])
def test_a_job_keeps_the_result_columns_that_it_began_with(cluster, tmp_path, task, name):
    job = job_for(task)
    rows = [row | {"logits": "mine"} for row in job.rows(3)]
    input, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / name
    first = [rows[0] | {"__row__": 0}]
    old = begun_by_the_release(input, output, job.model, job.root, task, first)
    assert main(command(job, input, output, "--task", task)) == 0
    schemas = map(pq.read_schema, output.glob("*.parquet"))
    assert all(schema.equals(old.schema) for schema in schemas)
    kept, *computed = pq.read_table(output).sort_by("id").to_pylist()
    assert kept.items() <= old.to_pylist()[0].items()
    for row, result in zip(rows[1:], computed, strict=True):
        assert result.items() >= row.items()
        job.assert_exact(result, row["model"])


def test_openai_embeddings_after_a_full_disk(cluster, tmp_path, capsys, monkeypatch):
    job = job_for("embed")
    requests = [
        request("a", "embeddings", model="alice", input=["one", "two"]),
        request("b", "embeddings", model="bob", input="one", encoding_format="base64"),
    ]
    output = tmp_path / "out.jsonl"
    words = command(job, write_jsonl(tmp_path / "in.jsonl", requests), output)
    replace = os.replace

    def no_room_for_parts(source, target):
        if "part-" in str(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_room_for_parts)
        assert main(words) == 2
    assert "No space left on device. What was committed is safe" in capsys.readouterr().err
    assert main(words) == 0

    listed, packed = (line["response"]["body"]["data"] for line in read_jsonl(output))
    vectors = [item["embedding"] for item in listed]
    vectors.append(np.frombuffer(base64.b64decode(packed[0]["embedding"]), "<f4").tolist())
    for vector, name, text in zip(
        vectors, ["alice", "alice", "bob"], ["one", "two", "one"], strict=True
    ):
        expected = reference(job.model, job.root / name, "embed").pool(
            job.tokenizer(text)["input_ids"]
        )
        torch.testing.assert_close(torch.tensor(vector), expected, atol=1e-4, rtol=0)
    assert vectors[0] != pytest.approx(vectors[2], abs=1e-3)


def test_a_killed_driver_and_a_rerun_give_each_row_once(cluster, tmp_path):
    """The first run starts its own Ray. The second joins the cluster."""
    job = job_for("generate")
    rows = job.rows(400)
    input, output = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.Table.from_pylist(rows), input)
    words = [sys.executable, "-m", "raylora", *command(job, input, output)]
    words += ["--sampling-params", json.dumps(GREEDY)]
    slowly = ["--batch-size", "8", "--max-num-seqs", "1", "--commit-seconds", "0"]

    driver = psutil.Popen([*words, *slowly])
    try:
        while not list(output.glob("*.parquet")):
            assert driver.poll() is None
            time.sleep(0.05)
    finally:
        with suppress(psutil.NoSuchProcess):
            its_ray = driver.children(recursive=True)
            for process in (driver, *its_ray):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        driver.wait()
    survivors = pq.read_table(output).to_pylist()
    assert 0 < len(survivors) < len(rows)

    rerun = subprocess.run([*words, "--address", cluster.address], capture_output=True, text=True)
    assert rerun.returncode == 0, rerun.stderr
    assert f"This run: {len(rows) - len(survivors)} rows" in rerun.stdout
    # Nothing of Ray's own reaches the terminal.
    assert all(" rows" in line for line in rerun.stderr.splitlines()), rerun.stderr
    job.assert_each_once(pq.read_table(output).to_pylist(), rows)
