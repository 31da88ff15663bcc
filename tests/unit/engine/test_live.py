"""`load_adapter`: a trainer's weights run as a folder's do, and each row on its own version."""

import asyncio
import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import peft
import pytest
import torch

from raylora import LLM, AdapterError, AsyncLLM, EngineAsleepError, LoRARequest, SamplingParams
from raylora.adapters.adapter import Adapter
from raylora.adapters.sources import AdapterSources
from raylora.adapters.sources.live import LiveSource, live_request, snapshot
from tests.support.adapter_files import request, train
from tests.support.parity import assert_exact
from tests.support.steering import final, one_step_for_each_release, wait_until
from tests.support.tiny import adapted, load_base, save_adapter, tiny_model

pytestmark = pytest.mark.usefixtures("small_heap")

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
PROMPT = "A prompt that fills two blocks of the cache"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Models, each with the folder that it saved."""
    folders = [tmp_path_factory.mktemp("version") for _ in range(3)]
    return [(train(tiny_model(), folder, seed), folder) for seed, folder in enumerate(folders)]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), max_lora_rank=8) as llm:
        yield llm


def wait_until_freed(llm):
    def held():
        stats = llm.stats()
        return stats.live_adapter_bytes + stats.host_adapter_bytes + stats.device_adapter_bytes

    wait_until(lambda: not held())


def test_it_is_a_copy_with_a_folders_digest_and_writes_nothing(tmp_path, monkeypatch):
    options = {"use_dora": True, "modules_to_save": ["lm_head"]}
    model = train(tiny_model(), tmp_path / "saved", **options).train()
    base, another = tiny_model(), adapted(load_base(tiny_model()))
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(empty))
    monkeypatch.chdir(empty)
    with LLM(base, lora_cache_dir=str(empty), max_cpu_loras=1) as llm:
        first = llm.load_adapter("a/b @c", model)
        second = llm.load_adapter("raw", model.state_dict(), model.peft_config["default"])
        assert first == live_request("a/b @c", snapshot(model)) and first.lora_name == "a/b @c"
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        other = llm.load_adapter("evicts the others", another)
        outputs = llm.generate([PROMPT] * 3, GREEDY, [first, second, request(tmp_path / "saved")])
        assert llm.generate(PROMPT, GREEDY, other)[0].outputs != outputs[0].outputs
    assert not list(empty.iterdir()) and not llm.stats().live_adapter_bytes
    for output in outputs:
        assert output.lora_digest == AdapterSources().digest(str(tmp_path / "saved"))
        assert_exact(output, base, tmp_path / "saved")


def test_a_bare_config_and_transformers_own_adapter(llm, tmp_path):
    model, config = load_base(tiny_model()), {"r": 4, "lora_alpha": 8, "target_modules": ["v_proj"]}
    model.add_adapter(peft.LoraConfig(**config, init_lora_weights=False))
    requests = [llm.load_adapter("a", model), llm.load_adapter("b", model.state_dict(), config)]
    for output in llm.generate([PROMPT] * 2, GREEDY, requests):
        assert_exact(output, tiny_model(), save_adapter(model, tmp_path))


def test_a_request_runs_its_own_version_or_fails(llm, versions):
    (first, first_folder), (second, second_folder), _ = versions
    old = llm.load_adapter("policy", first)
    assert llm.generate([PROMPT] * 2, GREEDY, old)[1].num_cached_tokens == 32
    kept = llm.load_adapter("kept", first)
    new = llm.load_adapter("policy", second)
    forged = LoRARequest("policy", 1, "live://policy")
    rows = llm.generate([PROMPT] * 4, GREEDY, [old, forged, new, kept], return_exceptions=True)
    for error in rows[:2]:
        assert isinstance(error, AdapterError) and "policy: this request is for ano" in str(error)
    assert (rows[2].num_cached_tokens, rows[3].num_cached_tokens) == (0, 32)
    assert_exact(rows[2], tiny_model(), second_folder)
    assert_exact(rows[3], tiny_model(), first_folder)

    llm.unload_adapter(old)
    assert llm.generate(PROMPT, GREEDY, replace(new, lora_name="x"))[0].outputs == rows[2].outputs
    llm.unload_adapter(new)
    llm.unload_adapter(new)
    llm.unload_adapter("kept")
    for gone in (new, kept):
        with pytest.raises(AdapterError, match="has been unloaded"):
            llm.generate(PROMPT, GREEDY, gone)
    with pytest.raises(AdapterError, match="kept: none is loaded"):
        llm.unload_adapter("kept")
    with pytest.raises(AdapterError, match="takes what load_adapter returned"):
        llm.unload_adapter(request(first_folder))


@pytest.mark.parametrize("asleep", [False, True])
def test_a_bad_version_raises_and_leaves_the_last_one(llm, versions, asleep):
    model, folder = versions[0]
    weights, config = peft.get_peft_model_state_dict(model), model.peft_config["default"]
    key = next(iter(weights))
    good = llm.load_adapter("policy", model)
    held = llm.stats().live_adapter_bytes
    if asleep:
        llm.sleep()
    for arguments, cause in [
        ((weights | {key: weights[key] * torch.nan}, config), "NaN or infinite"),
        ((weights | {key: weights[key].long()}, config), "stored as torch.int64"),
        ((weights | {key: weights[key][:, 1:]}, config), "shape"),
        (({k: v for k, v in weights.items() if "k_proj" not in k}, config), "missing"),
        (({}, config), "holds no tensors"),
        ((weights, replace(config, lora_alpha=0)), "lora_alpha"),
        ((adapted(load_base(tiny_model()), r=9, use_dora=True),), "above max_lora_rank=8"),
        ((peft.get_peft_model(load_base(tiny_model()), peft.IA3Config()),), "only LoRA"),
    ]:
        with pytest.raises(AdapterError, match=f"^adapter policy: .*{cause}"):
            llm.load_adapter("policy", *arguments)
    with pytest.raises(AdapterError, match="name must be a text"):
        llm.load_adapter(model, "policy")
    llm.wake_up()
    assert llm.stats().live_adapter_bytes == held
    assert_exact(llm.generate(PROMPT, GREEDY, good)[0], tiny_model(), folder)


def test_rows_that_run_or_wait_finish_on_their_version(versions, either_pace):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}

    def submit(prompt, lora_request):
        return asyncio.create_task(final(llm.generate(prompt, GREEDY, "id", lora_request)))

    async def main():
        rows = []
        with one_step_for_each_release():
            for model, folder in versions:
                current = await llm.load_adapter("policy", model)
                rows += [(submit(prompt, current), folder) for prompt in (PROMPT, chat, PROMPT)]
                cancelled = submit(PROMPT, current)
            await llm.unload_adapter(current)
            cancelled.cancel()
            assert not any(row.done() for row, _ in rows)
        return [(await row, folder) for row, folder in rows]

    with AsyncLLM(tiny_model(), max_queued_requests=2) as llm:
        outputs = asyncio.run(main())
        wait_until_freed(llm)
    for output, folder in outputs:
        assert output.lora_digest == AdapterSources().digest(str(folder))
        assert_exact(output, tiny_model(), folder)


def test_a_cancelled_row_frees_its_replaced_version(versions, either_pace):
    async def main():
        current = await llm.load_adapter("policy", versions[0][0])
        with one_step_for_each_release():
            row = asyncio.create_task(final(llm.generate(PROMPT, GREEDY, "id", current)))
            await asyncio.to_thread(wait_until, lambda: llm.stats().leases)
            await llm.unload_adapter(current)
            row.cancel()
            await asyncio.wait([row])

    with AsyncLLM(tiny_model()) as llm:
        asyncio.run(main())
        wait_until_freed(llm)


def test_updates_and_sleeps_beside_other_threads_give_no_wrong_row(versions):
    files, stop, outputs = [snapshot(model) for model, _ in versions], threading.Event(), []

    def roll_out():
        while not stop.wait(0.001):
            try:
                outputs.extend(llm.generate([PROMPT] * 3, GREEDY, requests, return_exceptions=True))
            except EngineAsleepError:
                continue

    requests = [live_request("policy", each) for each in files]
    with LLM(tiny_model(), max_cpu_loras=1, max_loras=1) as llm, ThreadPoolExecutor(2) as threads:
        running = [threads.submit(roll_out) for _ in range(2)]
        try:
            for update in range(12):
                llm.load_adapter("policy", files[update % 3])
                if update == 6:
                    llm.sleep()
                    llm.wake_up()
                wanted = llm.stats().generated_tokens + 8
                wait_until(lambda: llm.stats().generated_tokens >= wanted)  # noqa: B023
        finally:
            stop.set()
        assert not any(each.result() for each in running)
        llm.unload_adapter("policy")
        wait_until_freed(llm)
    ran = [output for output in outputs if not isinstance(output, AdapterError)]
    assert {output.lora_request for output in ran} == set(requests)
    for output in ran:
        assert_exact(output, tiny_model(), versions[requests.index(output.lora_request)][1])


@pytest.mark.parametrize(("family", "updates"), [("llama", 500), ("lfm2", 8)])
def test_updates_leave_memory_level(family, updates):
    base = tiny_model(family, **{"num_hidden_layers": 1} if family == "llama" else {})
    model = adapted(load_base(base), target_modules=["q_proj"])
    weights, config = peft.get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    params, digests = replace(GREEDY, max_tokens=1), set()

    def accounts():
        engine, stats = llm._engine, llm.stats()
        scheduler, queues = engine.loop.scheduler, engine.adapters._queues
        blocks, states = scheduler._blocks, scheduler._states
        return (
            *(stats.live_adapter_bytes, stats.host_adapter_bytes, stats.device_adapter_bytes),
            *(blocks._untouched, len(blocks._by_hash), states and len(states._snapshots)),
            *(len(queues._digests), len(engine.loop.runner.model.slots)),
        )

    def objects():
        gc.collect()
        return sum(type(each) in (Adapter, LiveSource) for each in gc.get_objects())

    before = objects()
    with LLM(base) as llm:
        levels = set()
        for _ in range(updates):
            next(iter(weights.values())).add_(0.001)
            (output,) = llm.generate(PROMPT, params, llm.load_adapter("policy", weights, config))
            digests.add(output.lora_digest)
            assert output.num_cached_tokens == 0
            levels.add(accounts())
        assert len(digests) == updates and len(levels) == 1 and all(levels.pop()[:5])
        assert objects() - before == 2


def test_a_model_that_could_also_pool_keeps_its_adapters_when_it_generates(versions, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaModel"]}))
    model, folder = versions[0]
    with LLM(base) as llm:
        live = llm.load_adapter("policy", model)
        llm.sleep()
        with pytest.raises(EngineAsleepError):
            llm.generate(PROMPT, GREEDY, live)
        llm.wake_up()
        assert_exact(llm.generate(PROMPT, GREEDY, live)[0], tiny_model(), folder)
