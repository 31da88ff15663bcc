"""Makes a row's images ready to run: read and resized on its intake thread, then encoded."""

import hashlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from cachetools import LRUCache

from raylora.adapters.adapter import Adapter, TowerDelta, Variant
from raylora.config import EngineConfig
from raylora.engine.execution.runner import is_out_of_memory
from raylora.engine.loop import EngineLoop
from raylora.errors import AdapterError, ConfigError, RequestError
from raylora.images.decode import content_digest, decode
from raylora.images.parts import ImagePrompt, with_placeholders
from raylora.images.placement import EncodedImage, PromptImages
from raylora.images.processor import ImageProcessor, Preprocessor, Processed
from raylora.images.sources import ImageSources, check_size
from raylora.kernels.openmp import dismiss_team
from raylora.model.description import ModelDescription
from raylora.model.rope import rope_rule
from raylora.model.tower import Tower
from raylora.text.placeholders import Placeholders
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer_files import processor_template

# While the rows in the engine hold this much in features, no other row starts on a new image.
_HELD_BYTES = 512 << 20
_WAIT_SECONDS = 0.01


class RowImages(NamedTuple):
    fields: dict[str, Any]
    placeholders: Placeholders
    # (the prompt's tokens) -> where its images lie.
    place: Callable[[list[int]], PromptImages]


def _refusal(config: EngineConfig, model: ModelDescription) -> str | None:
    """None if the engine takes images."""
    if model.vision is None:
        lacks = "has a vision tower that raylora does not run" if model.layout.towers else None
        return f"{model.layout.name} {lacks or 'takes only text'}"
    if not config.max_images:
        return "the engine was started with language_model_only, or a limit of 0 images"
    if model.layout.task.labels_tokens or model.layout.task.scores_pairs:
        return f"the task {model.layout.task} takes only text"
    if model.vision.mrope and (kind := rope_rule(model).kind) != "fixed":
        return f"{model.layout.name} uses {kind} RoPE, with which raylora runs only text"
    return None


class Images:
    """Thread-safe. The processor and the tower are loaded for the first row that has an image."""

    def __init__(
        self,
        config: EngineConfig,
        model: ModelDescription,
        text: PromptProcessor,
        loop: EngineLoop,
        load_tower: Callable[[], Tower],
    ) -> None:
        self._config, self._model, self._text, self._loop = config, model, text, loop
        self.refusal = _refusal(config, model)
        self._sources = ImageSources(config.allowed_local_media_path, config.allowed_media_domains)
        self._loading, self._lock = threading.Lock(), threading.Lock()
        self._processor: ImageProcessor | None = None
        # The cache keeps a copy that shares its features, so that `_held` has only what rows hold.
        self._cache: LRUCache[bytes, dict[str, Any]] = LRUCache(
            int(config.mm_processor_cache_gb * 2**30), lambda kept: kept["features"].nbytes
        )
        self._held: WeakValueDictionary[bytes, EncodedImage] = WeakValueDictionary()
        self._changes_tower: WeakKeyDictionary[TowerDelta, bool] = WeakKeyDictionary()
        # Only the stepping thread uses these. A tower that cannot be loaded is the reason why.
        self._load_tower = load_tower
        self._tower: Tower | str | None = None
        self.encoded = 0

    def check(self, prompt: ImagePrompt, variant: Variant) -> None:
        """All that can be refused without reading an image."""
        if self.refusal is not None:
            raise RequestError(f"the prompt has an image, but {self.refusal}")
        if len(prompt.sources) > (limit := self._config.max_images):
            raise RequestError(
                f"the prompt has {len(prompt.sources):,} images, and the limit is {limit:,}; "
                'spread them over several rows, or raise limit_mm_per_prompt={"image": n}'
            )
        if isinstance(variant, Adapter) and variant.tower and variant.tower.refusal:
            raise AdapterError(f"it cannot run on images: {variant.tower.refusal}")
        for source in prompt.sources:
            check_size(source)

    def prepare(
        self, prompt: ImagePrompt, variant: Variant, own: PromptProcessor, max_len: int, runs: bool
    ) -> RowImages:
        """Slow. Unless the row `runs`, its tokens are only counted, and no tower is needed."""
        processor, files = self._loaded_processor(), getattr(variant, "side_files", {})
        preprocess = processor.under(files, self._config.mm_processor_kwargs or {}, prompt.settings)
        # Its tokenizer's template may be one for text alone.
        template = self._template if own.template == self._text.template else None
        chats = bool(template or own.template)
        fields = with_placeholders(prompt, processor.token, processor.placeholder, chats)
        images = self._each(prompt.sources, preprocess, variant if runs else None, max_len)
        replacements = [image.replacement for image in images]
        features = processor.feature_id, sum(image.features.shape[1] for image in images)
        assert self._model.vision is not None
        whole = self._model.vision.both_ways(self._model.config) is not None
        return RowImages(
            fields,
            Placeholders(processor.token, replacements, *features, template),
            partial(PromptImages, images=images, feature_id=processor.feature_id, whole=whole),
        )

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def close(self) -> None:
        """Once the loop and the intake have ended."""
        self.clear()
        self._tower = "the engine has stopped"

    def _loaded_processor(self) -> ImageProcessor:
        with self._loading:
            if self._processor is None:
                self._template = processor_template(self._model.source)
                tokenizer = self._text.require_tokenizer("an image")
                self._processor = ImageProcessor(self._model, tokenizer)
            return self._processor

    def _each(
        self, sources: list[Any], preprocess: Preprocessor, variant: Variant | None, max_len: int
    ) -> list[EncodedImage]:
        """One at a time, since an image's pixels take far more memory than its features."""
        delta = self._own_tower(variant)
        under = preprocess.key + (str(variant.digest).encode() if variant and delta else b"")
        images, tokens, has_waited = [], 0, False
        for number, source in enumerate(sources, 1):
            try:
                content = self._sources.read(source)
                key = hashlib.sha256(content_digest(content) + under).digest()
                if (image := self._known(key)) is None and not has_waited:
                    has_waited = self._wait_for_room()
                found = image or preprocess(decode(content))
                if (tokens := tokens + found.tokens) > max_len:
                    raise RequestError(
                        f"the images take {tokens:,} tokens, and a prompt's limit is {max_len:,}; "
                        "make them smaller with mm_processor_kwargs, or raise max_model_len"
                    )
                if isinstance(found, Processed):
                    found = self._encode(key, found, delta) if variant else _counted(found)
            except RequestError as error:
                which = f"image {number} of {len(sources)}: " * (len(sources) > 1)
                raise RequestError(f"{which}{error}") from None
            images.append(found)
        return images

    def _own_tower(self, variant: Variant | None) -> TowerDelta | None:
        """None for rows that can share the base's features."""
        if not isinstance(variant, Adapter) or (delta := variant.tower) is None:
            return None
        if delta not in self._changes_tower:
            self._changes_tower[delta] = self._on_tower(lambda tower: tower.is_changed_by(delta))
        return delta if self._changes_tower[delta] else None

    def _known(self, key: bytes) -> EncodedImage | None:
        with self._lock:
            if (kept := self._cache.get(key)) is None:
                return self._held.get(key)
            return self._held.setdefault(key, EncodedImage(**kept))

    def _wait_for_room(self) -> bool:
        while self._loop.is_busy:
            with self._lock:
                if sum(image.features.nbytes for image in self._held.values()) < _HELD_BYTES:
                    break
            time.sleep(_WAIT_SECONDS)
        return True

    def _encode(self, key: bytes, processed: Processed, delta: TowerDelta | None) -> EncodedImage:
        def encode(tower: Tower) -> EncodedImage:
            if known := self._known(key):  # Another row's turn came first.
                return known
            features = tower.encode(processed.inputs, delta)
            self.encoded += 1
            if features.shape[1] != processed.features:
                raise RequestError(
                    f"the vision tower gave {features.shape[1]} tokens where the processor wrote "
                    f"{processed.features}; check the model's processor_config.json and tokenizer"
                )
            image = EncodedImage(key, *_described(processed), features)
            with self._lock:
                self._held[key] = image
                if features.nbytes <= self._cache.maxsize:
                    self._cache[key] = dict(vars(image))
            return image

        return self._on_tower(encode)

    def _on_tower(self, work: Callable[[Tower], Any]) -> Any:
        """On the stepping thread, which has the device and all of the engine's cores."""

        def errand() -> Any:
            try:
                return work(self._loaded_tower())
            except (RuntimeError, MemoryError, OSError) as error:
                if not is_out_of_memory(error):
                    raise
            raise RequestError(
                "the vision tower ran out of memory; make the image smaller with "
                "mm_processor_kwargs, or lower gpu_memory_utilization"
            )

        dismiss_team()
        return self._loop.between_steps(errand)

    def _loaded_tower(self) -> Tower:
        if self._tower is None:
            try:
                self._tower = self._load_tower()
            except ConfigError as error:
                self._tower = str(error)
        if isinstance(self._tower, str):
            raise RequestError(f"the vision tower cannot be loaded: {self._tower}")
        return self._tower


def _described(processed: Processed) -> tuple[str, int, tuple[int, int] | None]:
    return processed.replacement, processed.tokens, processed.grid


def _counted(processed: Processed) -> EncodedImage:
    return EncodedImage(b"", *_described(processed), torch.empty(0, processed.features, 0))
