"""The stage called directly, with the real engine and no Ray."""

import asyncio
import json
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raylora import AdapterError, ConfigError, EngineDeadError, RequestError, SamplingParams
from raylora.stage.schema import ERROR_COLUMN, TOKEN_BYTES_COLUMN, output_schema
from raylora.stage.stage import LoRAEngineStage
from tests.support.faulty_actors import break_the_device
from tests.support.stage_jobs import GREEDY, job_for

FORMATS = {
    "pyarrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(),
    "arrow-backed pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "numpy": lambda table: {
        name: table[name].combine_chunks().to_numpy(zero_copy_only=False)
        for name in table.column_names
    },
}
each_format = pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def stages():
    """`stages(task)`: a shared stage that goes on past bad rows."""
    made = {}

    def stage_for(task):
        if task not in made:
            made[task] = LoRAEngineStage(**job_for(task).arguments(should_continue_on_error=True))
        return made[task]

    yield stage_for
    for stage in made.values():
        stage.shutdown()


@pytest.fixture
def new_stage():
    made = []

    def make(task="generate", **arguments):
        made.append(LoRAEngineStage(**job_for(task).arguments(**arguments)))
        return made[-1]

    yield make
    for stage in made:
        stage.shutdown()


@pytest.fixture
def job():
    return job_for("generate")


def table_of(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def run(stage, rows, convert=FORMATS["pyarrow"]):
    return asyncio.run(stage(convert(table_of(rows)))).to_pylist()


def chat_ids(job, messages):
    return job.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


async def until_idle(stage):
    while (stats := stage.stats()).running or stats.waiting or stats.leases:
        await asyncio.sleep(0.01)


@each_format
@pytest.mark.parametrize("task", ["generate", "embed", "classify", "score"])
def test_each_row_is_exact_and_in_the_batchs_order(stages, task, convert):
    job = job_for(task)
    rows = job.rows(5)
    results = run(stages(task), rows, convert)
    assert [result["id"] for result in results] == [0, 1, 2, 3, 4]
    job.assert_each_once(results, rows)


@each_format
def test_what_names_the_base_model_and_integer_tenant_ids(stages, job, convert):
    for names, expected in [
        ((None, "", job.model), (None, None, None)),
        ((None, None), (None, None)),
        ((7, None), ("7", None)),
    ]:
        rows = job.rows(len(names), names)
        results = run(stages("generate"), rows, convert)
        for result, row, name in zip(results, rows, expected, strict=True):
            job.assert_exact(result, name)
            assert repr(result["model"]) == repr(row["model"])


@each_format
def test_ids_win_then_messages_then_the_prompt(stages, job, convert):
    named = [{"role": "user", "content": "Hello", "name": "Ann"}]
    rows = [
        {"model": "bob", "tokenized_prompt": [0, 40, 41], "messages": named, "prompt": "unused"},
        {"model": "bob", "messages": HELLO, "prompt": "unused"},
        {"model": "bob", "prompt": "text"},
    ]
    by_ids, by_chat, by_text = run(stages("generate"), rows, convert)
    job.assert_exact(by_ids, "bob", [0, 40, 41])
    job.assert_exact(by_chat, "bob", chat_ids(job, HELLO))
    job.assert_exact(by_text, "bob")


def test_lists_and_options_may_be_json_text(stages, job):
    rows = [
        {"model": "bob", "messages": json.dumps(HELLO), "sampling_params": '{"max_tokens": 8.0}'},
        {"model": "bob", "tokenized_prompt": "[0, 40, 41]", "sampling_params": ""},
    ]
    by_chat, by_ids = run(stages("generate"), rows)
    job.assert_exact(by_chat, "bob", chat_ids(job, HELLO))
    job.assert_exact(by_ids, "bob", [0, 40, 41])
    assert (by_chat["num_generated_tokens"], by_ids["num_generated_tokens"]) == (8, 4)


@each_format
def test_a_rows_options_override_the_jobs_and_null_fields_do_not(stages, job, convert):
    options = [{"max_tokens": 2}, {"prompt_logprobs": 1}, None, {"n": 3, "temperature": 1.0}]
    rows = [{"model": "alice", "prompt": "abc", "sampling_params": own} for own in options]
    short, scored, plain, several = results = run(stages("generate"), rows, convert)

    assert [result["num_generated_tokens"] for result in results] == [2, 4, 4, 4]
    assert repr(short["sampling_params"]["max_tokens"]) == "2"
    for result in (short, scored, plain):
        job.assert_exact(result, "alice")
        assert result["outputs"] is None and result["finish_reason"] == "length"
        assert [at[0]["token_id"] for at in result["logprobs"]] == result["generated_tokens"]
    assert plain["prompt_logprobs"] is None
    assert [at is None for at in scored["prompt_logprobs"]] == [True, False, False, False]
    assert [sample["index"] for sample in several["outputs"]] == [0, 1, 2]
    assert several["outputs"][0]["token_ids"] == several["generated_tokens"]
    assert len({tuple(sample["token_ids"]) for sample in several["outputs"]}) > 1


def test_a_seed_that_numpy_has_rounded_is_refused_not_used(stages):
    rows = [
        {"model": None, "prompt": "a", "sampling_params": own}
        for own in ({"seed": 2**60 + 1}, {"max_tokens": 1})
    ]
    assert run(stages("generate"), rows)[0][ERROR_COLUMN] == ""
    assert "lost digits" in run(stages("generate"), rows, FORMATS["numpy"])[0][ERROR_COLUMN]


def test_tokenization_and_template_options_merge_job_and_row(new_stage):
    stage = new_stage(
        sampling_params=SamplingParams(**GREEDY),
        tokenization_kwargs={"truncate_prompt_tokens": 5},
        chat_template_kwargs={
            "chat_template": "{{ word if messages[0].content == 'Hello' }}",
            "word": "ab",
        },
    )
    rows = [
        {"model": None, "prompt": "x" * 20},
        {"model": None, "prompt": "x" * 20, "tokenization_kwargs": {"truncate_prompt_tokens": 9}},
        {"model": None, "messages": HELLO},
        {"model": None, "messages": HELLO, "chat_template_kwargs": {"word": "abc"}},
    ]
    assert [result["num_input_tokens"] for result in run(stage, rows)] == [5, 9, 2, 3]


def test_pooling_options_and_a_lone_prompt_to_score(stages):
    pair = {"model": "bob", "text_1": "a", "text_2": "b"}
    rows = [pair, {**pair, "pooling_params": {"use_activation": False}}]
    rows += [{"model": "bob", "prompt": "a b"}, {"model": "bob", "text_1": "a", "prompt": "a b"}]
    score, logit, lone, half = run(stages("score"), rows)
    assert score["score"] == pytest.approx(1 / (1 + np.exp(-logit["score"])), abs=1e-6)
    job_for("score").assert_exact(lone, "bob", job_for("score").tokenizer("a b")["input_ids"])
    assert "text_2 must be text, not null" in half[ERROR_COLUMN]


BAD_ROWS = {
    "over-long": ({"prompt": "x" * 600}, "RequestError", "601"),
    "null": ({"prompt": None}, "RequestError", "no prompt"),
    "empty": ({"prompt": ""}, "RequestError", "empty"),
    "not text": ({"prompt": {"prompt_token_ids": [1]}}, "RequestError", "prompt must be text"),
    "not Unicode": ({"prompt": "\ud800"}, "RequestError", "surrogate"),
    "no role": ({"messages": [{"content": "hi"}]}, "RequestError", "'role'"),
    "no turns": ({"messages": []}, "RequestError", "messages is empty"),
    "messages not JSON": ({"messages": "hi"}, "RequestError", "messages is not valid JSON"),
    "token id": ({"tokenized_prompt": [0, 10**6]}, "RequestError", "vocabulary"),
    "misspelt": ({"sampling_params": {"max_token": 3}}, "RequestError", "'max_tokens'"),
    "out of range": ({"sampling_params": {"top_p": 7}}, "RequestError", "top_p"),
    "no such adapter": ({"model": "nobody"}, "AdapterError", "nobody"),
    "outside the root": ({"model": "../alice"}, "AdapterError", "outside"),
}


@pytest.mark.parametrize(("cells", "kind", "cause"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_a_bad_row_between_two_good_ones(stages, job, cells, kind, cause):
    rows = job.rows(3, ("alice",))
    rows[1] |= cells
    batch = {name: [row.get(name) for row in rows] for name in rows[1]}
    columns = asyncio.run(stages("generate")(batch))
    results = pa.table({name: columns[name] for name in output_schema("generate").names})
    before, bad, after = results.to_pylist()

    error = bad.pop(ERROR_COLUMN)
    assert error.startswith(f"{kind}: ") and cause in error
    assert set(bad.values()) == {None}
    job.assert_exact(rows[0] | before, "alice")
    job.assert_exact(rows[2] | after, "alice")


def test_by_default_a_bad_row_fails_the_batch_by_name_and_frees_the_others(new_stage, job):
    stage = new_stage(sampling_params=GREEDY | {"max_tokens": 400})

    async def fail(cells, kind, message):
        rows = job.rows(4)
        rows[2] |= cells
        with pytest.raises(kind, match=message):
            await stage(table_of(rows))
        await until_idle(stage)

    asyncio.run(fail({"model": "nobody"}, AdapterError, r"row 2 .*id=2, model='nobody'.*: "))
    asyncio.run(fail({"prompt": ""}, RequestError, r"row 2 .*id=2.*empty"))
    assert stage.stats().generated_tokens < 2 * 3 * 400
    good = {"model": "bob", "prompt": "a", "sampling_params": {"max_tokens": 2}}
    job.assert_exact(run(stage, [good])[0], "bob")


def test_missing_columns_are_errors_that_list_the_columns(stages):
    (result,) = run(stages("generate"), [{"Model": "alice", "prompt": "a"}])
    assert "no 'model' column" in result[ERROR_COLUMN] and "'Model'" in result[ERROR_COLUMN]
    (result,) = run(stages("generate"), [{"model": "alice", "question": "a"}])
    assert "no prompt column" in result[ERROR_COLUMN] and "'question'" in result[ERROR_COLUMN]


def test_require_adapter_and_lora_modules(new_stage, job):
    stage = new_stage(
        dynamic_lora_loading_path=None,
        lora_modules={"alice": job.root / "alice"},
        require_adapter=True,
        should_continue_on_error=True,
    )
    named, unnamed, unlisted = run(stage, job.rows(3, ("alice", None, str(job.root / "bob"))))
    job.assert_exact(named, "alice")
    assert "require_adapter" in unnamed[ERROR_COLUMN]
    assert "unknown adapter" in unlisted[ERROR_COLUMN]


def test_with_only_a_model_a_cell_is_a_path_and_no_column_is_the_base(new_stage, job):
    stage = new_stage(dynamic_lora_loading_path=None)
    (by_path,) = run(stage, [{"model": str(job.root / "bob"), "prompt": "a"}])
    assert by_path["lora_digest"] == job.digests["bob"]
    job.assert_exact(run(stage, [{"prompt": "a"}])[0], None)


@each_format
@pytest.mark.parametrize("task", ["generate", "embed", "classify", "score"])
def test_good_failed_and_empty_batches_have_one_schema(stages, task, convert, tmp_path):
    good, failed = (table_of(job_for(task).rows(2, (name,))) for name in ("bob", "nobody"))
    for index, table in enumerate([good, failed, good.slice(0, 0)]):
        result = asyncio.run(stages(task)(convert(table)))
        assert result.select(output_schema(task).names).schema.equals(output_schema(task))
        if table:
            pq.write_table(result, tmp_path / f"{index}.parquet")
    assert len({pq.read_schema(path).remove_metadata() for path in tmp_path.iterdir()}) == 1
    assert pq.read_table(tmp_path)["lora_name"].to_pylist() == ["bob", "bob", None, None]


def test_input_columns_pass_through_unchanged(stages, job):
    table = table_of(job.rows(2))
    for name, values in {
        "big": pa.array([2**60 + 1, None]),
        "when": pa.array([0, None], pa.timestamp("us", "Asia/Tokyo")),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "tags": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64())),
        "nothing": pa.nulls(2, pa.string()),
        "ratio": pa.array([float("inf"), None]),
    }.items():
        table = table.append_column(name, values)
    for form in ("pyarrow", "arrow-backed pandas"):
        result = asyncio.run(stages("generate")(FORMATS[form](table)))
        assert result.select(table.column_names).equals(table)
    result = asyncio.run(stages("generate")(FORMATS["numpy"](table)))
    assert result.select(["id", "model", "tags"]).equals(table.select(["id", "model", "tags"]))


def test_numpy_nulls_are_restored_and_tensors_and_objects_are_left_alone(stages, job):
    batch = {
        "model": np.full(2, np.nan, np.float32),
        "prompt": np.array(["a", "b"], object),
        "note": np.array(["x", np.nan], object),
        "loss": np.array([1.0, np.nan]),
    }
    result = asyncio.run(stages("generate")(batch))
    assert result["model"].to_pylist() == [None, None]
    assert result["note"].to_pylist() == ["x", None]
    assert result["loss"].null_count == 0

    batch |= {"image": np.zeros((2, 3, 3)), "thing": np.array([object(), object()])}
    result = asyncio.run(stages("generate")(batch))
    assert result["image"] is batch["image"] and result["thing"] is batch["thing"]
    assert result["lora_name"].type == pa.string()


def test_a_users_own_label_is_kept_and_an_earlier_result_is_replaced(stages):
    job, stage = job_for("classify"), stages("classify")
    row = {"model": "alice", "prompt": "a", "label": "mine", "lora_name": "forged"}
    (first,) = run(stage, [row])
    job.assert_exact(first, "alice")
    assert (first["input_label"], first["input_lora_name"]) == ("mine", "forged")
    assert first["label"] == f"LABEL_{np.argmax(first['probs'])}"

    (second,) = run(stage, [first | {"model": "bob"}])
    job.assert_exact(second, "bob")
    assert second.keys() == {*first, f"input_{ERROR_COLUMN}"} and second["input_label"] == "mine"


def test_a_second_run_keeps_the_firsts_error_and_names_the_column_it_ignores(new_stage, caplog):
    stage = new_stage(should_continue_on_error=True)
    first = run(stage, [{"model": name, "messages": HELLO} for name in ("alice", "nobody")])
    assert not caplog.messages
    good, bad = run(stage, [row | {"model": "bob", "prompt": "Judge it."} for row in first])
    assert good["num_input_tokens"] == first[0]["num_input_tokens"]
    assert good[f"input_{ERROR_COLUMN}"] == "" and "nobody" in bad[f"input_{ERROR_COLUMN}"]
    assert bad[ERROR_COLUMN] == "" and bad["lora_name"] == "bob"
    ignored, failed = caplog.messages
    assert "'prompt' is ignored" in ignored and f"input_{ERROR_COLUMN}" in failed


def test_results_with_no_logits_are_still_an_earlier_run(stages):
    (first,) = run(stages("classify"), [{"model": "alice", "prompt": "Hi"}])
    (again,) = run(stages("classify"), [{name: first[name] for name in first if name != "logits"}])
    assert again == first | {f"input_{ERROR_COLUMN}": ""}


@pytest.mark.parametrize(
    ("cells", "ignored"),
    [
        ({"tokenized_prompt": [5], "prompt": "a"}, "'prompt'"),
        ({"tokenized_prompt": [5], "messages": HELLO}, "'messages'"),
        ({"prompt": "a", "text_2": "b"}, "'text_2'"),
        ({"prompt": "a", "chat_template_kwargs": {"tools": [{"name": "t"}]}}, "template_kwargs"),
    ],
)
def test_a_cell_that_is_not_read_is_named_once(new_stage, caplog, cells, ignored):
    results = run(new_stage(), [{"model": None, **cells}] * 2)
    (warning,) = caplog.messages
    assert f"{ignored} is ignored" in warning and not results[0][ERROR_COLUMN]


def test_a_batch_can_ask_for_the_bytes_of_half_a_character(stages):
    params = json.dumps({"logprobs": 0, "structured_outputs": {"choice": ["aé"]}})
    row = {"model": "alice", "prompt": "a", "sampling_params": params}
    (plain,) = run(stages("generate"), [row])
    (asked,) = run(stages("generate"), [row | {TOKEN_BYTES_COLUMN: None}])
    assert TOKEN_BYTES_COLUMN not in plain and asked["generated_text"] == "aé"
    halves = {each["token_id"]: each["bytes"] for each in asked[TOKEN_BYTES_COLUMN]}
    assert [halves.get(token) for token in asked["generated_tokens"]] == [None, b"\xc3", b"\xa9"]


def test_another_tasks_labels_and_errors_stay_beside_its_results(stages):
    rows = [{"model": "alice", "prompt": "a"}, {"model": "nobody", "prompt": "b"}]
    generated = run(stages("generate"), rows)
    good, bad = run(stages("embed"), [row | {"model": None} for row in generated])
    assert (good["input_lora_name"], good["lora_name"]) == ("alice", None)
    assert "nobody" in bad[f"input_{ERROR_COLUMN}"]


def test_overlapping_batches_share_steps(new_stage, job):
    stage = new_stage(sampling_params=GREEDY | {"max_tokens": 64})
    rows = job.rows(8)

    async def overlap():
        return await asyncio.gather(*(stage(table_of([row])) for row in rows))

    results = [table.to_pylist()[0] for table in asyncio.run(overlap())]
    job.assert_each_once(results, rows)
    assert stage.stats().steps < 8 * 64 / 2


def test_a_batch_larger_than_the_rows_in_flight(stages, monkeypatch):
    monkeypatch.setattr("raylora.stage.stage._ROWS_PER_CALL", 3)
    rows = job_for("embed").rows(10)
    job_for("embed").assert_each_once(run(stages("embed"), rows), rows)


def test_engine_death_fails_every_batch_and_is_never_a_row_error(new_stage, job):
    stage = new_stage(should_continue_on_error=True)

    async def two_batches():
        calls = (stage(table_of(job.rows(3))) for _ in range(2))
        return await asyncio.gather(*calls, return_exceptions=True)

    with break_the_device():
        errors = asyncio.run(two_batches())
    for error in [*errors, *asyncio.run(two_batches())]:
        assert isinstance(error, EngineDeadError) and "fell off the bus" in str(error)


@pytest.mark.parametrize("ending", ["cancel the call", "cancel a row", "shut down"])
def test_a_batch_interrupted_in_the_middle_of_a_step(new_stage, job, ending):
    stage = new_stage(should_continue_on_error=True, sampling_params={"max_tokens": 400})
    stepping, release = threading.Event(), threading.Event()

    def hold(module, inputs):
        stepping.set()
        release.wait()

    async def interrupt():
        call = asyncio.create_task(stage(table_of(job.rows(3))))
        await asyncio.to_thread(stepping.wait)
        if ending == "shut down":
            stopping = asyncio.create_task(asyncio.to_thread(stage.shutdown))
        else:
            rows = asyncio.all_tasks() - {call, asyncio.current_task()}
            (call if ending == "cancel the call" else rows.pop()).cancel()
        expected = asyncio.CancelledError if ending == "cancel the call" else EngineDeadError
        try:
            with pytest.raises(expected):
                await call
        finally:
            release.set()
        await (stopping if ending == "shut down" else until_idle(stage))

    with torch.nn.modules.module.register_module_forward_pre_hook(hold):
        asyncio.run(interrupt())
    assert stage.stats().generated_tokens < 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task_type": "embeds"}, "did you mean 'embed'"),
        ({"lora_module": {}}, "did you mean 'lora_modules'"),
        ({"max_loras": 2}, "belongs in engine_kwargs"),
        ({"temperature": 0}, "belongs in sampling_params"),
        ({"engine_kwargs": {"max_lora": 2}}, "did you mean 'max_loras'"),
        ({"sampling_params": {"temprature": 0}}, "did you mean 'temperature'"),
        ({"pooling_params": {"dimensions": 4}}, "no meaning for task_type='generate'"),
        ({"should_continue_on_error": "no"}, "must be true or false"),
        ({"dynamic_lora_loading_path": "/no/such/root"}, "not a folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_read(arguments, message):
    with pytest.raises(ConfigError, match=message):
        LoRAEngineStage("/no/such/model", **arguments)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"prompt": "one row"}, "use map_batches"),
        ([{"prompt": "a"}], "not list"),
        ({"prompt": ["a"], "model": []}, "one length"),
    ],
)
def test_what_is_not_a_batch(stages, batch, message):
    with pytest.raises(ConfigError, match=message):
        asyncio.run(stages("generate")(batch))
