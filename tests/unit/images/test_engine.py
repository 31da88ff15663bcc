"""Where an image's work is done, how long its features are kept, and what outlives a fault."""

import gc
import threading
import weakref

import pytest
import torch
from PIL import Image

from raylora import LLM, RequestError
from raylora.engine import images
from tests.support.image_rows import (
    IMAGE,
    Case,
    asking,
    check_cases,
    check_on_triton,
    first_logprobs,
    mixed_cases,
    vlm,
)
from tests.support.scheduling import greedy, named
from tests.support.vision import png

FAMILY = "idefics3"


def rows(seeds):
    return [Case(None, asking(IMAGE, "What?"), [png(seed)]) for seed in seeds]


def tower_of(llm):
    return llm._engine.workers.images._tower


def test_the_tower_comes_with_the_first_image_and_goes_with_sleep():
    model = vlm(FAMILY)
    with LLM(model) as llm:
        llm.generate("Hello", greedy(1))
        assert tower_of(llm) is None
        check_cases(llm, model, rows([1]))
        weight = weakref.ref(next(tower_of(llm)._backbone.parameters()))
        assert not any("text_model" in name for name in tower_of(llm)._tensors)
        llm.sleep()
        assert weight() is None
        llm.wake_up()
        check_cases(llm, model, rows([1, 1]))
        llm.reset_mm_cache()
        check_cases(llm, model, rows([1]))
        assert llm.stats().images_encoded == 3


def test_pictures_are_resized_off_the_stepping_thread(monkeypatch):
    cases, threads, resize = rows([1, 2]), set(), Image.Image.resize

    def watched(*arguments, **keywords):
        threads.add(threading.current_thread().name.rpartition("_")[0])
        return resize(*arguments, **keywords)

    monkeypatch.setattr(Image.Image, "resize", watched)
    with LLM(vlm(FAMILY)) as llm:
        llm.generate([case.prompt for case in cases], greedy(1))
    assert threads == {"raylora-intake-images"}


def test_features_are_held_only_by_a_few_rows_and_by_the_cache(monkeypatch, small_heap):
    monkeypatch.setattr(images, "_HELD_BYTES", 1)
    monkeypatch.setattr("raylora.engine.engine._GATHER_SECONDS", 0)
    with LLM(vlm(FAMILY), num_threads=2, mm_processor_cache_gb=3 * 20 * 64 * 4 / 2**30) as llm:
        own, held = llm._engine.workers.images, []
        llm.generate(rows([0])[0].prompt, greedy(1))
        tower_of(llm)._backbone.connector.register_forward_hook(
            lambda *_: held.append(len(own._held))
        )
        llm.generate([case.prompt for case in rows(range(1, 25))], greedy(12))
        gc.collect()
        assert len(held) == 24 and max(held) <= 8
        assert len(own._cache) == 3 and len(own._held) <= 1


def test_a_tower_that_runs_out_of_memory_fails_one_row(tmp_path):
    model = vlm(FAMILY)
    cases = mixed_cases(model, tmp_path)

    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    with LLM(model) as llm:
        check_cases(llm, model, cases[:1])
        hook = tower_of(llm)._backbone.connector.register_forward_hook(fail)
        with pytest.raises(RequestError, match="vision tower ran out of memory"):
            check_cases(llm, model, cases[8:9])
        check_cases(llm, model, [cases[1], cases[8]])


def test_batch_invariance_holds_with_images(tmp_path, either_pace):
    model = vlm("gemma3")
    cases = mixed_cases(model, tmp_path)[4:]
    prompts, adapters = [case.prompt for case in cases], named([case.adapter for case in cases])
    with LLM(model, batch_invariant=True, max_num_batched_tokens=23, block_size=4) as llm:
        together = llm.generate(prompts, greedy(2), adapters)
        for prompt, adapter, output in zip(prompts, adapters, together, strict=True):
            llm.reset_prefix_cache()
            llm.reset_mm_cache()
            (alone,) = llm.generate(prompt, greedy(2), adapter)
            assert first_logprobs(alone) == first_logprobs(output)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_on_the_triton_kernels(family, tmp_path):
    check_on_triton(tmp_path, "cpu", family)
