"""Loads a model's tokenizer, and what an adapter folder changes about it."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from raylora.adapters.files import (
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    TOKENIZER_SETTINGS_FILES,
    VOCABULARY_FILES,
    json_object,
    read_local,
)
from raylora.errors import AdapterError, ConfigError
from raylora.text.chat import ChatTemplate
from raylora.text.tokenizer import Tokenizer
from raylora.values import shown

_NAMED_TEMPLATES = f"{TEMPLATES_FOLDER}/"


def load_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Tokenizer | None:
    """None for a model folder that has no tokenizer."""
    folder = Path(name)
    if (folder / "config.json").is_file() and not any(
        (folder / file).exists() for file in (*VOCABULARY_FILES, "tokenizer_config.json")
    ):
        return None
    try:
        return _checked(
            AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
        )
    except Exception as error:  # The Rust backend raises plain Exceptions.
        raise ConfigError(
            f"cannot load the tokenizer of {name!r}: {error}. Name another with the engine "
            "argument `tokenizer`"
        ) from error


def processor_template(folder: str) -> ChatTemplate:
    """Some multimodal checkpoints have theirs only in the file that their processor reads."""
    try:
        data = read_local(folder, "chat_template.json")
        return None if data is None else adapter_template({"chat_template.json": data})
    except AdapterError as error:
        raise ConfigError(f"cannot read the chat template of {folder!r}: {error}") from error


def _checked(hf: Any) -> Tokenizer:
    # Given no vocabulary file, transformers builds a tokenizer of special tokens alone.
    if len(hf) <= len(hf.added_tokens_decoder):
        raise ValueError("it has no vocabulary (tokenizer.json is missing or empty)")
    return Tokenizer(hf)


def load_adapter_tokenizer(files: Mapping[str, bytes], base: Tokenizer | None) -> Tokenizer:
    """The folder's tokenizer. Settings that come with no vocabulary apply to the base's."""
    contents = {name: files[name] for name in TOKENIZER_FILES if name in files}
    settings = {name: json_object(files, name) for name in TOKENIZER_SETTINGS_FILES}
    config = settings["tokenizer_config.json"]
    own_vocabulary = any(name in files for name in VOCABULARY_FILES)
    if "auto_map" in config and "tokenizer.json" not in files and own_vocabulary:
        raise AdapterError(
            "the adapter's tokenizer needs its own code (auto_map), and code from an adapter "
            "folder is never run; save it with a tokenizer.json"
        )
    try:
        with tempfile.TemporaryDirectory(prefix="raylora-tokenizer-") as temporary:
            folder = Path(temporary)
            if base is not None and not own_vocabulary:
                base.hf.save_pretrained(folder)
                saved = json.loads((folder / "tokenizer_config.json").read_bytes())
                config = saved | settings["special_tokens_map.json"] | config
            elif base is not None:
                # Saved files leave out whether the model takes token types: its class knew.
                inputs = {"model_input_names": base.hf.model_input_names}
                config = inputs | (config or base.hf.special_tokens_map)
            settings["tokenizer_config.json"] = config
            for name in ("tokenizer_config.json", "special_tokens_map.json"):
                contents[name] = json.dumps(_self_contained(settings[name])).encode()
            for name, content in contents.items():
                (folder / name).write_bytes(content)
            return _checked(_loader(folder, config, base).from_pretrained(folder))
    except Exception as error:  # The Rust backend raises plain Exceptions.
        raise AdapterError(
            f"the adapter's tokenizer cannot be loaded: {type(error).__name__}: {error}. Save it "
            "again, or remove its files to use the base model's"
        ) from error


def _self_contained(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that name code or files elsewhere, nor the template, read apart."""
    elsewhere = ("auto_map", "init_inputs", "trust_remote_code", "vocab", "merges", "chat_template")
    return {
        key: value
        for key, value in settings.items()
        if key not in elsewhere and not key.endswith(("_file", "_files", "_path"))
    }


def _loader(folder: Path, config: Mapping[str, Any], base: Tokenizer | None) -> Any:
    """One of transformers' own classes, whatever the folder asks for.

    A model's class rebuilds parts of tokenizer.json, and transformers overrules the class that
    some models name. So a class is trusted with that file only if the base was loaded by it too.
    """
    named = tokenizer_class_from_name(str(config.get("tokenizer_class")).removesuffix("Fast"))
    base_class = type(base.hf) if base is not None else None
    if (folder / "tokenizer.json").exists():
        return named if named is not None and named is base_class else PreTrainedTokenizerFast
    if named is not None and issubclass(named, PreTrainedTokenizerBase):
        return named
    if base_class is None:
        raise ValueError("it has neither a tokenizer.json nor a known tokenizer_class")
    return base_class


def adapter_template(files: Mapping[str, bytes]) -> ChatTemplate:
    """The folder's chat templates, with transformers' precedence: .jinja files come first."""
    named = {
        name.removeprefix(_NAMED_TEMPLATES).removesuffix(".jinja"): _text(files, name)
        for name in files
        if name.startswith(_NAMED_TEMPLATES) and name.endswith(".jinja")
    }
    if "chat_template.jinja" in files:
        named["default"] = _text(files, "chat_template.jinja")
    if not named:
        found = json_object(files, "tokenizer_config.json").get("chat_template")
        found = found or json_object(files, "chat_template.json").get("chat_template")
        if not found:
            return None
        try:
            listed = isinstance(found, list)
            named = {t["name"]: t["template"] for t in found} if listed else {"default": found}
        except (KeyError, TypeError):
            named = {"default": found}
    for template in named.values():
        if not isinstance(template, str) or not template.strip():
            raise AdapterError(f"the adapter's chat template is unusable: {shown(template)}")
    return named["default"] if named.keys() == {"default"} else named


def response_template(settings: Mapping[str, Any]) -> str | None:
    """As JSON text: how a tokenizer says that its model's replies are to be read."""
    found = settings.get("response_template")
    return json.dumps(found) if found else None


def adapter_eos_ids(files: Mapping[str, bytes]) -> list[int]:
    found = json_object(files, "generation_config.json").get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token_id) is int and token_id >= 0 for token_id in ids):
        raise AdapterError(
            f"eos_token_id in the adapter's generation_config.json must be token ids, not "
            f"{shown(found)}"
        )
    return ids


def _text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode()
    except UnicodeDecodeError as error:
        raise AdapterError(f"the adapter's {name} is not UTF-8 text: {error}") from None
