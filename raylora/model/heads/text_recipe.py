"""How a sentence-transformers model, an embedder or a cross-encoder, wants its text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from raylora.adapters.files import MODULES_FILE, SENTENCE_CONFIG_FILE, ReadFile, read_json
from raylora.errors import AdapterError, RequestError, unknown_name
from raylora.requests import Prompt

# Loading options that sentence-transformers passes on, each under its old and its new name.
_LOADING_OPTIONS = ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
_HARMLESS_OPTIONS = {"trust_remote_code", "use_cache", "padding_side"}
_LOGIT_MODULES = ["Transformer", "LogitScore"]


@dataclass(frozen=True)
class TextRecipe:
    prompts: Mapping[str, str]
    default_prefix: str
    # Longer inputs are cut.
    max_length: int | None
    lowercases: bool
    # Arguments for the chat template, if texts go through it.
    chat_options: Mapping[str, Any] | None
    # Whether a chat that is cut keeps the template's closing tokens.
    restores_closing: bool
    # False if the prefix's tokens are attended to, but not pooled.
    pools_prefix: bool

    @classmethod
    def read(cls, read_file: ReadFile, pools_prefix: bool = True) -> Self:
        model = read_json(read_file, SENTENCE_CONFIG_FILE)
        transformer = read_json(read_file, "sentence_bert_config.json")
        processing = dict(transformer.get("processing_kwargs") or {})
        chat_options = dict(processing.pop("chat_template", None) or {})
        restores_closing = bool(chat_options.pop("restore_suffix", True))
        if any(processing.values()):
            raise AdapterError(f"its processing_kwargs {processing} are not supported")
        for name in _LOADING_OPTIONS:
            if unknown := sorted(set(transformer.get(name) or ()) - _HARMLESS_OPTIONS):
                raise AdapterError(f"its {name} set {unknown[0]!r:.60}, which is not supported")
        prompts = {name: str(text or "") for name, text in (model.get("prompts") or {}).items()}
        default = model.get("default_prompt_name")
        length = transformer.get("max_seq_length") or read_json(
            read_file, "tokenizer_config.json"
        ).get("model_max_length")
        chats = "message" in transformer.get("modality_config", ())
        return cls(
            prompts=prompts,
            default_prefix=prompts[default] if default else "",
            max_length=int(length) if length else None,
            lowercases=bool(transformer.get("do_lower_case")),
            chat_options=chat_options if chats else None,
            restores_closing=chats and restores_closing,
            # sentence-transformers cannot tell where a system turn ends, and pools it.
            pools_prefix=pools_prefix or chats,
        )

    def prefix(self, prompt_name: str | None) -> str:
        if prompt_name is None:
            return self.default_prefix
        if prompt_name not in self.prompts:
            raise RequestError(unknown_name("prompt_name", prompt_name, self.prompts))
        return self.prompts[prompt_name]

    def read_as(self, prefix: str, texts: tuple[str, ...]) -> Prompt:
        """The prompt that sentence-transformers would make of a text, or of a pair."""
        if self.chat_options is not None:
            roles = ("user",) if len(texts) == 1 else ("query", "document")
            turns = zip(roles, texts, strict=True)
            return self.chat(prefix, [{"role": role, "content": text} for role, text in turns])
        texts = (prefix + texts[0], *texts[1:])
        if self.lowercases:
            texts = tuple(text.lower() for text in texts)
        return texts[0] if len(texts) == 1 else (texts[0], texts[1])

    def chat(self, prefix: str, messages: list[Any]) -> dict[str, Any]:
        system = [{"role": "system", "content": prefix}] if prefix else []
        return {"messages": system + messages, "chat_template_kwargs": self.chat_options}


def listed_modules(read_file: ReadFile) -> list[tuple[str, str]]:
    """The class and folder of each module. A class from another package keeps its whole path."""
    data = read_file(MODULES_FILE) or b"[]"
    return [
        (path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path, folder)
        for path, folder in ((each["type"], each["path"]) for each in json.loads(data))
    ]


def cross_encoder_recipe(read_file: ReadFile) -> TextRecipe | None:
    """None if CrossEncoder did not save the folder with its modules."""
    with sentence_files():
        if read_json(read_file, SENTENCE_CONFIG_FILE).get("model_type") != "CrossEncoder":
            return None
        kinds = [kind for kind, _ in listed_modules(read_file)]
        if kinds not in ([], ["Transformer"], _LOGIT_MODULES):
            raise AdapterError(
                f"its CrossEncoder modules are {', '.join(kinds):.200}, and raylora runs only a "
                "Transformer with a classification head or LogitScore; run it with "
                "sentence-transformers"
            )
        return TextRecipe.read(read_file)


def scores_by_logits(read_file: ReadFile) -> bool:
    """Whether CrossEncoder saved the folder as a causal LM, some of whose logits are the score."""
    with sentence_files():
        if read_json(read_file, SENTENCE_CONFIG_FILE).get("model_type") != "CrossEncoder":
            return False
        return [kind for kind, _ in listed_modules(read_file)] == _LOGIT_MODULES


@contextmanager
def sentence_files() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise AdapterError(f"its sentence-transformers files are damaged: {error!r}") from error
