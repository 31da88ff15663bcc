"""transformers' own processor, which gives an image's pixels for the tower and its tokens' text."""

import copy
import hashlib
import importlib
import inspect
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from PIL import Image

from raylora.adapters.files import IMAGE_SETTINGS_FILES, json_object
from raylora.errors import AdapterError, RequestError
from raylora.images import settings
from raylora.model.description import ModelDescription
from raylora.model.families.entry import Vision
from raylora.model.loading import read_model_file
from raylora.text.tokenizer import Tokenizer

_TOKEN_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
_REPLACEMENTS = "text_replacement_offsets"
_KEPT_PREPROCESSORS = 256


class Processed(NamedTuple):
    # The keywords of the model's `get_image_features`.
    inputs: dict[str, np.ndarray]
    replacement: str
    # The tokens of that text, and those of them that features stand in.
    tokens: int
    features: int
    # Under M-RoPE, the rows and columns that the features lie in.
    grid: tuple[int, int] | None


class Preprocessor(NamedTuple):
    """The processor under one choice of settings. Threads can share it."""

    hf: Any
    # The processor has defaults of its own for some, which only a call's keywords get past.
    keywords: Mapping[str, Any]
    feature_id: int
    # Equal for two that treat every image alike.
    key: bytes

    def __call__(self, image: Image.Image) -> Processed:
        with _as_row_error(f"cannot take an image of {image.width} x {image.height} pixels"):
            output = self.hf(
                images=[[image]],
                text=[self.hf.image_token],
                images_kwargs=dict(self.keywords),
                padding=False,
                add_special_tokens=False,
                return_text_replacement_offsets=True,
            )
        (ids,), ((replaced,),) = output["input_ids"], output.pop(_REPLACEMENTS)
        inputs = {k: np.asarray(v) for k, v in output.items() if k not in _TOKEN_OUTPUTS}
        grid = None
        if "image_grid_thw" in inputs:
            _, rows, columns = inputs["image_grid_thw"][0] // self.hf.image_processor.merge_size
            grid = int(rows), int(columns)
        counts = len(ids), ids.count(self.feature_id)
        return Processed(inputs, replaced["replacement"], *counts, grid)


class ImageProcessor:
    """Thread-safe. It uses the classes that work on PIL images, and so needs no torchvision."""

    def __init__(self, model: ModelDescription, tokenizer: Tokenizer) -> None:
        assert model.vision is not None
        self._sizes_are_areas, name = model.vision.mrope, model.layout.name
        self._class = _imported(model.vision.image_processor)
        self._known = settings.names_taken(self._class)
        found = {name: read_model_file(model, name) for name in IMAGE_SETTINGS_FILES}
        files = {name: data for name, data in found.items() if data is not None}
        with _as_row_error(f"of {name} cannot be loaded"):
            if (saved := settings.saved_settings(files)) is None:
                raise ValueError(f"its folder has no {IMAGE_SETTINGS_FILES[0]}")
            self._saved = saved
            own = json_object(files, IMAGE_SETTINGS_FILES[1])
            self._hf = _processor(model.vision.processor, self._built(saved), tokenizer, own)
        self.token: str = self._hf.image_token
        self.placeholder = model.vision.placeholder.format(self.token)
        self.feature_id: int = model.whole_config.image_token_id
        self._made: LRUCache[str, Preprocessor] = LRUCache(_KEPT_PREPROCESSORS)
        self._lock = threading.Lock()

    def under(self, files: Mapping[str, bytes], *given: Mapping[str, Any]) -> Preprocessor:
        """With the settings in an adapter's `files`, and each `mm_processor_kwargs` over them."""
        saved = settings.saved_settings(files) or self._saved
        asked = settings.asked_settings(list(given), self._known)
        key = json.dumps([saved, asked], sort_keys=True, default=repr)
        with self._lock:
            if key not in self._made:
                self._made[key] = self._preprocessor(saved, asked)
            return self._made[key]

    def _preprocessor(self, saved: Mapping[str, Any], asked: Mapping[str, Any]) -> Preprocessor:
        merged, hf = settings.over(saved, asked), copy.copy(self._hf)
        settings.check_limits(merged, self._sizes_are_areas)
        with _as_row_error("cannot take these settings"):
            hf.image_processor = self._built(merged)
        in_force, base = hf.image_processor.to_dict(), self._hf.image_processor.to_dict()
        for name in settings.FIXED:
            if in_force.get(name) != base.get(name):
                raise (RequestError if name in asked else AdapterError)(
                    f"the image setting {name} is {in_force.get(name)!r}, but the base's vision "
                    f"tower takes only {base.get(name)!r}"
                )
        keywords = {name: value for name, value in asked.items() if name not in settings.SIZES}
        bearing = self._known - {"do_convert_rgb", "min_pixels", "max_pixels"}
        named = [{name: in_force.get(name) for name in bearing}, keywords]
        key = hashlib.sha256(json.dumps(named, sort_keys=True, default=repr).encode()).digest()
        return Preprocessor(hf, keywords, self.feature_id, key)

    def _built(self, given: Mapping[str, Any]) -> Any:
        taken = {k: v for k, v in given.items() if k in self._known and v is not None}
        return self._class(**copy.deepcopy(taken))


def check_settings(vision: Vision, given: Mapping[str, Any]) -> None:
    """What can be refused of an `mm_processor_kwargs` without the model's files."""
    known = settings.names_taken(_imported(vision.image_processor))
    settings.check_limits(settings.asked_settings([given], known), vision.mrope)


def _processor(path: str, image_processor: Any, tokenizer: Tokenizer, saved: Any) -> Any:
    """Without its parts for video and audio, which need other packages."""
    try:
        stock = _imported(path)
    except ModuleNotFoundError:
        # In transformers 5.17, Gemma 4's takes from torchvision's twin what the PIL module has too.
        pil = type(image_processor).__module__
        sys.modules[twin := pil.replace("_pil_", "_")] = sys.modules[pil]
        try:
            stock = _imported(path)
        finally:
            del sys.modules[twin]
    checks_nothing = {"check_argument_for_proper_class": lambda *_: None}
    parts = dict.fromkeys(stock.get_attributes())
    # It adds special tokens to the tokenizer that it is given.
    parts |= {"image_processor": image_processor, "tokenizer": copy.deepcopy(tokenizer.hf)}
    lengths = {name for name in inspect.signature(stock).parameters if "image_seq_len" in name}
    own = {name: saved[name] for name in lengths & saved.keys()}
    return type(stock.__name__, (stock,), checks_nothing)(**parts, **own)


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


@contextmanager
def _as_row_error(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its checks raise many kinds.
        raise RequestError(f"the image processor {failure}: {error!s:.500}") from None
