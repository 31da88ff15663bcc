"""The stage, `infer` and the plugin on one real two-CPU Ray."""

import io
import os
import random
import time
import urllib.request
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from PIL import Image
from ray.data.checkpoint import CheckpointConfig
from ray.data.llm import build_processor, vLLMEngineProcessorConfig
from ray.util.annotations import RayDeprecationWarning
from sentence_transformers import CrossEncoder

from raylora import (
    AdapterError,
    ConfigError,
    EngineDeadError,
    LoRAEngineProcessorConfig,
    LoRAEngineStage,
    RequestError,
    infer,
)
from raylora.pipeline.faults import cause_of
from raylora.pipeline.infer import add_stage
from raylora.pipeline.plugin import settings as plugin_settings
from raylora.pipeline.settings import PipelineSettings
from raylora.stage.settings import StageSettings
from tests.support import faulty_actors
from tests.support.picture_jobs import QUESTION, chat, picture_job
from tests.support.ray_cluster import one_node
from tests.support.stage_jobs import ADAPTERS, GREEDY, job_for
from tests.support.vision import picture, png


@pytest.fixture(scope="module", autouse=True)
def ray_with_quick_metrics():
    with one_node(_system_config={"metrics_report_interval_ms": 1000}):
        yield


def with_actor(actor, job, rows, **pipeline):
    ds = ray.data.from_items(rows, override_num_blocks=1)
    return add_stage(ds, actor, StageSettings(**job.arguments()), PipelineSettings(**pipeline))


@pytest.mark.parametrize(
    ("task", "batch_format"),
    [("generate", "numpy"), ("embed", None), ("classify", "pandas"), ("score", None)],
)
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_each_task_equals_peft_and_differs_from_the_base(task, batch_format, backend, caplog):
    """Through plain `map_batches` where a format is given, and through `infer` otherwise."""
    job = job_for(task)
    # Triton's interpreter is slow.
    rows = job.rows(20 if backend == "cpu" else 8)
    arguments = job.arguments(
        engine_kwargs={"device": "cpu", "kernel_backend": backend}, chat_template_kwargs={"a": 1}
    )
    ds = ray.data.from_items(rows, override_num_blocks=2)
    with warnings.catch_warnings(action="error", category=RayDeprecationWarning):
        if batch_format:
            ds = ds.map_batches(
                LoRAEngineStage, fn_constructor_kwargs=arguments, batch_format=batch_format
            )
        else:
            ds = infer(ds, batch_size=4, **arguments)
    job.assert_each_once(ds.take_all(), rows)
    # This Ray is quiet, and forwards nothing that its workers print.
    assert caplog.text.count("chat_template_kwargs is ignored") == 1


def test_metrics_reach_rays_endpoint():
    job = job_for("generate")
    rows = job.rows(4, ("alice", "bob", "nobody", "alice"))
    arguments = job.arguments(should_continue_on_error=True, engine_kwargs={"max_loras": 1})
    # A model name of its own keeps other tests' counts apart.
    arguments["model"] = job.model + "/"
    actor = ray.remote(LoRAEngineStage).remote(**arguments)
    ray.get(actor.__call__.remote({name: [row[name] for row in rows] for name in rows[0]}))

    port = ray.nodes()[0]["MetricsExportPort"]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/metrics",
        headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    values = {}
    deadline = time.monotonic() + 60
    while not {"rows_total", "requests_waiting"} <= values.keys() and time.monotonic() < deadline:
        time.sleep(0.5)
        for line in opener.open(request).read().decode().splitlines():
            if line.startswith("ray_raylora_") and f'model="{job.model}/"' in line:
                name = line.removeprefix("ray_raylora_").partition("{")[0]
                values[name] = float(line.split()[-1])
    ray.kill(actor)

    assert (values["rows_total"], values["row_errors_total"]) == (3, 1)
    assert values["generated_tokens_total"] == 3 * GREEDY["max_tokens"]
    assert values["prompt_tokens_total"] > 0
    assert values["adapter_loads_total"] == values["adapter_evictions_total"] + 1 >= 2
    assert 0 < values["batch_fill"] <= 1 and 0 <= values["kv_cache_usage"] < 1


def test_an_empty_dataset():
    job = job_for("embed")
    empty = ray.data.from_items(job.rows(2)).filter(lambda row: False)
    assert infer(empty, **job.arguments()).take_all() == []


def test_two_actors_get_no_adapter_in_common_and_their_warnings_arrive_once(caplog):
    job = job_for("embed")
    rows = [row | {"text_2": "unread"} for row in job.rows(32, (*ADAPTERS, None))]
    shuffled = random.Random(0).sample(rows, len(rows))
    ds = with_actor(
        faulty_actors.Complaining, job, shuffled, concurrency=2, batch_size=8, group_by_adapter=True
    )
    results = ds.take_all()
    job.assert_each_once(results, rows)
    assert len({(result["pid"], result["model"]) for result in results}) == 4
    assert {(row["threads"], row["refresh_seconds"]) for row in results} == {(1, 300)}
    failed, ignored = (record for record in caplog.records if record.name == "raylora")
    assert (failed.levelname, failed.message) == ("ERROR", "a check failed: 100% [red]")
    assert ignored.levelname == "WARNING" and "'text_2' is ignored" in ignored.message


def test_a_killed_actor_loses_and_duplicates_nothing(tmp_path):
    job = job_for("generate")
    rows = job.rows(40)
    results = with_actor(
        faulty_actors.KilledOnce,
        job,
        rows,
        batch_size=4,
        max_concurrent_batches=2,
        group_by_adapter=False,
        runtime_env={"env_vars": {"FAULT_MARKER": str(tmp_path / "fault")}},
    ).take_all()
    job.assert_each_once(results, rows)
    assert len({result["pid"] for result in results}) == 2
    assert {result["threads"] for result in results} == {min(2, len(os.sched_getaffinity(0)))}


@pytest.mark.parametrize(
    ("actor", "retries", "message"),
    [
        (faulty_actors.AlwaysKilled, 1, r"died 2 time.*\(id=20, .*it was killed.*Worker"),
        (faulty_actors.BrokenDevice, 0, r"died 1 time.*RuntimeError: the device fell off the bus"),
    ],
)
def test_a_recurring_fault_ends_the_job_with_its_cause(actor, retries, message):
    job = job_for("embed")
    ds = with_actor(
        actor, job, job.rows(32), batch_size=4, max_batch_retries=retries, group_by_adapter=False
    )
    with pytest.raises(ray.exceptions.RayError) as failure:
        ds.take_all()
    with pytest.raises(EngineDeadError, match=message):
        raise cause_of(failure.value)


def test_the_error_behind_a_failed_job_is_found_without_rays_wrappers():
    def refuse(batch):
        raise AdapterError("row 2: no such adapter\nA remedy.") from RequestError("inner")

    with pytest.raises(ray.exceptions.RayTaskError) as failure:
        ray.data.range(1).map_batches(refuse).take_all()
    assert repr(cause_of(failure.value)) == repr(AdapterError("row 2: no such adapter\nA remedy."))
    assert cause_of(OSError("another kind")) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"concurency": 2}, "did you mean 'concurrency'"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"concurrency": (3, 2)}, r"\(min, max\)"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"num_gpus": 2}, "one GPU"),
        ({"resources": {"disk": "fast"}}, r"resources\['disk'\] must be a number"),
        ({"engine_kwargs": {"device": "cuda"}}, "has no GPU"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"lora_modules": {"a": "org/a"}}, "no 'model' column.*'prompt', 'adapter'"),
    ],
)
def test_infer_refuses_bad_settings_on_the_driver(arguments, message):
    ds = ray.data.from_items([{"prompt": "a", "adapter": "a"}])
    with pytest.raises(ConfigError, match=message):
        infer(ds, "/no/such/model", **arguments)


def test_infer_names_a_resource_that_no_node_has(caplog):
    ds = ray.data.from_items([{"prompt": "a"}])
    infer(ds, "/no/such/model")
    assert not [record for record in caplog.records if record.name == "raylora"]
    infer(ds, "/no/such/model", resources={"typo": 1})
    assert "no node of this Ray cluster has typo=1 (they have: CPU=2)" in caplog.text


def test_a_pool_with_a_range_of_sizes_grows(tmp_path):
    """As the plugin's `concurrency=2` asks."""
    job = job_for("embed")
    rows = job.rows(48)
    results = with_actor(
        faulty_actors.HeldUntilTwo,
        job,
        rows,
        concurrency=(1, 2),
        batch_size=1,
        max_concurrent_batches=8,
        runtime_env={"env_vars": {"FAULT_MARKER": str(tmp_path)}},
    ).take_all()
    job.assert_each_once(results, rows)
    assert len({result["pid"] for result in results}) == 2


def test_infer_accepts_columns_that_only_later_rows_have():
    ds = ray.data.from_items([{"prompt": "a"}, {"prompt": "b", "model": "a"}])
    assert isinstance(infer(ds, "/no/such/model", lora_modules={"a": "org/a"}), ray.data.Dataset)


def config_for(job, **fields):
    return LoRAEngineProcessorConfig(
        model_source=job.model,
        task_type=job.task,
        dynamic_lora_loading_path=str(job.root),
        **fields,
    )


def test_a_ray_data_llm_chat_job_runs_after_changing_one_name():
    job, greedy = job_for("generate"), GREEDY | {"detokenize": False}
    config = config_for(
        job,
        engine_kwargs={"enable_lora": True, "max_lora_rank": 32, "tensor_parallel_size": 1},
        batch_size=4,
        concurrency=1,
        should_continue_on_error=True,
        tokenize_stage={"batch_size": 512, "num_cpus": 0.5},
        runtime_env={"env_vars": {"A_SETTING": "on"}},
    )

    def preprocess(row):
        assert os.environ["A_SETTING"] == "on"
        turns = [{"role": "user", "content": row["prompt"]}]
        turns += [{"role": "assistant", "content": "Well,"}] * (row["id"] == 1)
        return {"messages": turns, "sampling_params": greedy}

    def postprocess(row):
        assert row["time_taken_llm"] > 0 and row["batch_uuid"] and "max_tokens=4" in row["params"]
        assert row["request_id"] >= 0 and row["embeddings"] is None and "metrics" in row
        positions = [[{"token_id": t, **c} for t, c in at.items()] for at in row["logprobs"]]
        return {**row, "logprobs": positions, "answer": row["generated_text"]}

    rows = job.rows(5, ("alice", "bob", None, "nobody", "alice"))
    # Ray's own convention: a row that has failed already is left as it is.
    rows = [row | {"__inference_error__": "Earlier: lost" * (row["id"] == 4)} for row in rows]
    processor = build_processor(config, preprocess=preprocess, postprocess=postprocess)
    results = sorted(processor(ray.data.from_items(rows)).take_all(), key=lambda row: row["id"])

    for result in results[:3]:
        job.assert_exact(result, result["model"], list(result["prompt_token_ids"]))
        text = job.tokenizer.decode(result["generated_tokens"], skip_special_tokens=True)
        assert result["answer"] == text != ""
    assert results[0]["prompt"] == "<s>[user] row 0 says</s>[assistant] "
    assert results[1]["prompt"].endswith("[assistant] Well,")
    assert "nobody" in results[3]["__inference_error__"] and results[3].get("answer") is None
    assert results[4]["__inference_error__"] == "Earlier: lost"
    assert results[4]["generated_text"] is None


def test_a_ray_data_llm_vision_job_with_pictures_as_ray_stores_them():
    """Ray pickles a chat that holds a PIL image, and makes a tensor column of arrays."""
    job = picture_job()
    config = LoRAEngineProcessorConfig(
        model_source=job.model,
        dynamic_lora_loading_path=str(job.root),
        batch_size=16,
        prepare_multimodal_stage=True,
    )

    def preprocess(row):
        image = Image.open(io.BytesIO(row["scan"]["bytes"]))
        turns = chat({"type": "image_pil", "image_pil": image}) if row["id"] < 2 else chat()
        return {"messages": turns, "sampling_params": GREEDY}

    def postprocess(row):
        positions = [[{"token_id": t, **c} for t, c in at.items()] for at in row["logprobs"]]
        return {**row, "logprobs": positions}

    rows = [
        {"id": n, "model": name, "scan": {"bytes": png(n)}, "images": np.asarray(picture(n + 4))}
        for n, name in enumerate(("alice", "bob", "bob"))
    ]
    ds = ray.data.from_items(rows, override_num_blocks=1)
    results = build_processor(config, preprocess, postprocess)(ds).take_all()
    for row, seed in zip(sorted(results, key=lambda row: row["id"]), (0, 1, 6), strict=True):
        job.assert_exact(row, row["model"], [seed])
        assert QUESTION in row["prompt"] and len(row["prompt"]) < 200


def test_read_images_over_a_grey_picture_and_a_coloured_one(tmp_path):
    job, grey = picture_job(), picture(1).convert("L")
    picture(0).save(tmp_path / "a.png")
    grey.save(tmp_path / "b.png")
    ds = ray.data.read_images(str(tmp_path), include_paths=True)
    more = {"prompt_template": QUESTION, "default_adapter": "bob"}
    rows = sorted(infer(ds, **job.arguments(**more)).take_all(), key=lambda row: row["path"])
    for row, seen in zip(rows, (0, grey.convert("RGB")), strict=True):
        job.assert_exact(row, "bob", [seen])


def test_large_pictures_go_in_small_batches(monkeypatch):
    asked = {}
    monkeypatch.setattr(ray.data.Dataset, "map_batches", lambda ds, *_, **more: asked.update(more))
    ds = ray.data.from_items([{"image": bytes(4 << 20)}] * 2)
    infer(ds, "/no/such/model", prompt_template=QUESTION, group_by_adapter=False)
    assert asked["batch_size"] == 7


def test_a_ray_data_llm_classify_job_finds_its_result_in_embeddings():
    job = job_for("classify")
    rows = [row | {"label": "mine", "messages": "not a chat"} for row in job.rows(4)]
    processor = build_processor(
        config_for(job, chat_template_stage=False, detokenize_stage={"enabled": False}),
        postprocess=lambda row: {**row, "embeddings": row["embeddings"].tolist()},
    )
    results = processor(ray.data.from_items(rows)).take_all()
    job.assert_each_once(results, rows)
    assert all(np.array_equal(result["embeddings"], result["probs"]) for result in results)


def test_a_checkpointed_ray_data_llm_job_that_tokenizes_for_itself(tmp_path):
    job = job_for("generate")
    tokenizer, rows = job.tokenizer, job.rows(6)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")

    def tokenized(batch):
        return batch | {"tokenized_prompt": tokenizer(list(batch.pop("prompt")))["input_ids"]}

    processor = build_processor(
        config_for(job, chat_template_stage=False, tokenize_stage=False, detokenize_stage=False),
        preprocess=lambda row: {"sampling_params": GREEDY},
        preprocess_map_kwargs={"num_cpus": 0.5},
    )
    processor.log_input_column_names()
    context = ray.data.DataContext.get_current().copy()
    saved = tmp_path / "checkpoints"
    context.checkpoint_config = CheckpointConfig(
        id_column="id", checkpoint_path=str(saved), delete_checkpoint_on_success=False
    )
    with ray.data.DataContext.current(context):
        ds = ray.data.read_parquet(tmp_path / "in.parquet").map_batches(tokenized)
        processor(ds).write_parquet(tmp_path / "out")

    results = pq.read_table(tmp_path / "out").sort_by("id").to_pylist()
    for row, result in zip(rows, results, strict=True):
        job.assert_exact(result, row["model"], tokenizer(row["prompt"])["input_ids"])
    assert sorted(pq.read_table(saved)["id"].to_pylist()) == [row["id"] for row in rows]


def test_a_real_reranker_gives_cross_encoders_scores_through_the_plugin():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin has 3.7 million inhabitants.", "Otters hold hands as they sleep."]
    processor = build_processor(
        LoRAEngineProcessorConfig(model_source=name, task_type="score", chat_template_stage=False),
        preprocess=lambda row: {"text_1": query, "text_2": row["item"]},
        postprocess=lambda row: {"item": row["item"], "score": float(row["embeddings"][0])},
    )
    found = {row["item"]: row["score"] for row in processor(ray.data.from_items(passages)).take()}
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in passages])
    assert [found[text] for text in passages] == pytest.approx(expected, abs=1e-3)
    # The model declares no activation, so these are no probabilities.
    assert expected[0] > 5 and expected[1] < -5


def test_the_plugin_refuses_a_field_of_rays_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(
        plugin_settings, "RAYS_FIELDS", plugin_settings.RAYS_FIELDS - {"batch_size"}
    )
    assert build_processor(LoRAEngineProcessorConfig(model_source="org/model"))
    with pytest.raises(ConfigError, match="batch_size cannot be honoured"):
        build_processor(LoRAEngineProcessorConfig(model_source="org/model", batch_size=2))


def test_a_ray_without_its_key_value_store_refuses_infer_on_the_driver(monkeypatch):
    ds = ray.data.from_items([{"prompt": "a"}])
    with monkeypatch.context() as patch:
        patch.delattr("ray.experimental.internal_kv._internal_kv_del")
        with pytest.raises(ConfigError, match=r"infer needs .*_kv_del.*LoRAEngineStage"):
            infer(ds, "/no/such/model")


def test_the_plugin_takes_every_field_of_rays_config():
    assert vLLMEngineProcessorConfig.model_fields.keys() - plugin_settings.RAYS_FIELDS == set()
    config = LoRAEngineProcessorConfig(
        model_source="org/model",
        concurrency=(2, 3),
        max_pending_requests=50,
        log_engine_metrics=False,
        chat_template_stage={"chat_template": "{{ a }}"},
        placement_group_config={"bundles": [{"CPU": 2, "GPU": 1, "fast_disk": 1}]},
    )
    processor = build_processor(config, builder_kwargs={"chat_template_kwargs": {"a": 1}})
    assert processor._stage == StageSettings(
        "org/model",
        chat_template_kwargs={"a": 1, "chat_template": "{{ a }}"},
        engine_kwargs={"max_queued_requests": 50},
        log_engine_metrics=False,
    )
    assert processor._pipeline == PipelineSettings(
        (2, 3), num_cpus=2, num_gpus=1, resources={"fast_disk": 1}
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"engine_kwargs": {"pipeline_parallel_size": 2}}, "pipeline_parallel_size"),
        ({"engine_kwargs": {"quantization": "awq"}}, "quantization"),
        ({"engine_kwargs": {"hf_overrides": {}}}, "hf_overrides"),
        ({"engine_kwargs": {"enable_lora": False}}, "enable_lora"),
        ({"tokenize_stage": {"model_source": "org/other"}}, "tokenize_stage.model_source"),
        ({"detokenize_stage": {"model_source": "org/other"}}, "detokenize_stage.model_source"),
        ({"placement_group_config": {"bundles": [{"GPU": 1}] * 2}}, "placement_group_config"),
    ],
)
def test_the_plugin_names_what_it_cannot_honour(fields, name):
    with pytest.raises(ConfigError, match=f"{name}.*cannot be honoured"):
        build_processor(LoRAEngineProcessorConfig(model_source="org/model", **fields))
