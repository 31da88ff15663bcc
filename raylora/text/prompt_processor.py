"""The tokenizer, template and EOS of the base, and those of each adapter."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from raylora.adapters.files import TOKENIZER_FILES, bears_on_text, json_object
from raylora.errors import RequestError, warning_once
from raylora.text import tokenizer_files
from raylora.text.chat import ChatTemplate
from raylora.text.grammar import GrammarCompiler
from raylora.text.templates import TemplateRenderer
from raylora.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Shared:
    """What a base's processor has in common with its adapters'."""

    grammars: GrammarCompiler = field(default_factory=GrammarCompiler)
    templates: TemplateRenderer = field(default_factory=TemplateRenderer)
    warn: Callable[[str], None] = field(default_factory=warning_once)


class PromptProcessor:
    """Thread-safe. With no tokenizer it serves token ids only, and all text is empty."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate,
        configured_eos_ids: Sequence[int],
        shared: Shared | None = None,
        response_template: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.response_template = response_template
        self.shared = shared or Shared()
        self._configured_eos_ids = configured_eos_ids
        own = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
        self.eos_token_ids = frozenset([*configured_eos_ids, *own])
        # By their files, and shared by adapters that have the same, for as long as any is in use.
        self._tokenizers: WeakValueDictionary[Hashable, Tokenizer] = WeakValueDictionary()
        self._loading = threading.Lock()

    @classmethod
    def load(
        cls,
        source: str,
        revision: str | None,
        trust_remote_code: bool,
        eos_token_ids: Sequence[int],
    ) -> "PromptProcessor":
        tokenizer = tokenizer_files.load_tokenizer(source, revision, trust_remote_code)
        template = getattr(tokenizer.hf, "chat_template", None) if tokenizer else None
        template = template or tokenizer_files.processor_template(source)
        saved = tokenizer_files.response_template(vars(tokenizer.hf)) if tokenizer else None
        return cls(tokenizer, template, eos_token_ids, response_template=saved)

    def for_adapter(self, side_files: Mapping[str, bytes]) -> "PromptProcessor":
        """It may load a tokenizer, so keep the result for as long as the adapter."""
        files = {name: data for name, data in side_files.items() if bears_on_text(name)}
        if not files:
            return self
        tokenizer = self._adapter_tokenizer(files)
        template = tokenizer_files.adapter_template(files) or self.template
        saved = tokenizer_files.response_template(json_object(files, "tokenizer_config.json"))
        processor = PromptProcessor(
            tokenizer,
            template,
            tokenizer_files.adapter_eos_ids(files) or self._configured_eos_ids,
            self.shared,
            saved or (self.response_template if template == self.template else None),
        )
        unchanged = (
            processor.tokenizer is self.tokenizer
            and processor.template == self.template
            and processor.response_template == self.response_template
            and processor.eos_token_ids == self.eos_token_ids
        )
        return self if unchanged else processor

    def _adapter_tokenizer(self, files: Mapping[str, bytes]) -> Tokenizer | None:
        own = {name: files[name] for name in TOKENIZER_FILES if name in files}
        if not own:
            return self.tokenizer
        # Hashes, so that the key keeps no file alive.
        key = frozenset((name, len(data), hash(data)) for name, data in own.items())
        if known := self._tokenizers.get(key):
            return known
        with self._loading:
            tokenizer = self._tokenizers.get(key)
            if tokenizer is None:
                tokenizer = tokenizer_files.load_adapter_tokenizer(own, self.tokenizer)
                # Most trainers save the base's tokenizer unchanged.
                if self.tokenizer is not None and tokenizer.digest == self.tokenizer.digest:
                    tokenizer = self.tokenizer
                self._tokenizers[key] = tokenizer
        return tokenizer

    def decode_token(self, token_id: int) -> str:
        return self.tokenizer.decode_token(token_id) if self.tokenizer else ""

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, and the model folder has none; name one with the "
                "engine argument `tokenizer`"
            )
        return self.tokenizer
