"""A tiny model that takes images, two adapters for it, and the check of a result row."""

import functools
import tempfile
from pathlib import Path

from tests.support.stage_jobs import GREEDY, generation_of
from tests.support.vision import assert_exact_with_images, make_vlm_adapter, picture, tiny_vlm

QUESTION = "What is the total?"


def chat(*parts, text=QUESTION):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


class PictureJob:
    def __init__(self):
        self.model = tiny_vlm("qwen2_5_vl")
        self._folder = tempfile.TemporaryDirectory()
        self.root = Path(self._folder.name)
        make_vlm_adapter(self.model, self.root / "alice", "language")
        make_vlm_adapter(self.model, self.root / "bob", "language", "tower", seed=1)

    def arguments(self, **more):
        return {
            "model": self.model,
            "dynamic_lora_loading_path": str(self.root),
            "sampling_params": GREEDY,
            "return_token_ids": True,
            "should_continue_on_error": True,
            **more,
        }

    def assert_exact(self, row, name, seeds, text=QUESTION, **settings):
        """The row is that adapter's answer to `text`, about each picture, or `picture(seed)`."""
        assert (row["__inference_error__"], row["lora_name"]) == ("", name)
        turns = chat(*[{"type": "image"}] * len(seeds), text=text)
        images = [picture(seed) if isinstance(seed, int) else seed for seed in seeds]
        output, adapter = generation_of({"prompt_logprobs": None, **row}), name and self.root / name
        assert_exact_with_images(output, self.model, adapter, turns, images, "generate", settings)


picture_job = functools.cache(PictureJob)
