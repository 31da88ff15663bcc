"""Task x entry x engine settings: what comes out of Ray reflects the adapter that was named."""

import json
from itertools import product

import pytest
import ray.data
import torch

import raylora
from release_tests import parity
from release_tests.effects import EFFECTS
from release_tests.models import MODELS, adapter_root

# Small batches, so that later ones find earlier ones' adapters loaded and prefixes cached.
BATCH_SIZE = 5
GREEDY = {"temperature": 0, "max_tokens": 20, "logprobs": 5}
SETTINGS = {
    "defaults": {},
    "multi_step": {"num_scheduler_steps": 8, "enable_prefix_caching": True},
    "one_slot": {"max_loras": 1, "max_cpu_loras": 1},
    "two_ranks": {"tensor_parallel_size": 2},
}


def through_map_batches(ds, task, engine_kwargs, gpus):
    return ds.map_batches(
        raylora.LoRAEngineStage,
        fn_constructor_kwargs={
            "model": MODELS[task],
            "task_type": task,
            "dynamic_lora_loading_path": str(adapter_root(task)),
            "engine_kwargs": engine_kwargs,
        },
        batch_size=BATCH_SIZE,
        num_gpus=engine_kwargs.get("tensor_parallel_size", 1) if gpus else 0,
        compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=2),
    )


def through_build_processor(ds, task, engine_kwargs, gpus):
    from ray.data.llm import build_processor

    config = raylora.LoRAEngineProcessorConfig(
        model_source=MODELS[task],
        task_type=task,
        dynamic_lora_loading_path=str(adapter_root(task)),
        engine_kwargs=engine_kwargs,
        chat_template_stage=task == "generate",
        batch_size=BATCH_SIZE,
        max_concurrent_batches=2,
        concurrency=1,
    )
    return build_processor(config)(ds)


ENTRIES = {"map_batches": through_map_batches, "build_processor": through_build_processor}
# The other tasks' models are encoders, which are not divided.
MATRIX = [
    (task, entry, setting)
    for task, entry, setting in product(MODELS, ENTRIES, SETTINGS)
    if task == "generate" or setting != "two_ranks"
]
# Each task, entry and setting at least once, in five actors.
SMOKE = [
    ("generate", "build_processor", "multi_step"),
    ("generate", "map_batches", "two_ranks"),
    ("embed", "map_batches", "one_slot"),
    ("classify", "map_batches", "defaults"),
    ("score", "build_processor", "one_slot"),
]


def pytest_generate_tests(metafunc):
    smoke = metafunc.config.getoption("--smoke-test")
    metafunc.parametrize(("task", "entry", "setting"), SMOKE if smoke else MATRIX)


def compute(task, entry, engine_kwargs, gpus):
    """Every effect's inputs under each adapter and the base, as (adapter, row, result)."""
    adapters = [*dict.fromkeys(effect.adapter for effect in EFFECTS[task]), None]
    inputs = {json.dumps(row): row for effect in EFFECTS[task] for row in effect.inputs()}
    # Neighbouring rows have the same prompt and different adapters.
    requests = list(product(inputs.values(), adapters))
    params = {"sampling_params": GREEDY} if task == "generate" else {}
    rows = [{"id": i, "model": name, **row, **params} for i, (row, name) in enumerate(requests)]

    ds = ray.data.from_items(rows, override_num_blocks=1)
    output = ENTRIES[entry](ds, task, engine_kwargs, gpus)
    tables = output.iter_batches(batch_format="pyarrow", batch_size=None)
    results = sorted((r for table in tables for r in table.to_pylist()), key=lambda r: r["id"])
    assert [result["id"] for result in results] == list(range(len(rows)))
    return [(name, row, result) for (row, name), result in zip(requests, results, strict=True)]


def test_results_reflect_the_adapter(task, entry, setting, gpus, pytestconfig, record_property):
    ranks = SETTINGS[setting].get("tensor_parallel_size", 1)
    if gpus and all(node["Resources"].get("GPU", 0) < ranks for node in ray.nodes()):
        pytest.skip(f"no node has {ranks} GPUs")
    dtype = pytestconfig.getoption("--dtype")
    # Named outright, so that a GPU run cannot fall back to the CPU and pass.
    engine_kwargs = {**SETTINGS[setting], "device": "cuda" if gpus else "cpu", "dtype": dtype}
    computed = compute(task, entry, engine_kwargs, gpus)

    if dtype == "auto":
        # On a GPU that is one of the 16-bit types, of which this is the coarser.
        dtype = "bfloat16" if gpus else "float32"
    tolerance = parity.tolerance(task, computed, getattr(torch, dtype))
    record_property("device", engine_kwargs["device"])
    record_property("tolerance", tolerance)

    from_peft = []
    for adapter, row, result in computed:
        assert result["__inference_error__"] == ""
        assert result["lora_name"] == adapter
        assert result["lora_digest"] == parity.digest_of(task, adapter)
        assert result["num_input_tokens"] == len(parity.tokenize(task, row)["input_ids"])
        from_peft.append(parity.distance(task, row, result, adapter))
        assert from_peft[-1] <= tolerance, f"{row} under {adapter} is not PEFT's result"
    record_property("distance_from_peft", max(from_peft))

    by_request = {(adapter, json.dumps(row)): result for adapter, row, result in computed}
    from_base = []
    for effect in EFFECTS[task]:
        rows = effect.inputs()
        own, base = ([by_request[a, json.dumps(r)] for r in rows] for a in (effect.adapter, None))
        assert effect.outcome(own) == effect.expected, effect
        assert (effect.outcome(base) != effect.expected) == effect.flips, effect
        if effect.flips:
            pairs = zip(rows, own, strict=True)
            from_base.append(max(parity.distance(task, row, result, None) for row, result in pairs))
            assert from_base[-1] > 3 * tolerance, f"{effect} is too near the base's result"
    record_property("distance_from_base", min(from_base))
