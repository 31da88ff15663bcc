"""The whole engine on a GPU, with real graphs, against transformers + PEFT."""

import numpy as np
import pytest
import torch

from raylora.model.heads.lm import LMHead
from tests.support import device_cases, image_rows
from tests.support.stepper import MAX_ROWS, Stepper, check_bucket_edges, check_mixed_steps, spans_of
from tests.support.tiny import DECODERS, WITH_EXPERTS, make_adapter, tiny_model
from tests.support.vision import VLMS


@pytest.mark.parametrize("family", DECODERS)
def test_generation_equals_peft(tmp_path, dtype, family):
    if family in WITH_EXPERTS and dtype != torch.float32:
        pytest.skip("in 16 bits a near tie between experts falls either way, in PEFT too")
    device_cases.check_generation(tmp_path, "cuda", dtype, family)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "embed"),
        ("modernbert", "classify"),
        ("xlm-roberta", "score"),
        ("qwen3", "embed"),
        ("mpnet", "embed"),
        ("deberta-v2", "classify"),
        ("qwen3_5_text", "embed"),
    ],
)
def test_pooling_equals_peft(tmp_path, dtype, family, task):
    device_cases.check_pooling(tmp_path, "cuda", dtype, family, task)


@pytest.mark.parametrize("family", [*VLMS, *image_rows.VARIANTS])
def test_images_equal_peft(tmp_path, family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    image_rows.check_on_triton(tmp_path, "cuda", family)


def test_likelihoods_equal_peft(tmp_path, dtype):
    device_cases.check_likelihood(tmp_path, "cuda", dtype)


def test_a_batch_that_shrinks_while_slots_are_refilled(tmp_path, dtype):
    device_cases.check_shrinking_batch(tmp_path, "cuda", dtype, rows=13)


def test_results_repeat(tmp_path, dtype):
    device_cases.check_repeatable(tmp_path, "cuda", dtype, lengths=[1500, 600, *range(1, 18)])


def test_a_replay_equals_an_eager_step_at_every_size(tmp_path, dtype):
    model = tiny_model("llama")
    adapters = [make_adapter(model, tmp_path / str(rank), r=rank) for rank in (1, 16, 256)]
    check_bucket_edges(Stepper(model, "cuda", dtype), adapters, range(1, MAX_ROWS + 1))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_a_replay_of_a_mixed_step_equals_an_eager_one(tmp_path, family):
    model = tiny_model(family, max_position_embeddings=2048)
    adapters = [make_adapter(model, tmp_path / str(rank), r=rank) for rank in (1, 40)]
    check_mixed_steps(Stepper(model, "cuda"), adapters, (2, 11, 12, 13, 200, 1020, 1021))


def test_a_step_never_waits_for_the_device(tmp_path, dtype):
    model = tiny_model("llama")
    stepper = Stepper(model, "cuda", dtype)
    slot = stepper.slot(make_adapter(model, tmp_path))

    prompt, decodes = spans_of([(slot, [5] * 9, 0, [0])]), stepper.decoding([slot] * 3, [9, 600, 0])

    def steps():
        for hidden in (
            stepper.model.forward(prompt),
            *map(stepper.graphs.replay, (prompt, decodes)),
        ):
            LMHead(stepper.model).logits(hidden, stepper.model.runs(np.full(len(hidden), slot)))

    steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
