"""A sentence-transformers folder, loaded and run by that library."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from raylora.reference.chat import Chat
from raylora.reference.declared import Declared, cross_encoder_settings
from raylora.reference.folder import Folder
from raylora.reference.parts import Turns
from raylora.reference.peft_loading import not_installed
from raylora.reference.prompts import Prompt, Truncation, truncating
from raylora.reference.rows import Row
from raylora.reference.tokenizer import has_tokenizer

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


class SentenceModel:
    """A SentenceTransformer or a CrossEncoder on the base's weights, with no adapter yet."""

    def __init__(
        self,
        declared: Declared,
        saved: Folder,
        tokenizer: Any,
        model_kwargs: Mapping[str, Any],
        config_kwargs: Mapping[str, Any],
    ) -> None:
        """`saved` is the folder that the library wrote."""
        try:
            from sentence_transformers import CrossEncoder, SentenceTransformer
        except ImportError as error:
            raise not_installed("sentence-transformers~=6.3") from error
        with _with_weights(saved, declared.base, tokenizer) as folder:
            self.library: Any = (CrossEncoder if declared.classifies else SentenceTransformer)(
                folder.source,
                revision=folder.revision,
                device="cpu",
                local_files_only=folder.is_local,
                model_kwargs=dict(model_kwargs),
                config_kwargs=dict(config_kwargs),
            ).eval()
        body: Any = self.library[0]
        if not saved.has("modules.json"):
            # The versions that saved no modules put no text through a chat template.
            body.modality_config.pop("message", None)
        if saved is declared.base and declared.adapter is not None:
            if has_tokenizer(declared.adapter):
                tokenizer.model_max_length = body.max_seq_length
                body.processor = tokenizer
            body.tokenizer.chat_template = tokenizer.chat_template
        # The modules after the model run in float32, as in the engine.
        for module in list(self.library)[1:]:
            module.float()

    @property
    def normalises(self) -> bool:
        return type(self.library[-1]).__name__ == "Normalize"

    def reads(self, row: Row) -> bool:
        """Whether the library takes such a row. It takes no token ids."""
        return bool(row.texts or (row.messages and self.library.supports("message")))

    def encode(self, row: Row, cut: Truncation) -> Prompt:
        library, options = self.library, row.tokenization_kwargs
        name = row.pooling_params.get("prompt_name", library.default_prompt_name)
        processing = {"text": {"truncation": cut.strategy, "max_length": cut.limit}}
        given: Any
        if row.messages is None:
            given, left_out = row.texts if len(row.texts) == 2 else row.texts[0], []
            if "add_special_tokens" in options and not library.supports("message"):
                processing["text"]["add_special_tokens"] = options["add_special_tokens"]
        else:
            chat = Chat(library.tokenizer, row.messages, row.chat_template_kwargs, False)
            given, left_out = chat.turns, list(chat.left_out())
            processing["chat_template"] = dict(row.chat_template_kwargs)
        with truncating(library.tokenizer, cut.side):
            features = library.preprocess(
                [given], library.prompts[name] if name else None, processing_kwargs=processing
            )
        ids = features["input_ids"][0].tolist()
        types = features["token_type_ids"][0].tolist() if "token_type_ids" in features else None
        return Prompt(ids, types, features.get("prompt_length"), left_out)

    def features(self, turns: Turns, row: Row, cut: Truncation, processor: Any) -> Any:
        """For turns that hold their pictures, with `processor` in place of the library's own."""
        library, body = self.library, self.library[0]
        name = row.pooling_params.get("prompt_name", library.default_prompt_name)
        processing = {
            "text": {"truncation": cut.strategy, "max_length": cut.limit},
            "chat_template": dict(row.chat_template_kwargs),
        }
        own, body.processor = body.processor, processor
        try:
            prompt = library.prompts[name] if name else None
            return library.preprocess([turns], prompt, processing_kwargs=processing)
        finally:
            body.processor = own

    def run(self, inputs: dict[str, torch.Tensor], prompt_length: int | None) -> torch.Tensor:
        """Logits, or an embedding that a last Normalize module has yet to scale."""
        features: dict[str, Any] = dict(inputs)
        if prompt_length is not None:
            features["prompt_length"] = prompt_length
        body, *rest = list(self.library)[: -1 if self.normalises else None]
        features = body(features)
        features[body.module_output_name] = features[body.module_output_name].float()
        for module in rest:
            features = module(features)
        return features["scores" if "scores" in features else "sentence_embedding"][0]


@contextmanager
def _with_weights(saved: Folder, base: Folder, tokenizer: Any) -> Iterator[Folder]:
    """`saved` as a whole model. Given an adapter, the library would fetch any base it names."""
    if saved is base:
        yield base
        return
    with tempfile.TemporaryDirectory(prefix="raylora-reference-") as whole:
        ignore = shutil.ignore_patterns("adapter_*", "checkpoint-*")
        shutil.copytree(saved.source, whole, ignore=ignore, dirs_exist_ok=True)
        tokenizer.save_pretrained(whole)
        config = base.json("config.json") | cross_encoder_settings(saved)
        Path(whole, "config.json").write_text(json.dumps(config))
        for name in _weights_files(base):
            Path(whole, name).symlink_to(Path(str(base.file(name))).resolve())
        yield Folder(whole)


def _weights_files(base: Folder) -> set[str]:
    for name in _WEIGHTS_FILES:
        if base.has(name):
            return {name}
        if index := base.json(f"{name}.index.json"):
            return {f"{name}.index.json", *index["weight_map"].values()}
    return set()
