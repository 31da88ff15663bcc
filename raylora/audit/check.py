"""Judge adapters against a base by the engine's own rules, without the base's weights."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from raylora.adapters.adapter import Adapter, ModuleDelta, TowerDelta
from raylora.adapters.build import load_without_base
from raylora.adapters.files import IMAGE_SETTINGS_FILES
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.naming import AdapterNames
from raylora.adapters.peft.format import ParsedAdapter, parse_adapter
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.attempts import only
from raylora.config import EngineConfig
from raylora.engine.prepare import Preparer
from raylora.engine.request import Request
from raylora.engine.start_up import describe_rank
from raylora.errors import AdapterError, RequestError
from raylora.images.processor import ImageProcessor
from raylora.model.heads.lookup import Heads
from raylora.model.loading import eos_token_ids
from raylora.model.rope import rope_rule
from raylora.requests import Prompt
from raylora.storage.uris import redact
from raylora.text.prompt_processor import PromptProcessor

# Reading is what takes time, in an object store above all.
_READERS = 4
_USER = {"role": "user", "content": "Hello"}
# Some templates insist on a system turn, and some forbid one.
_CHATS = ([_USER], [{"role": "system", "content": "Be brief."}, _USER])
_PROJECTOR = re.compile(r"connector|merger|multi_modal_projector|embed_vision")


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
    """Takes each adapter, and a row for it, down a job's own path as far as the first step."""

    def __init__(
        self, model: str, task: str, revision: str | None = None, ranks: int | None = None
    ) -> None:
        settings = {"revision": revision, "tensor_parallel_size": ranks}
        self._config = config = EngineConfig.from_kwargs(model, task, settings)
        source = fetch_model(model, revision=revision, weights=False)
        self._description = base = describe_rank(config, source)
        rope_rule(base)
        self._heads = Heads(base)
        self._processor = PromptProcessor.load(source, revision, False, eos_token_ids(base))
        self._prepare = Preparer(config, base, self._heads, self._processor, base.max_positions)
        self._sources = AdapterSources(image_settings=base.layout.vision is not None)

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
                yield from pool.map(partial(self._check_one, root), found)
        finally:
            pool.shutdown(cancel_futures=True)
            self._processor.shared.templates.close()

    def _check_one(self, root: str, found: tuple[str, str]) -> Finding:
        name, location = found
        layout, finding = self._description.layout, Finding(name, redact(location))
        try:
            if location != root and not AdapterNames(self._config.model, root, None).resolve(name):
                raise AdapterError("a row with this name would get the base model; rename it")
            files = self._sources.read(location)
            finding.digest = files.digest
            parsed = parse_adapter(files, layout)
            tower = parsed.tower or TowerDelta()
            finding.ranks = sorted({*parsed.ranks, *(lora.rank for lora in tower.loras.values())})
            finding.modules = list(dict.fromkeys(map(_short_name, _trained(parsed))))
            finding.features = _features(parsed, layout) + _tower_features(parsed)
            if files.contents.keys() & IMAGE_SETTINGS_FILES:
                finding.features.append("own image settings")
            finding.warnings = list(parsed.warnings)
            adapter = load_without_base(files, parsed, layout)
            self._try_rows(self._prepare.with_tokenizer(adapter, 0), finding)
        except (AdapterError, RequestError) as error:
            finding.reason = getattr(error, "reason", None) or str(error)
            return finding

        finding.verdict = "ok"
        deltas = parsed.deltas.values()
        refusal = tower.refusal or self._settings_refusal(adapter)
        fails = refusal and f"its rows with images fail: {refusal}"
        if not any(delta.lora_has_effect for delta in deltas):
            zero = parsed.why_no_effect
            if parsed.vocab_size != layout.vocab_size or any(map(_replaces, deltas)):
                finding.warnings.append(f"only its saved weights can have an effect: {zero}")
            elif fails:
                finding.verdict, finding.reason = "refused", f"{fails}. It changes no other row"
                return finding
            elif parsed.tower:
                finding.warnings.append(f"it changes only rows with images: {zero}")
            else:
                finding.verdict, finding.reason = "no effect", f"it changes nothing: {zero}"
        finding.warnings += [fails] if fails else []
        return finding

    @cached_property
    def _image_processor(self) -> ImageProcessor:
        return ImageProcessor(self._description, self._processor.require_tokenizer("an image"))

    def _settings_refusal(self, adapter: Adapter) -> str | None:
        try:
            if adapter.side_files.keys() & IMAGE_SETTINGS_FILES:
                self._image_processor.under(adapter.side_files)
        except (AdapterError, RequestError) as error:
            return str(error)
        return None

    def _try_rows(self, adapter: Adapter, finding: Finding) -> None:
        task, base = self._config.task, self._processor
        own = self._prepared(adapter, {"prompt_token_ids": [0]})
        differences = {
            "own tokenizer": own.tokenizer is not base.tokenizer,
            "own chat template": own.template != base.template,
            "own EOS": own.eos_token_ids != base.eos_token_ids,
        }
        finding.features += [feature for feature, differs in differences.items() if differs]
        if task.head == "embedding" and (head := self._heads.of(adapter)) is not self._heads.base:
            finding.features.append(f"{'+'.join(head.modules.modes)} pooling")
        if own.tokenizer is None:
            return
        self._prepared(adapter, ("Hello", "there") if task.scores_pairs else "Hello")
        if own.tokenizer is not base.tokenizer:
            added = own.tokenizer.added_tokens
            if lost := [text for token, text in added.items() if token >= adapter.vocab_size]:
                finding.warnings.append(
                    f"no embedding was saved for {len(lost)} added token(s), such as "
                    f"{lost[0]!r:.40}; a prompt that has one fails"
                )
        if own.template != base.template and (failure := self._chat_failure(adapter)):
            if task.generates:
                raise AdapterError(failure)
            finding.warnings.append(failure)

    def _chat_failure(self, adapter: Adapter) -> str | None:
        failures = []
        for messages in _CHATS:
            try:
                self._prepared(adapter, {"messages": messages})
            except RequestError as error:
                failures.append(f"its rows with messages fail: {error}")
            else:
                return None
        return failures[0]

    def _prepared(self, adapter: Adapter, prompt: Prompt) -> PromptProcessor:
        """Raises what a row with this prompt would. Returns the row's processor."""
        request = Request("check", prompt, self._config.task.params_type(), None, None)
        return only(self._prepare([(request, adapter)], quick=False)).processor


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


def _tower_features(parsed: ParsedAdapter) -> list[str]:
    if (tower := parsed.tower) is None or tower.refusal:
        return ["tower weights (unused for text)"] * parsed.has_towers
    kinds = {"{} LoRA": tower.loras, "saved {} weights": tower.tensors}
    features = {
        kind.format("projector" if _PROJECTOR.search(name) else "tower")
        for kind, names in kinds.items()
        for name in names
    }
    return sorted(features)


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
        "expert LoRA": any(layout.modules[name].kind == "experts" for name in adapted),
        "router LoRA": any(name in adapted for name in layout.routers),
        "activated LoRA": config.invocation,
        "saved modules": any(name not in layout.classifier for name in saved),
        "trained tokens": config.trainable_tokens,
        f"vocabulary of {parsed.vocab_size}": parsed.vocab_size != layout.vocab_size,
        f"{0 if head is None else len(head)}-label head": head is not None,
        "label names": parsed.label_names,
    }
    return [feature for feature, value in present.items() if value]
