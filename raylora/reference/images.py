"""A row's images as transformers' own processor hands them to the whole model."""

import base64
import copy
import inspect
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import transformers
from PIL import Image

from raylora.errors import ConfigError
from raylora.reference.chat import Chat
from raylora.reference.folder import Folder
from raylora.reference.parts import MARKER, image_parts, with_bare_parts
from raylora.reference.prompts import Pixels, Prompt, Truncation
from raylora.reference.rows import PIXEL_BOUNDS, Row, layered
from raylora.reference.sentence import SentenceModel

# A model type -> the families in transformers that its processor and its image processor are of.
_FAMILIES = {
    "idefics3": ("Idefics3", "Idefics3"),
    # Its own processor writes images as this one does, and insists on num2words for video.
    "smolvlm": ("Idefics3", "SmolVLM"),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL"),
    "qwen3_vl": ("Qwen3VL", "Qwen2VL"),
    "qwen3_5": ("Qwen3VL", "Qwen2VL"),
    "qwen3_5_moe": ("Qwen3VL", "Qwen2VL"),
    "gemma3": ("Gemma3", "Gemma3"),
    "gemma4": ("Gemma4", "Gemma4"),
}
_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")

# From what a row gives for an image to its RGB pixels.
OpenImage = Callable[[Any], Image.Image]


def open_plainly(source: Any) -> Image.Image:
    """Bytes, a data URL or a PIL image, as a trainer opens them."""
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    return (Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source).convert("RGB")


class ImageReader:
    """`folders` are the base's and then the adapter's. Processors add tokens to `tokenizer`."""

    def __init__(
        self, config: Any, folders: Sequence[Folder], tokenizer: Any, open_image: OpenImage
    ) -> None:
        if config.model_type not in _FAMILIES:
            raise ConfigError(f"the reference takes no images for a {config.model_type} model")
        self._config, self._tokenizer, self._open = config, tokenizer, open_image
        self._saved = _saved_settings(folders)
        template = _processor_template(folders, tokenizer)
        self._template = {"chat_template": template} if template else {}

    def processor(self, overrides: Mapping[str, Any]) -> Any:
        """It has no part for video or audio."""
        settings = copy.deepcopy(layered(self._saved, overrides))
        whole, pixels = _classes(*_FAMILIES[self._config.model_type])
        known = settings.keys() & {*pixels.valid_kwargs.__annotations__, *PIXEL_BOUNDS}
        own = settings.keys() & inspect.signature(whole.__init__).parameters.keys()
        arguments = {key: settings[key] for key in own} | dict.fromkeys(whole.get_attributes())
        arguments["image_processor"] = pixels(**{key: settings[key] for key in known})
        arguments["tokenizer"] = self._tokenizer
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        return type(whole.__name__, (whole,), unchecked)(**arguments)

    def as_chat(self, row: Row) -> Row:
        """Text with no place for its images is the user's turn, or else comes after them."""
        placeholders = (MARKER, self.processor({}).image_token)
        if not row.texts or any(each in row.texts[0] for each in placeholders):
            return row
        if not (self._template or self._tokenizer.chat_template):
            return replace(row, texts=(MARKER * len(row.images) + row.texts[0],))
        return replace(row, texts=(), messages=[{"role": "user", "content": row.texts[0]}])

    def encode(self, row: Row, cut: Truncation, generating: bool) -> Prompt:
        processor = self.processor(row.mm_processor_kwargs)
        # Given again, since a processor has defaults that outrank its image processor's.
        options = {k: v for k, v in row.mm_processor_kwargs.items() if k not in PIXEL_BOUNDS}
        if row.mm_processor_kwargs.keys() & PIXEL_BOUNDS:
            options.pop("size", None)

        def process(text: str, sources: Sequence[object], special: bool) -> Any:
            images = [self._open(source) for source in sources]
            special = special and not text.startswith(self._tokenizer.bos_token or "\0")
            return processor(
                text=[text],
                images=[images],
                add_special_tokens=special,
                return_tensors="pt",
                **options,
            )

        left_out: list[str] = []
        if row.token_ids is not None:
            inputs = process(processor.image_token * len(row.images), row.images, False)
            runs = [process(processor.image_token, [each], False) for each in row.images]
            ids = self._expanded(row.token_ids, processor.image_token, runs)
        else:
            text, sources, chat = self._text(row, processor.image_token, generating)
            special = row.tokenization_kwargs.get("add_special_tokens", chat is None)
            inputs = process(text, sources, special)
            ids, left_out = inputs["input_ids"][0].tolist(), list(chat.left_out() if chat else ())
        cut = replace(cut, side=cut.side or self._tokenizer.truncation_side)
        kept = cut.apply(ids, opening=ids[0] == self._tokenizer.bos_token_id)
        return Prompt(kept, left_out=left_out, pixels=self._pixels(inputs))

    def encode_for(self, sentence: SentenceModel, row: Row, cut: Truncation) -> Prompt:
        """A chat as sentence-transformers reads it, which may put a prompt before it."""
        turns, sources = with_bare_parts(row.messages or [], row.images)
        for part, source in zip(image_parts(turns), sources, strict=True):
            part["image"] = self._open(source)
        processor = self.processor(row.mm_processor_kwargs)
        processor.chat_template = self._template.get("chat_template", self._tokenizer.chat_template)
        features = sentence.features(turns, row, cut, processor)
        return Prompt(features["input_ids"][0].tolist(), pixels=self._pixels(features))

    def _text(
        self, row: Row, placeholder: str, generating: bool
    ) -> tuple[str, Sequence[object], Chat | None]:
        """With the model's placeholder for each image."""
        if row.messages is None:
            (text,) = row.texts
            if placeholder in text:
                return text, row.images, None
            if hasattr(self._config, "vision_start_token_id"):
                placeholder = f"<|vision_start|>{placeholder}<|vision_end|>"
            return text.replace(MARKER, placeholder), row.images, None
        turns, sources = with_bare_parts(row.messages, row.images)
        options = self._template | dict(row.chat_template_kwargs)
        chat = Chat(self._tokenizer, turns, options, generating)
        return chat.text, sources, chat

    def _expanded(self, token_ids: list[int], placeholder: str, each: list[Any]) -> list[int]:
        runs = [inputs["input_ids"][0].tolist() for inputs in each]
        soft = self._config.image_token_id
        if token_ids.count(soft) == sum(run.count(soft) for run in runs):
            return token_ids
        marker = self._tokenizer.convert_tokens_to_ids(placeholder)
        return [new for old in token_ids for new in (runs.pop(0) if old == marker else [old])]

    def _pixels(self, inputs: Any) -> Pixels:
        soft = self._config.image_token_id
        return Pixels(
            {k: torch.as_tensor(v) for k, v in inputs.items() if k.startswith(("pixel", "image"))},
            soft,
            int((inputs["input_ids"] == soft).sum()),
            [name for name in _TYPE_INPUTS if name in inputs],
        )


def _classes(whole: str, pixels: str) -> tuple[Any, Any]:
    """transformers 5.17 asks for torchvision on the usual ways to them, and they need none."""
    family = pixels.lower().replace("2vl", "2_vl")
    package = f"transformers.models.{family}"
    module = import_module(f"{package}.image_processing_pil_{family}")
    # Gemma 4's processor imports two names from this module, which the other has too.
    usual = f"{package}.image_processing_{family}"
    stands_in = family == "gemma4" and not transformers.utils.is_torchvision_available()
    if stands_in:
        sys.modules[usual] = module
    try:
        processor = getattr(transformers, f"{whole}Processor")
    finally:
        if stands_in:
            del sys.modules[usual]
    return processor, getattr(module, f"{pixels}ImageProcessorPil")


def _saved_settings(folders: Sequence[Folder]) -> dict[str, Any]:
    """The processor's, and those of the last folder that has an image processor."""
    whole: dict[str, Any] = {}
    pixels: dict[str, Any] = {}
    for folder in folders:
        whole |= folder.json("processor_config.json")
        own = whole.pop("image_processor", None) or folder.json("preprocessor_config.json")
        pixels = own or pixels
    return {key: value for key, value in (pixels | whole).items() if value is not None}


def _processor_template(folders: Sequence[Folder], tokenizer: Any) -> str | None:
    """A processor reads chat_template.json first. The tokenizer's may be one for text alone."""
    base, last = (each.json("chat_template.json") for each in (folders[0], folders[-1]))
    jinja, settings = (
        folders[0].file("chat_template.jinja"),
        folders[0].json("tokenizer_config.json"),
    )
    inherited = jinja.read_text() if jinja else settings.get("chat_template")
    return (last or (base if tokenizer.chat_template == inherited else {})).get("chat_template")
