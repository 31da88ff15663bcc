"""Mixed rows with images, each checked against transformers + PEFT."""

from typing import NamedTuple

import torch

from tests.support.device_cases import triton_engine
from tests.support.parity import assert_exact
from tests.support.scheduling import greedy, named
from tests.support.vision import assert_exact_with_images, make_vlm_adapter, png, tiny_vlm

IMAGE = {"type": "image"}
# The larger Gemma 4s let an image's tokens see each other, and the smaller ones do not.
VARIANTS = {"gemma4_both_ways": ("gemma4", {"use_bidirectional_attention": "vision"})}


class Case(NamedTuple):
    adapter: str | None
    messages: list
    images: list

    @property
    def prompt(self):
        return {"messages": self.messages, "images": self.images}


def vlm(name, **overrides):
    family, own = VARIANTS.get(name, (name, {}))
    return tiny_vlm(family, **own, **overrides)


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def mixed_cases(model, folder, task="generate"):
    """For the base and two adapters: one image, another under the same text, two, and none."""
    language = make_vlm_adapter(model, folder / "language", "language", task=task)
    parts = ("language", "tower", "projector")
    tower = make_vlm_adapter(model, folder / "tower", *parts, task=task, seed=1)
    first, second, tall = png(1), png(2), png(3, (24, 56))
    rows = [
        (asking("Look at this: ", IMAGE, "What is it?"), [first]),
        (asking("Look at this: ", IMAGE, "What is it?"), [second]),
        (asking("Look at this: ", IMAGE, "and", IMAGE, "Which?"), [first, tall]),
        (asking("Look at this: nothing"), []),
    ]
    return [Case(adapter, *row) for adapter in (None, language, tower) for row in rows]


def check_cases(llm, model, cases, tokens=3):
    adapters = named([case.adapter for case in cases])
    outputs = llm.generate([case.prompt for case in cases], greedy(tokens), adapters)
    for output, case in zip(outputs, cases, strict=True):
        if case.images:
            assert_exact_with_images(output, model, *case)
        else:
            assert_exact(output, model, case.adapter)
    return outputs


def first_logprobs(output):
    return {token: each.logprob for token, each in output.outputs[0].logprobs[0].items()}


def check_on_triton(folder, device, family):
    """Steps with images are launched eagerly, and the decodes after them are replayed."""
    model = vlm(family)
    cases = mixed_cases(model, folder)
    with triton_engine(model, device, torch.float32) as llm:
        check_cases(llm, model, cases[::5] if device == "cpu" else cases, tokens=2)
        stats = llm.stats()
    assert 0 < stats.graph_replays < stats.steps
