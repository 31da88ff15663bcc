"""`sleep` frees all that the engine computes with, and after `wake_up` nothing has changed."""

import asyncio
import gc
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from raylora import (
    LLM,
    AdapterError,
    AsyncLLM,
    ConfigError,
    EngineAsleepError,
    EngineDeadError,
    SamplingParams,
)
from raylora.kernels.cpu.backend import CPUKernels
from tests.support import device_cases
from tests.support.adapter_files import request, train
from tests.support.parity import assert_exact
from tests.support.steering import failing_inside_steps, final, one_step_for_each_release
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("small_heap")

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)


def tensors():
    return sum(type(each) in (torch.Tensor, torch.nn.Parameter) for each in gc.get_objects())


def test_sleep_leaves_no_tensor_or_thread_and_waking_changes_no_result(tmp_path):
    model, folders = tiny_model(), [None, *(tmp_path / name for name in "abc")]
    _, live, late = (train(model, folder, i, use_dora=True) for i, folder in enumerate(folders[1:]))
    with LLM(model) as llm:  # The kernels keep a few small tables for the process.
        llm.generate("Hello", GREEDY)
    gc.collect()
    threads, before = set(threading.enumerate()), tensors()
    with LLM(model, enable_sleep_mode=True) as llm:
        requests = [None, request(folders[1]), llm.load_adapter("live", live)]
        first, awake = llm.generate(["Hello"] * 3, GREEDY, requests), llm.stats()
        llm.sleep(level=2)
        llm.sleep()
        assert tensors() <= before and set(threading.enumerate()) <= threads
        asleep = llm.stats()
        assert asleep.kv_blocks == asleep.device_adapter_bytes == asleep.host_adapter_bytes == 0
        assert (asleep.steps, asleep.live_adapter_bytes) == (awake.steps, awake.live_adapter_bytes)
        with pytest.raises(EngineAsleepError, match="call wake_up"):
            llm.generate("Hello", return_exceptions=True)
        assert llm.is_sleeping() and not llm.errored and llm.reset_prefix_cache()

        added = llm.load_adapter("late", late)
        with pytest.raises(AdapterError, match=r"adapter live: .*leftover"):
            llm.load_adapter("live", train(tiny_model("gpt2"), tmp_path / "other"))
        with torch.autocast("cpu"), torch.device("meta"):
            llm.wake_up()
        llm.wake_up()
        second = llm.generate(["Hello"] * 3, GREEDY, requests)
        assert llm.stats().generated_tokens == 2 * awake.generated_tokens
        last = llm.generate("Hello", GREEDY, added)
    assert [output.outputs for output in second] == [output.outputs for output in first]
    for output, folder in zip(second + last, folders, strict=True):
        assert_exact(output, model, folder)


def test_on_the_triton_kernels(tmp_path):
    device_cases.check_sleeping(tmp_path, "cpu", torch.float32)


def test_a_classifier_with_a_live_head_wakes(tmp_path):
    model = tiny_model("bert")
    with LLM(model, "classify") as llm:
        llm.sleep()
        live = llm.load_adapter("a", train(model, tmp_path, task="classify", labels=3))
        llm.wake_up()
        (output,) = llm.encode("Hello", lora_request=live)
    assert output.outputs.data.shape == (3,)
    assert_exact(output, model, tmp_path, "classify")


def test_a_seeded_engine_does_not_draw_the_same_samples_after_each_wake():
    params, runs = SamplingParams(max_tokens=8, ignore_eos=True), []
    for sleeps in (False, True):
        with LLM(tiny_model(), seed=1) as llm:
            first = llm.generate("Hello", params)[0].outputs
            if sleeps:
                llm.sleep()
                llm.wake_up()
            runs.append([first, llm.generate("Hello", params)[0].outputs])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_rows_in_flight_or_queued_finish_first_and_the_event_loop_goes_on(tmp_path):
    train(tiny_model(), tmp_path)

    def row():
        return final(llm.generate("Hello", GREEDY, "id", request(tmp_path)))

    async def main():
        with one_step_for_each_release():
            rows = [asyncio.create_task(row()) for _ in range(3)]
            sleeping = asyncio.create_task(llm.sleep())
            while not await llm.is_sleeping():
                await asyncio.sleep(0.001)
            with pytest.raises(EngineAsleepError):
                await row()
            assert not sleeping.done()
        await sleeping
        outputs = await asyncio.gather(*rows)
        await llm.check_health()
        await llm.wake_up()
        # A stream that is still open holds nothing up.
        async for _ in llm.generate("Hello", GREEDY, "id", stream=True):
            await llm.sleep()
        await llm.wake_up()
        return [*outputs, await row()]

    with AsyncLLM(tiny_model(), max_queued_requests=1) as llm:
        for output in asyncio.run(main()):
            assert_exact(output, tiny_model(), tmp_path)


def test_vllms_arguments():
    with LLM(tiny_model()) as llm:
        for arguments, cause in [
            ({"level": 0}, "no pause"),
            ({"level": "deep"}, "level must be 1 or 2"),
            ({"mode": "abort"}, "finish first"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                llm.sleep(**arguments)
        llm.wake_up(["weights", "kv_cache"])
        for first, second in [("weights", "kv_cache"), ("kv_cache", "weights")]:
            llm.sleep(1, "wait")
            with pytest.raises(ConfigError, match="did you mean 'weights'"):
                llm.wake_up(["weight"])
            llm.wake_up(tags=[first])
            assert llm.is_sleeping()
            llm.wake_up(tags=[second, "scheduling"])
            assert not llm.is_sleeping()
        assert_exact(llm.generate("Hello", GREEDY)[0], tiny_model(), None)


def test_a_wake_that_finds_the_memory_taken_holds_none_and_can_be_retried(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    with LLM(tiny_model()) as llm:
        llm.sleep()
        before = tensors()
        with monkeypatch.context() as patch, pytest.raises(ConfigError) as failure:
            patch.setattr(CPUKernels, "new_cache", no_room)
            llm.wake_up()
        assert failure.match("can be retried: the memory .* is still taken")
        assert llm.is_sleeping() and tensors() <= before
        llm.wake_up()
        assert_exact(llm.generate("Hello", GREEDY)[0], tiny_model(), None)


def test_it_never_wakes_on_another_base(tmp_path, monkeypatch):
    weights = Path(shutil.copytree(tiny_model(), tmp_path / "base"), "model.safetensors")
    monkeypatch.chdir(tmp_path)
    with LLM("base") as llm:
        monkeypatch.chdir("/")
        weights.rename(tmp_path / "aside")
        with pytest.raises(ConfigError, match=r"model\.safetensors in .* has changed or gone"):
            llm.sleep()
        assert not llm.is_sleeping()
        os.link(tmp_path / "aside", weights)
        llm.sleep()
        weights.unlink()
        weights.write_bytes((tmp_path / "aside").read_bytes()[:-4] + bytes(4))
        with pytest.raises(ConfigError, match="has changed or gone"):
            llm.wake_up()
        (tmp_path / "aside").replace(weights)
        llm.wake_up()
        assert_exact(llm.generate("Hello", GREEDY)[0], tiny_model(), None)


def test_health_names_the_cause_and_a_dead_engine_changes_no_more():
    with LLM(tiny_model()) as llm:
        llm.check_health()
        assert not llm.errored and llm.dead_error is None
        with failing_inside_steps(ValueError("no luck")), pytest.raises(EngineDeadError):
            llm.generate("Hello")
        assert llm.errored and isinstance(llm.dead_error.__cause__, ValueError)
        for change in (llm.check_health, llm.sleep, llm.wake_up, lambda: llm.load_adapter("a", {})):
            with pytest.raises(EngineDeadError, match="no luck"):
                change()
    with LLM(tiny_model()) as llm:
        llm.sleep()
    for change in (llm.wake_up, lambda: llm.generate("Hello")):
        with pytest.raises(EngineDeadError, match="shut down"):
            change()
