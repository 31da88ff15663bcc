"""The engine's API, and how it behaves when things go wrong."""

import asyncio
import gc
import shutil
import sys
import threading
import weakref
from contextlib import ExitStack, aclosing
from dataclasses import replace

import pytest
import torch

from raylora import (
    LLM,
    AdapterError,
    AsyncLLM,
    ConfigError,
    EngineDeadError,
    LoRARequest,
    PoolingParams,
    RequestError,
    SamplingParams,
)
from raylora.adapters.sources import AdapterSources
from raylora.engine.request import Call, Request
from raylora.host import host_budget, usable_cpus
from raylora.kernels.cpu.memory import ActivationPool
from raylora.tasks import TASKS
from tests.support.parity import assert_exact
from tests.support.steering import (
    failing_inside_steps,
    final,
    one_step_for_each_release,
    wait_until,
)
from tests.support.tiny import make_adapter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)
LONG = SamplingParams(temperature=0, max_tokens=40, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = [make_adapter(tiny_model(), folder / str(i), seed=i) for i in range(6)]
    return [LoRARequest(str(i), i, path) for i, path in enumerate(paths)]


def test_outputs_carry_their_own_request_and_the_digest_of_their_weights(requests):
    a, b = requests[:2]
    renamed_b = LoRARequest(a.lora_name, a.lora_int_id, b.lora_path)
    rows = [a, a, b, None, renamed_b]
    with LLM(tiny_model()) as llm:
        outputs = llm.generate(["Hello"] * 5, GREEDY, rows)
    for output, request in zip(outputs, rows, strict=True):
        assert output.lora_request is request
        assert_exact(output, tiny_model(), request and request.lora_path)
    sources = AdapterSources(None, None)
    digests = [request and sources.digest(request.lora_path) for request in rows]
    assert [output.lora_digest for output in outputs] == digests


def test_a_row_in_flight_keeps_its_version_of_an_adapter(requests, tmp_path):
    old, new = (request.lora_path for request in requests[:2])
    request = LoRARequest("a", 1, shutil.copytree(old, tmp_path / "a"))
    halfway, overwritten = threading.Event(), threading.Event()

    def pause(*_):
        if llm.stats().generated_tokens == 4:
            halfway.set()
            overwritten.wait(60)

    async def main():
        first = asyncio.create_task(final(llm.generate("Hello", GREEDY, "1", request)))
        await asyncio.to_thread(halfway.wait, 60)
        shutil.copytree(new, request.lora_path, dirs_exist_ok=True)
        second = asyncio.create_task(final(llm.generate("Hello", GREEDY, "2", request)))
        await asyncio.to_thread(wait_until, lambda: llm._engine.adapters.holds == 2)
        overwritten.set()
        return await first, await second

    with (
        AsyncLLM(tiny_model()) as llm,
        torch.nn.modules.module.register_module_forward_pre_hook(pause),
    ):
        outputs = asyncio.run(main())
    for output, path in zip(outputs, (old, new), strict=True):
        assert output.lora_digest == AdapterSources().digest(path)
        assert_exact(output, tiny_model(), path)


@pytest.mark.parametrize("n", [1, 2])
def test_a_stream_grows_to_the_finished_output(requests, n):
    async def main(params):
        outputs = []
        with one_step_for_each_release() as step:
            step()
            async for output in llm.generate("Hello", params, "id", requests[0], stream=True):
                outputs.append(output)
                step()
        return outputs

    letters = dict.fromkeys(range(68, 94), 8.0)
    params = replace(LONG, n=n, logit_bias=letters, temperature=1, seed=0)
    with AsyncLLM(tiny_model()) as llm:
        text = asyncio.run(final(llm.generate("Hello", params, "id", requests[0]))).outputs[0].text
        params = replace(params, stop=[text[20:24]])
        whole = asyncio.run(final(llm.generate("Hello", params, "id", requests[0])))
        *partial, last = asyncio.run(main(params))
    assert last.finished and last.outputs == whole.outputs and last.outputs[0].text == text[:20]
    assert len(partial) > 20 and partial[0].outputs[0].finish_reason is None
    assert partial[15].outputs[0].text
    for output in partial:
        assert not output.finished and output.lora_digest == whole.lora_digest is not None
        for sample, finished in zip(output.outputs, last.outputs, strict=True):
            count = len(sample.token_ids)
            assert finished.text.startswith(sample.text)
            assert sample.token_ids == finished.token_ids[:count]
            assert sample.logprobs == finished.logprobs[:count]


def test_leaving_a_stream_cancels_its_request_and_a_bad_one_raises(requests):
    async def main():
        with one_step_for_each_release() as step:
            step()
            async with aclosing(
                llm.generate("Hello", LONG, "1", requests[0], stream=True)
            ) as outputs:
                await anext(outputs)
        with pytest.raises(RequestError, match="is empty"):
            await anext(llm.generate("", LONG, "2", stream=True))

    with AsyncLLM(tiny_model()) as llm:
        asyncio.run(main())
        wait_until(lambda: llm.stats().running == 0)
        assert llm.stats().generated_tokens <= 2 and llm.stats().leases == 0


def test_cancelled_requests_leave_no_block_or_lease_held(requests, either_pace):
    async def main(llm):
        rows = requests * 3
        tasks = [
            asyncio.create_task(final(llm.generate(f"Row {i}", LONG, str(i), request)))
            for i, request in enumerate(rows)
        ]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks[2:], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks[2::3]:
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    settings = {"max_loras": 2, "max_cpu_loras": 3, "num_gpu_blocks_override": 20, "block_size": 4}
    with AsyncLLM(tiny_model(), **settings) as llm:
        results = asyncio.run(main(llm))
        wait_until(lambda: llm.stats().running + llm.stats().waiting == 0)
        assert (llm.stats().leases, llm.stats().kv_blocks_used) == (0, 0)
        wait_until(lambda: llm._engine.adapters.holds == 0)
    outputs = [result for result in results if not isinstance(result, asyncio.CancelledError)]
    assert 11 <= len(outputs) < 17
    for output in outputs:
        assert_exact(output, tiny_model(), output.lora_request.lora_path)


@pytest.mark.parametrize("task", ["generate", "embed"])
@pytest.mark.parametrize("api", [LLM, AsyncLLM])
def test_a_finished_request_is_freed_without_the_garbage_collector(task, api, tmp_path):
    class Prompt(dict):
        """Can be referred to weakly."""

    request = LoRARequest("a", 1, make_adapter(tiny_model(), tmp_path, task=task))
    prompt = Prompt(prompt_token_ids=[5, 6, 7])
    alive = weakref.ref(prompt)
    with api(tiny_model(), task) as llm, ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        run, params = (llm.generate, GREEDY) if task == "generate" else (llm.encode, None)

        def compute(prompt):
            if api is LLM:
                return run(prompt, params, request)[0]
            return asyncio.run(final(run(prompt, params, "id", request)))

        output = compute(prompt)
        del prompt
        compute("An idle thread may still hold the last request that it saw")
        wait_until(lambda: alive() is None)
    assert_exact(output, tiny_model(), request.lora_path, task)


def test_the_queue_is_bounded_and_loses_nothing(requests):
    seen = []
    with LLM(tiny_model(), max_queued_requests=3, max_num_seqs=2) as llm:

        def watch(*_):
            seen.append(llm.stats().waiting + llm.stats().running)

        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            outputs = llm.generate(["Hello"] * 12, GREEDY, requests * 2)
    assert max(seen) == 3
    for output, request in zip(outputs, requests * 2, strict=True):
        assert_exact(output, tiny_model(), request.lora_path)


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_a_step_that_runs_out_of_memory_shrinks_and_goes_on(task, tmp_path, either_pace):
    adapter = make_adapter(tiny_model(), tmp_path, task=task)
    prompts = [f"A prefix that fills a block, then {i}" for i in range(6)]
    with (
        LLM(tiny_model(), task_type=task) as llm,
        failing_inside_steps(torch.OutOfMemoryError("no room"), above_tokens=40),
    ):
        request = LoRARequest("a", 1, adapter)
        run, params = (llm.generate, GREEDY) if task == "generate" else (llm.encode, None)
        outputs = run(prompts, params, request)
        assert llm.stats().out_of_memory_steps
    for output in outputs:
        assert_exact(output, tiny_model(), adapter, task)


def full_gpu(floats):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    "allocate", [full_gpu, ActivationPool().empty, torch.empty], ids=["GPU", "pool", "torch"]
)
def test_a_prompt_that_cannot_fit_alone_fails_alone(allocate):
    with pytest.raises((OSError, RuntimeError)) as refusal:
        allocate(1 << 58)
    with (
        LLM(tiny_model(), task_type="embed") as llm,
        failing_inside_steps(refusal.value, above_tokens=300),
    ):
        short, long = llm.encode(["Hello", "x" * 400], return_exceptions=True)
    assert_exact(short, tiny_model(), None, "embed")
    assert isinstance(long, RequestError) and "out of memory" in str(long)


def test_a_prompt_that_cannot_be_cut_does_not_slow_the_others_for_good():
    with (
        LLM(tiny_model(), enable_chunked_prefill=False) as llm,
        failing_inside_steps(torch.OutOfMemoryError("no room"), above_tokens=300),
    ):
        *short, long = llm.generate(["Hi"] * 9 + ["x" * 400], LONG, return_exceptions=True)
        assert llm.stats().max_num_batched_tokens == 512
    assert isinstance(long, RequestError)
    for output in short:
        assert_exact(output, tiny_model(), None)


def test_an_interrupt_while_requests_are_handed_in_leaves_the_engine_usable(requests):
    def interrupt(frame, event, _):
        if frame.f_code.co_name == "acquire_each" and frame.f_code.co_filename.endswith("host.py"):
            raise KeyboardInterrupt

    with LLM(tiny_model(), max_queued_requests=1) as llm:
        sys.settrace(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello"] * 3, GREEDY, requests[0])
        sys.settrace(None)
        (output,) = llm.generate("Hello", GREEDY, requests[0])
    assert_exact(output, tiny_model(), requests[0].lora_path)


def test_torchs_default_type_has_no_bearing(requests):
    sampled = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, logit_bias={9: 1.5})
    with LLM(tiny_model()) as llm:
        (before,) = llm.generate("Hello", sampled, requests[0])
        torch.set_default_dtype(torch.bfloat16)
        try:
            greedy, after = llm.generate(["Hello"] * 2, [GREEDY, sampled], requests[0])
        finally:
            torch.set_default_dtype(torch.float32)
    assert_exact(greedy, tiny_model(), requests[0].lora_path)
    assert after.outputs[0].token_ids == before.outputs[0].token_ids


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), ValueError("no luck")])
def test_every_waiter_hears_when_the_engine_dies(requests, error):
    async def main(llm):
        rows = [final(llm.generate("Hello", GREEDY, "id", request)) for request in requests * 3]
        return await asyncio.gather(*rows, return_exceptions=True)

    settings = {"max_num_seqs": 2, "max_cpu_loras": 2, "max_queued_requests": 8}
    with AsyncLLM(tiny_model(), **settings) as llm, failing_inside_steps(error):
        results = asyncio.run(main(llm)) + asyncio.run(main(llm))
    assert all(isinstance(r, EngineDeadError) and str(error) in str(r) for r in results)


def test_a_bad_request_leaves_the_engine_usable(requests, tmp_path):
    with LLM(tiny_model(), max_model_len=32) as llm:
        with pytest.raises(AdapterError, match="nowhere"):
            llm.generate("Hello", GREEDY, LoRARequest("x", 1, str(tmp_path / "nowhere")))
        with pytest.raises(RequestError, match="2 prompts, but lora_request has 1"):
            llm.generate(["a", "b"], GREEDY, requests[:1])
        with pytest.raises(RequestError, match="must be a LoRARequest"):
            llm.generate("Hello", GREEDY, requests[0].lora_path)
        with pytest.raises(RequestError, match="task_type='generate'"):
            llm.encode("Hello", PoolingParams())
        (output,) = llm.generate("Hello", LONG, requests[0])
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == 32
    assert_exact(output, tiny_model(), requests[0].lora_path)


def test_an_adapter_larger_than_the_devices_budget_names_the_setting(requests):
    with (
        LLM(tiny_model(), lora_device_bytes=1024) as llm,
        pytest.raises(AdapterError, match="lora_device_bytes"),
    ):
        llm.generate("Hello", GREEDY, requests[0])


def test_a_lora_layer_refuses_to_run_outside_a_step():
    with LLM(tiny_model()) as llm, pytest.raises(RuntimeError, match="outside a step"):
        layer = llm._engine.loop.runner.model.layers.backbone.layers[0].mlp.down
        layer(torch.zeros(1, 4))


@pytest.mark.parametrize("explicitly", [True, False])
def test_shutdown_or_dropping_the_engine_frees_the_model_and_the_threads(requests, explicitly):
    before = set(threading.enumerate())
    llm = LLM(tiny_model())
    llm.generate("Hello", GREEDY, requests[0])
    model = weakref.ref(llm._engine.loop.runner.model)
    if explicitly:
        llm.shutdown()
        with pytest.raises(EngineDeadError, match="shut down"):
            llm.generate("Hello")
    else:
        del llm
    wait_until(lambda: set(threading.enumerate()) <= before)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("task", ["generate", "embed", "classify"])
@pytest.mark.parametrize("dies", [False, True])
def test_shutdown_leaves_no_tensor_for_a_callers_thread_to_free(task, dies, tmp_path):
    """A daemon thread that frees a tensor while Python exits aborts the process."""

    def tensors():
        return {
            id(each)
            for each in gc.get_objects()
            if type(each) in (torch.Tensor, torch.nn.Parameter)
        }

    model, params = (
        tiny_model(num_labels=2 if task == "classify" else None),
        TASKS[task].params_type(),
    )
    adapter = LoRARequest("a", 1, make_adapter(model, tmp_path, task=task))
    gc.collect()
    before = tensors()
    with ExitStack() as stack:
        stack.callback(gc.enable)
        llm = AsyncLLM(model, task, max_num_seqs=2)
        gc.collect()
        gc.disable()
        prompts = ["Hello", "", *["x" * 400] * 50]
        held = [Request("id", prompt, params, adapter, None) for prompt in prompts]
        early, late = Call(held[:2], None), Call(held[2:], None)
        stack.enter_context(llm._engine.running(early))
        wait_until(lambda: not early.unfinished)
        output = early.outcomes[0].output()
        if dies:
            stack.enter_context(failing_inside_steps(ValueError("no luck")))
        stack.enter_context(llm._engine.running(late, gather=True))
        if dies:
            wait_until(lambda: late.death)
        llm.shutdown()
        assert isinstance(late.death, EngineDeadError) and late.unfinished and output.lora_digest
        assert isinstance(early.outcomes[1], RequestError)
        assert not tensors() - before


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_lora": 4}, "did you mean 'max_loras'"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"dtype": "int4"}, "unknown dtype"),
        ({"dtype": "int8"}, "set quantization to .int8."),
        ({"task_type": "embedding"}, "did you mean 'embed'"),
        ({"enable_lora": False}, "always on"),
        ({"max_model_len": 9999}, "512 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "room for 32 tokens"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_model(), **settings)


def test_a_containers_limits_are_respected(tmp_path):
    files = {
        "memory.max": "1000000",
        "memory.current": "700000",
        "memory.stat": "anon 500000\ninactive_file 100000",
        "cpu.max": "100000 100000",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert (host_budget(0.5, tmp_path), usable_cpus(tmp_path)) == (200000, 1)
