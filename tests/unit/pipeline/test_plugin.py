"""Jobs in the shapes of Ray's own examples, after only the config's name has changed.

They run on the plugin's stage with no cluster. Ray's own CPU stages say what is right.
"""

import asyncio
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pydantic
import pytest
import torch
from ray.data.llm import (
    ChatTemplateStageConfig,
    DetokenizeStageConfig,
    PrepareMultimodalStageConfig,
    TokenizerStageConfig,
    build_processor,
)
from ray.llm._internal.batch.stages.chat_template_stage import ChatTemplateUDF
from ray.llm._internal.batch.stages.tokenize_stage import DetokenizeUDF, TokenizeUDF
from sentence_transformers import CrossEncoder

from raylora import ConfigError, LoRAEngineProcessorConfig
from raylora.pipeline.plugin.rows import LoRAEngineProcessorStage
from tests.support.picture_jobs import chat, picture_job
from tests.support.stage_jobs import GREEDY, job_for
from tests.support.tiny import MAX_POSITIONS
from tests.support.vision import picture, png

QUESTION = [{"role": "system", "content": "Add up."}, {"role": "user", "content": "2 + 5?"}]


def processor_for(job, preprocess=None, postprocess=dict, builder_kwargs=None, **fields):
    fields = {"model_source": job.model, "dynamic_lora_loading_path": str(job.root), **fields}
    config = LoRAEngineProcessorConfig(task_type=job.task, **fields)
    return build_processor(config, preprocess, postprocess, builder_kwargs=builder_kwargs)


def run(processor, rows):
    """What calling the processor does, on one batch and in this process."""
    rows = list(map(processor.preprocess or dict, map(dict, rows)))
    names = {name: None for row in rows for name in row}
    batch = pa.table({name: [row.get(name) for row in rows] for name in names})
    stage = LoRAEngineProcessorStage(**vars(processor._stage), **processor._switches)
    try:
        return list(map(processor.postprocess, asyncio.run(stage(batch)).to_pylist()))
    finally:
        stage.shutdown()


def through_rays(stages, model, row):
    async def through(stage, batch):
        return await anext(stage("data", [], model)(batch))

    batch = {"data": [dict(row)]}
    for stage in stages:
        batch = asyncio.run(through(stage, batch))
    return batch["data"][0]


def assert_exact(job, row):
    for name in ("logprobs", "prompt_logprobs"):
        if row[name] is not None:
            row = row | {name: [[{"token_id": t, **c} for t, c in at.items()] for at in row[name]]}
    job.assert_exact(row, row.get("model"), row["prompt_token_ids"])


@pytest.mark.parametrize("root", [True, False])
def test_a_lora_job_that_leaves_the_text_to_the_detokenize_stage(root):
    job = job_for("generate")
    name = "alice" if root else str(job.root / "alice")
    processor = processor_for(
        job,
        lambda row: {"messages": QUESTION, "sampling_params": GREEDY | {"detokenize": False}},
        lambda row: dict(answer=row["generated_text"], **row),
        dynamic_lora_loading_path=str(job.root) if root else None,
        engine_kwargs={"enable_lora": True, "max_lora_rank": 32, "max_loras": 1},
        batch_size=16,
        concurrency=1,
    )
    adapted, base = run(processor, [{"model": name}, {"model": job.model}])

    assert_exact(job, adapted | {"model": "alice", "lora_name": "alice"})
    assert_exact(job, base | {"model": None})
    for row in (adapted, base):
        rays = through_rays([ChatTemplateUDF, DetokenizeUDF], job.model, row)
        assert row["answer"] == rays["generated_text"] != ""
        assert row["prompt"] == rays["prompt"]


def test_stop_strings_and_the_limit_on_tokens():
    job = job_for("generate")
    digits = {"temperature": 0, "structured_outputs": {"regex": "abc[0-9]{40}"}}
    varied = [{"detokenize": False, "stop": ["bc"], "max_tokens": 8}, {"max_tokens": None}]
    rows = [{"model": "bob", "messages": QUESTION, "sampling_params": digits | v} for v in varied]
    stopped, unlimited = run(processor_for(job), rows)
    assert (stopped["generated_text"], stopped["finish_reason"]) == ("a", "stop")
    assert len(unlimited["generated_text"]) == 43


def test_with_the_tokenizer_stages_off_the_engine_gives_text_only_if_asked():
    job = job_for("generate")
    processor = processor_for(
        job,
        lambda row: {"messages": QUESTION, "sampling_params": GREEDY | {"detokenize": row["text"]}},
        tokenize_stage=TokenizerStageConfig(enabled=False),
        detokenize_stage=DetokenizeStageConfig(enabled=False),
    )
    text, ids_only = run(processor, [{"model": "bob", "text": text} for text in (True, False)])
    assert_exact(job, text)
    assert text["generated_tokens"] == ids_only["generated_tokens"]
    assert text["generated_text"] and not ids_only["generated_text"]


class Verdict(pydantic.BaseModel, extra="forbid"):
    right: bool
    sure: bool


def test_a_json_job_that_names_a_grammar_backend_in_half_precision():
    job = job_for("generate")
    constraint = {"json": Verdict.model_json_schema(), "disable_any_whitespace": True}
    params = {"temperature": 0.3, "max_tokens": 150, "detokenize": False}
    processor = processor_for(
        job,
        lambda row: {
            "messages": QUESTION,
            "sampling_params": params | {"structured_outputs": constraint},
        },
        lambda row: {"answer": row["generated_text"]},
        engine_kwargs={
            "structured_outputs_config": {"backend": "xgrammar"},
            "dtype": "half",
            "max_model_len": 256,
        },
    )
    for row in run(processor, [{"model": "alice"}, {"model": None}]):
        Verdict.model_validate_json(row["answer"])


def test_a_job_that_brings_its_own_tokens_and_keeps_its_messages(caplog):
    job = job_for("generate")
    off = dict.fromkeys(("chat_template_stage", "tokenize_stage", "detokenize_stage"), False)
    engine = {"max_model_len": 64, "trust_remote_code": True, "tokenizer_mode": "auto"}
    row = {"tokenized_prompt": [0, 50, 60], "messages": QUESTION, "sampling_params": GREEDY}
    (result,) = run(processor_for(job, engine_kwargs=engine, **off), [row | {"model": "bob"}])
    assert_exact(job, result)
    assert (result["prompt_token_ids"], result["messages"]) == ([0, 50, 60], QUESTION)
    assert result["generated_text"] and not caplog.text


def test_a_quickstart_that_wraps_its_prompt_and_sets_a_templates_variable(caplog):
    job = job_for("generate")
    template = "{{ messages[0].content }}{{ ' Think.' if enable_thinking }}"
    processor = processor_for(
        job,
        lambda row: {
            "messages": [{"role": "user", "content": row["prompt"]}],
            "sampling_params": GREEDY,
        },
        builder_kwargs={"chat_template_kwargs": {"enable_thinking": True}},
        chat_template_stage={"enabled": True, "chat_template": template},
    )
    (result,) = run(processor, [{"model": "alice", "prompt": "Why?"}])
    assert_exact(job, result)
    assert result["prompt"] == "Why? Think." and not caplog.text


def test_a_prompt_that_the_chat_does_not_hold_is_named_as_ignored(caplog):
    job = job_for("generate")
    row = {"model": None, "prompt": "Why?", "messages": QUESTION, "sampling_params": GREEDY}
    (result,) = run(processor_for(job), [row])
    assert "Why?" not in result["prompt"] and "'prompt' is ignored" in caplog.text


@pytest.mark.parametrize("task", ["embed", "classify", "score"])
def test_a_pooled_chat_has_rays_tokens(task):
    job = job_for(task)
    chats = [QUESTION, [*QUESTION, {"role": "assistant", "content": "7"}], QUESTION[:1]]
    rows = [{"model": "alice", "messages": chat} for chat in chats]
    for row, result in zip(rows, run(processor_for(job), rows), strict=True):
        rays = through_rays([ChatTemplateUDF, TokenizeUDF], job.model, row)
        # Both the template and the tokenizer write BOS, and only Ray keeps the two.
        assert rays["tokenized_prompt"] == [job.tokenizer.bos_token_id, *result["prompt_token_ids"]]
        assert_exact(job, result)


@pytest.mark.parametrize("task", ["embed", "classify"])
def test_a_pooling_job_on_plain_text(task):
    job = job_for(task)
    processor = processor_for(
        job,
        lambda row: {"prompt": row["text"]},
        engine_kwargs={
            "enable_prefix_caching": False,
            "enable_chunked_prefill": False,
            "max_model_len": 256,
            "enforce_eager": True,
        },
        chat_template_stage=False,
        detokenize_stage=False,
    )
    (result,) = run(processor, [{"model": "bob", "text": "A sentence."}])
    assert_exact(job, result)
    assert result["prompt"] == "A sentence." and result["embeddings"].dtype == "float32"
    if task == "classify":
        assert result["embeddings"].tolist() == result["probs"]


@pytest.mark.parametrize("task", ["classify", "score"])
def test_embeddings_holds_the_activation_that_a_cross_encoder_declares(task, tmp_path):
    model = Path(shutil.copytree(job_for("score").model, tmp_path / "model"))
    # Real cross-encoders have none, and CrossEncoder would put the pair through it.
    (model / "chat_template.jinja").unlink()
    config = json.loads((model / "config.json").read_text())
    config["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    (model / "config.json").write_text(json.dumps(config))
    encoded = job_for("score").tokenizer("a query", "a passage")
    row = {"text_1": "a query", "text_2": "a passage"} if task == "score" else {"prompt": "a query"}
    processor = build_processor(
        LoRAEngineProcessorConfig(model_source=str(model), task_type=task), postprocess=dict
    )
    (result,) = run(processor, [row | {"logits": "mine"}])

    peer = CrossEncoder(str(model), device="cpu")
    if task == "score":
        assert result["prompt_token_ids"] == encoded["input_ids"]
        expected = peer.predict([("a query", "a passage")])[0]
    else:
        expected = peer.model(torch.tensor([result["prompt_token_ids"]])).logits.item()
    assert result["embeddings"].tolist() == pytest.approx([expected], abs=1e-4)
    assert (result["logits"], result["raylora_logits"]) == ("mine", result["embeddings"].tolist())


@pytest.mark.parametrize("own", [{}, {"label": "gold"}])
def test_a_second_processor_replaces_the_firsts_results_and_none_of_the_users(own):
    job = job_for("classify")
    processor = processor_for(job, chat_template_stage=False)
    (first,) = run(processor, [{"model": "alice", "prompt": "One text.", **own}])
    again = {"model": "bob", "prompt": "Another."}
    (second,) = run(processor, [first | again | {"embeddings": first["embeddings"].tolist()}])
    (alone,) = run(processor, [again | own])
    assert second.keys() == alone.keys()
    for name in ("label", "probs", "logits", "lora_digest", *(["raylora_label"] if own else [])):
        assert second[name] == alone[name]
    assert second["logits"] != first["logits"] and (second["label"] == "gold") == bool(own)


SIZED = {"batch_size": 256, "concurrency": (2, 8), "num_cpus": 0.5, "memory": 1e9}


@pytest.mark.parametrize(
    "fields",
    [
        {"engine_kwargs": {"model": "org/model"}},
        {"engine_kwargs": {"load_format": "runai_streamer"}},
        {"engine_kwargs": {"model_loader_extra_config": {"concurrency": 16}}},
        {"engine_kwargs": {"structured_outputs_config": {"backend": "guidance"}}},
        {"engine_kwargs": {"guided_decoding_backend": "xgrammar"}},
        {"engine_kwargs": {"distributed_executor_backend": "ray", "pipeline_parallel_size": 1}},
        {"engine_kwargs": {"disable_log_stats": True, "enable_log_requests": True}},
        {"engine_kwargs": {"compilation_config": {"level": 0}, "async_scheduling": True}},
        {"chat_template_stage": {"enabled": True, **SIZED}, "tokenize_stage": SIZED},
        {"chat_template_stage": ChatTemplateStageConfig(batch_size=128, model_source="org/model")},
        {"detokenize_stage": {"runtime_env": {"env_vars": {"A": "b"}}, **SIZED}},
    ],
)
def test_a_setting_with_no_bearing_on_results_is_passed_over(fields, caplog):
    plain, varied = (
        build_processor(LoRAEngineProcessorConfig(model_source="org/model", **given))
        for given in ({}, fields)
    )
    assert (varied._stage, varied._pipeline) == (plain._stage, plain._pipeline)
    assert varied._switches == plain._switches and not caplog.text


def test_settings_for_memory_and_scale_reach_the_engine_and_its_pool(caplog):
    engine = {
        "max_model_len": MAX_POSITIONS,
        "max_num_batched_tokens": 2048,
        "enable_chunked_prefill": True,
        "gpu_memory_utilization": 0.85,
        "block_size": 16,
    }
    config = LoRAEngineProcessorConfig(
        model_source="s3://bucket/model/",
        engine_kwargs=engine | {"model": "org/other"},
        concurrency=10,
        max_concurrent_batches=4,
        max_tasks_in_flight_per_actor=16,
        accelerator_type="L4",
        placement_group_config={"bundle_per_worker": {"GPU": 1}, "strategy": "STRICT_PACK"},
    )
    processor = build_processor(config)
    stage, pool = processor._stage, processor._pipeline
    assert (stage.model, stage.engine_kwargs) == ("s3://bucket/model/", engine)
    assert "engine_kwargs['model'] is ignored" in caplog.text
    assert (pool.concurrency, pool.num_gpus, pool.accelerator_type) == ((1, 10), 1, "L4")
    assert (pool.max_concurrent_batches, pool.max_tasks_in_flight_per_actor) == (4, 16)


@pytest.mark.parametrize(
    ("group", "refused"),
    [
        ({"bundles": [{"GPU": 1, "CPU": 2}] * 2, "strategy": "PACK"}, None),
        ({"bundle_per_worker": {"GPU": 1, "CPU": 2}}, None),
        ({"bundles": [{"GPU": 2, "CPU": 4}]}, None),
        ({"bundles": [{"GPU": 1}] * 3}, "3 bundles"),
        ({"bundles": [{"GPU": 1}]}, "2 whole GPUs"),
        ({"bundles": [{"GPU": 1}] * 2, "strategy": "STRICT_SPREAD"}, "on one node"),
    ],
)
def test_an_engine_of_two_ranks_takes_its_bundles_together(group, refused):
    config = LoRAEngineProcessorConfig(
        model_source="org/model",
        engine_kwargs={"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
        placement_group_config=group,
    )
    if refused:
        with pytest.raises(ConfigError, match=refused):
            build_processor(config)
    else:
        pool = build_processor(config)._pipeline
        assert (pool.num_gpus, pool.num_cpus) == (2, 4)


def test_rays_forms_of_a_row_with_images(tmp_path, caplog):
    job = picture_job()
    (tmp_path / "1.png").write_bytes(png(1))
    allowed = {"allowed_local_media_path": str(tmp_path), "trust_remote_code": True}
    config = LoRAEngineProcessorConfig(
        model_source=job.model,
        dynamic_lora_loading_path=str(job.root),
        engine_kwargs={"limit_mm_per_prompt": {"image": 1}},
        prepare_multimodal_stage=PrepareMultimodalStageConfig(model_config_kwargs=allowed),
        should_continue_on_error=True,
    )
    processor = build_processor(config)
    assert (processor._pipeline.batch_size, processor._pipeline.max_concurrent_batches) == (32, 8)
    by_file = {"type": "image_url", "image_url": {"url": (tmp_path / "1.png").as_uri()}}
    rows = [
        {"messages": chat({"type": "image_pil", "image_pil": picture(1)})},
        {"messages": chat({"type": "image", "image": picture(1)}), "images": [png(0)]},
        {"messages": chat(by_file)},
        {"messages": chat(), "multimodal_data": {"image": [picture(1)]}},
        {"messages": chat()},
        {"messages": chat(by_file, by_file)},
        {"messages": chat({"type": "video_url", "video_url": {"url": "file:///a.mp4"}})},
    ]
    # The dataset's own column, from which `preprocess` would have made the chat.
    shared = {"model": "bob", "sampling_params": GREEDY, "image": {"bytes": png(0), "path": None}}
    rows = [row | shared for row in rows]
    stage = LoRAEngineProcessorStage(**vars(processor._stage), **processor._switches)
    batch = {name: [row.get(name) for row in rows] for each in rows for name in each}
    columns = asyncio.run(stage(batch))
    stage.shutdown()
    results = pa.table({name: columns[name] for name in columns.keys() - batch.keys()}).to_pylist()
    for row, seeds in zip(results, [[1]] * 4 + [[]], strict=False):
        job.assert_exact(row, "bob", seeds)
    assert caplog.text.count("as in Ray its 'image' is only passed through") == 1
    too_many, video = (row["__inference_error__"] for row in results[5:])
    assert "limit_mm_per_prompt" in too_many and "video" in video


def test_the_settings_of_rays_multimodal_stage():
    def built(**fields):
        return build_processor(LoRAEngineProcessorConfig(model_source="org/model", **fields))

    def with_kwargs(given, **fields):
        return built(prepare_multimodal_stage={"model_config_kwargs": given}, **fields)

    assert built(has_image=True)._pipeline == built(prepare_multimodal_stage=True)._pipeline
    hosts = {"allowed_media_domains": ["example.com"]}
    assert with_kwargs(hosts | {"dtype": "float32"})._stage.engine_kwargs == hosts
    with pytest.raises(ConfigError, match="give allowed_media_domains two values"):
        with_kwargs(hosts, engine_kwargs={"allowed_media_domains": ["example.org"]})
    with pytest.raises(ConfigError, match="did you mean 'allowed_media_domains'"):
        with_kwargs({"allowed_media_domain": []})
