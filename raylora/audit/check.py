"""Judge adapters against a base by the engine's own rules, without the base's weights."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from raylora.adapters.adapter import ModuleDelta
from raylora.adapters.files import AdapterFiles, bears_on_text
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft.format import ParsedAdapter, parse_adapter
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.errors import AdapterError
from raylora.model.description import describe
from raylora.model.heads.sentence_recipe import SentenceRecipe
from raylora.model.loading import eos_token_ids
from raylora.storage.uris import redact
from raylora.tasks import TASKS
from raylora.text.prompt_processor import PromptProcessor

# Reading is what takes time, in an object store above all.
_READERS = 4


@dataclass
class Finding:
    name: str
    location: str
    verdict: Literal["ok", "no effect", "refused"] = "refused"
    digest: str | None = None
    ranks: list[int] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why the verdict is not "ok".
    reason: str | None = None


class Checker:
    def __init__(self, model: str, task: str, revision: str | None = None) -> None:
        self._description = describe(fetch_model(model, weights=False), TASKS[task], revision)
        self._sources = AdapterSources()

    def check(self, roots: Sequence[str]) -> Iterator[Finding]:
        """One finding for each adapter at or under each root, in order."""
        pool = ThreadPoolExecutor(_READERS)
        try:
            for root in roots:
                try:
                    found = self._sources.find(root)
                except AdapterError as error:
                    yield Finding(redact(root), redact(root), reason=str(error))
                    continue
                yield from pool.map(lambda pair: self._check_one(*pair), found)
        finally:
            pool.shutdown(cancel_futures=True)

    def _check_one(self, name: str, location: str) -> Finding:
        layout = self._description.layout
        finding = Finding(name, redact(location))
        try:
            files = self._sources.read(location)
            finding.digest = files.digest
            parsed = parse_adapter(files, layout)
            finding.ranks = parsed.ranks
            finding.modules = list(dict.fromkeys(map(_short_name, _trained(parsed))))
            finding.features = _features(parsed, layout)
            finding.warnings = list(parsed.warnings)
            self._check_side_files(files, parsed, finding)
        except AdapterError as error:
            finding.reason = error.reason or str(error)
            return finding

        finding.verdict = "ok"
        deltas = parsed.deltas.values()
        if not any(delta.lora_has_effect for delta in deltas):
            zero = "its alpha or its B matrices are zero, as they are before training"
            if parsed.vocab_size != layout.vocab_size or any(map(_replaces, deltas)):
                finding.warnings.append(f"only its saved weights can have an effect: {zero}")
            else:
                finding.verdict, finding.reason = "no effect", f"it changes nothing: {zero}"
        return finding

    def _check_side_files(
        self, files: AdapterFiles, parsed: ParsedAdapter, finding: Finding
    ) -> None:
        if any(map(bears_on_text, files.contents)):
            base = self._processor
            own = base.for_adapter(files.contents)
            differences = {
                "own tokenizer": own.tokenizer is not base.tokenizer,
                "own chat template": own.template != base.template,
                "own EOS": own.eos_token_ids != base.eos_token_ids,
            }
            finding.features += [feature for feature, differs in differences.items() if differs]
            if own.tokenizer is not None and own.tokenizer is not base.tokenizer:
                added = own.tokenizer.added_tokens
                if lost := [text for token, text in added.items() if token >= parsed.vocab_size]:
                    finding.warnings.append(
                        f"no embedding was saved for {len(lost)} added token(s), such as "
                        f"{lost[0]!r:.40}; a prompt that has one fails"
                    )
        if self._description.layout.task.head == "embedding" and (
            recipe := SentenceRecipe.read(files.contents.get)
        ):
            recipe.width(self._description.config.hidden_size)
            finding.features.append(f"{'+'.join(recipe.modes)} pooling")

    @cached_property
    def _processor(self) -> PromptProcessor:
        base = self._description
        return PromptProcessor.load(base.source, base.revision, False, eos_token_ids(base))


def _replaces(delta: ModuleDelta) -> bool:
    """Whether it has trained values that only the base's weights could show to be unchanged."""
    saved = delta.weight is not None and not delta.frozen
    return saved or delta.bias is not None or delta.rows is not None


def _trained(parsed: ParsedAdapter) -> list[str]:
    return [
        name
        for name, delta in parsed.deltas.items()
        if delta.rank or delta.rows is not None or (delta.weight is not None and not delta.frozen)
    ]


def _short_name(module: str) -> str:
    return module.rpartition(".")[2]


def _features(parsed: ParsedAdapter, layout: ModelLayout) -> list[str]:
    config, deltas = parsed.config, parsed.deltas
    adapted = [name for name, delta in deltas.items() if delta.rank]
    saved = [name for name, c in deltas.items() if c.weight is not None and not c.frozen]
    head = deltas.get(layout.classifier[-1], ModuleDelta()).weight if layout.classifier else None
    present = {
        "DoRA": config.use_dora,
        "rsLoRA": config.use_rslora,
        "rank pattern": config.targeting.rank_pattern,
        "alpha pattern": config.targeting.alpha_pattern,
        "lora_bias": config.lora_bias,
        "biases": any(c.bias is not None and c.weight is None for c in deltas.values()),
        "embedding LoRA": any(layout.modules[name].kind == "embedding" for name in adapted),
        "lm_head LoRA": LM_HEAD in adapted,
        "saved modules": any(name not in layout.classifier for name in saved),
        "trained tokens": config.trainable_tokens,
        f"vocabulary of {parsed.vocab_size}": parsed.vocab_size != layout.vocab_size,
        f"{0 if head is None else len(head)}-label head": head is not None,
        "label names": parsed.label_names,
    }
    return [feature for feature, value in present.items() if value]
