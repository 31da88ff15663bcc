"""Run sampled rows through the engine, through the reference, and through the base."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch

from raylora.adapters.declared import other_head
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.audit.differences import cautions, differences, furthest_value
from raylora.audit.folders import adapter_folder, base_folder
from raylora.audit.probes import Probe, Values, run_probes
from raylora.audit.samples import Sample
from raylora.config import EngineConfig
from raylora.engine.build import choose_kernels
from raylora.model.description import describe
from raylora.reference import Prompt, Reference
from raylora.stage.settings import StageSettings

# In float32: for logprobs and a head's logits, and for an embedding of values up to one.
LOGIT_TOLERANCE = 1e-3
EMBEDDING_TOLERANCE = 1e-4
# In a 16-bit type, the engine may be this many times as far from float32 as PEFT is in that type.
ROUNDING_ALLOWANCE = 4


@dataclass
class Comparison:
    """Distances are the largest difference in any compared value of any row."""

    # None for the rows that name no adapter.
    name: str | None
    verdict: Literal["ok", "mismatch", "no effect", "failed"] = "failed"
    digest: str | None = None
    rows: int = 0
    distance_from_reference: float | None = None
    # None if the base has nothing to compare: no such head, labels or tokens.
    distance_from_base: float | None = None
    tolerance: float | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class _Expected:
    """What the reference makes of one sample's rows."""

    prompts: list[Prompt]
    values: list[Values]
    # The tolerance in float32.
    exact: float


def verify(
    samples: Sequence[Sample],
    settings: StageSettings,
    max_tokens: int,
    reference_device: str,
    on_progress: Callable[[int], None],
) -> list[Comparison]:
    """One comparison per sample. The engine and the references take turns, to share memory."""
    probes = run_probes(samples, settings, max_tokens)
    judge = _Judge(settings.engine_config(), reference_device)
    comparisons, measured = [], []
    for sample, own in zip(samples, probes, strict=True):
        result = Comparison(sample.name, rows=len(own), notes=list(sample.errors))
        comparisons.append(result)
        if own and (expected := judge.compare(sample, own, result)):
            measured.append((own, expected, result))
        on_progress(len(comparisons))
    # Last, since the base is given each adapter's own tokens.
    base = judge.base() if measured else None
    for own, expected, result in measured:
        if base is not None:
            _compare_with_base(base, own, expected, result)
    for result in comparisons:
        result.notes = list(dict.fromkeys(result.notes))
    return comparisons


class _Judge:
    def __init__(self, config: EngineConfig, device: str) -> None:
        self._config = config
        self._device = device
        cache = config.lora_cache_dir
        self._model = base_folder(config.model, cache, config.revision)
        self._tokenizer = config.tokenizer and fetch_model(config.tokenizer, cache, weights=False)
        description = describe(self._model, config.task, config.revision, config.quantization)
        self._layout = description.layout
        self._dtype = choose_kernels(config, description).dtype
        self._sources = AdapterSources(cache, config.lora_disk_bytes)

    def base(self) -> Reference | None:
        """None if it has no head for the task: a random one would be no measure."""
        base, layout = self._reference(None, torch.float32), self._layout
        random = {
            key.rpartition(".")[0].removeprefix(f"{layout.prefix}.") for key in base.untrained
        }
        fits = not other_head(type(base.model).__name__, layout.task)
        headless = layout.classifier and not (fits and random.isdisjoint(layout.classifier))
        return None if headless else base

    def compare(
        self, sample: Sample, probes: Sequence[Probe], result: Comparison
    ) -> _Expected | None:
        """Fills in all of `result` that does not depend on the base."""
        result.digest = probes[0].digest
        try:
            with self._snapshot(sample) as (folder, digest):
                prompts, values, faults = self._examine(probes, folder, result)
                rounded = values
                if self._dtype != torch.float32:
                    rounded = _measure(self._reference(folder, self._dtype), probes, prompts)
        except Exception as error:  # The libraries' own failures have no common class.
            result.notes.append(f"the reference cannot run it: {type(error).__name__}: {error}")
            return None

        exact = LOGIT_TOLERANCE
        if self._config.task.head == "embedding":
            exact = EMBEDDING_TOLERANCE * max(
                1, *(float(row["data"].abs().max()) for row in values)
            )
        result.tolerance = max(exact, ROUNDING_ALLOWANCE * (_distance(rounded, values) or 0))
        result.distance_from_reference = _distance([probe.values for probe in probes], values)
        if any(probe.digest != digest for probe in probes):
            faults.append(f"its files have the digest {digest}, which the engine did not use")
        far = (
            furthest_value(self._config.task_type, probe.values, own, result.tolerance)
            for probe, own in zip(probes, values, strict=True)
        )
        if note := next(filter(None, far), None):
            faults.append(note)

        result.notes += faults
        result.verdict = "mismatch" if faults else "failed" if sample.errors else "ok"
        return _Expected(prompts, values, exact)

    def _examine(
        self, probes: Sequence[Probe], folder: str | None, result: Comparison
    ) -> tuple[list[Prompt], list[Values], list[str]]:
        """The reference's prompts and values, and the faults that no rounding could explain."""
        reference = self._reference(folder, torch.float32)
        prompts = [reference.encode(probe.row, self._config.max_model_len) for probe in probes]
        values = _measure(reference, probes, prompts)
        result.notes += cautions(probes, reference)
        rows = zip(probes, prompts, values, strict=True)
        return prompts, values, [fault for row in rows for fault in differences(*row, reference)]

    def _reference(self, folder: str | None, dtype: torch.dtype) -> Reference:
        config = self._config
        return Reference(
            self._model,
            folder,
            config.task_type,
            dtype,
            self._device,
            config.revision,
            self._tokenizer,
            config.trust_remote_code,
            config.quantization,
        )

    @contextmanager
    def _snapshot(self, sample: Sample) -> Iterator[tuple[str | None, str | None]]:
        """A local folder with one version of the adapter's files, and that version's digest."""
        if sample.lora_request is None:
            yield None, None
            return
        files = self._sources.read(sample.lora_request.lora_path)
        with adapter_folder(files) as folder:
            yield folder, files.digest


def _compare_with_base(
    base: Reference, probes: Sequence[Probe], expected: _Expected, result: Comparison
) -> None:
    rows = zip(probes, expected.prompts, strict=True)
    if any(probe.highest_token(prompt) >= base.base_vocab_size for probe, prompt in rows):
        return
    plain = _measure(base, probes, expected.prompts)
    result.distance_from_base = _distance([probe.values for probe in probes], plain)
    # Taken in float32, so that the engine's rounding cannot pass for an effect.
    effect = _distance(expected.values, plain)
    if result.name is None or result.verdict != "ok" or effect is None:
        return
    if effect <= expected.exact:
        result.verdict = "no effect"
        result.notes.append("on these rows its results are the base model's")
    elif effect <= (result.tolerance or 0):
        result.notes.append(
            "its effect is within the rounding error; only dtype float32 can show that it is "
            "applied"
        )


def _measure(
    reference: Reference, probes: Sequence[Probe], prompts: Sequence[Prompt]
) -> list[Values]:
    return [probe.measure(reference, prompt) for probe, prompt in zip(probes, prompts, strict=True)]


def _distance(first: list[Values], second: list[Values]) -> float | None:
    """None if the two cannot be compared: by their shapes, or because one is not finite."""
    pairs = [(a[name], b[name]) for a, b in zip(first, second, strict=True) for name in a]
    if any(a.shape != b.shape for a, b in pairs):
        return None
    distance = float(torch.cat([(a - b).flatten() for a, b in pairs]).abs().max())
    return distance if math.isfinite(distance) else None
