"""The tokenizer that an adapter was trained with: its folder's, completed from the base's."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from raylora.reference.folder import Folder

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tekken.json", "vocab.json", "vocab.txt"),
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates")


def has_tokenizer(folder: Folder) -> bool:
    return folder.has(*VOCABULARIES, *_SETTINGS)


def load_tokenizer(base: Folder, adapter: Folder | None, trust_remote_code: bool) -> Any:
    """None if neither has one. Only the base's code is ever trusted."""
    inherited = _load(base, trust_remote_code) if has_tokenizer(base) else None
    if inherited is not None and not inherited.chat_template:  # A processor's, then.
        inherited.chat_template = base.json("chat_template.json").get("chat_template")
    if adapter is None:
        return inherited
    if adapter.has(*VOCABULARIES) and adapter.has("tokenizer_config.json"):
        tokenizer = _load(adapter)
    elif any(
        Path(adapter.source, name).exists() for name in (*VOCABULARIES, *_SETTINGS, *_TEMPLATES)
    ):
        tokenizer = _over_base(adapter, inherited)
    else:
        tokenizer = inherited
    if tokenizer is not None:
        if not adapter.has(*_TEMPLATES):
            configs = map(adapter.json, ("tokenizer_config.json", "chat_template.json"))
            legacy = next(filter(None, (config.get("chat_template") for config in configs)), None)
            if isinstance(legacy, str):
                tokenizer.chat_template = legacy
        if inherited is not None:
            tokenizer.chat_template = tokenizer.chat_template or inherited.chat_template
    return tokenizer


def _over_base(adapter: Folder, inherited: Any) -> Any:
    """A folder with only some of a tokenizer's files, laid over the base's."""
    with tempfile.TemporaryDirectory(prefix="raylora-reference-") as merged:
        if inherited is not None:
            inherited.save_pretrained(merged)
        settings = Folder(merged).json("tokenizer_config.json")
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= adapter.json(name)
        # Either would outrank the adapter's own, if that is in an older file.
        for name in ("chat_template.jinja", *(["tokenizer.json"] * adapter.has(*VOCABULARIES))):
            Path(merged, name).unlink(missing_ok=True)
        weights = shutil.ignore_patterns(
            "adapter_*", "config.json", "*.safetensors", "*.bin", "*.pt"
        )
        shutil.copytree(adapter.source, merged, ignore=weights, dirs_exist_ok=True)
        Path(merged, "tokenizer_config.json").write_text(json.dumps(settings))
        return _load(Folder(merged))


def _load(folder: Folder, trust_remote_code: bool = False) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        folder.source, revision=folder.revision, trust_remote_code=trust_remote_code
    )
