"""Run sampled rows through the engine, through transformers + PEFT, and through the base."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.audit.probes import Probe, run_probes
from raylora.audit.samples import Sample
from raylora.config import EngineConfig
from raylora.engine.build import choose_kernels
from raylora.model.description import describe
from raylora.reference import Reference
from raylora.stage.settings import StageSettings

# In float32: for logprobs and a head's logits, and for an embedding of values up to one.
LOGIT_TOLERANCE = 1e-3
EMBEDDING_TOLERANCE = 1e-4
# In a 16-bit type, the engine may be this many times as far from float32 as PEFT is in that type.
ROUNDING_ALLOWANCE = 4

Values = list[torch.Tensor]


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


def verify(
    samples: Sequence[Sample], settings: StageSettings, max_tokens: int, reference_device: str
) -> Iterator[Comparison]:
    """One comparison per sample. The engine and the references take turns, to share memory."""
    probes = run_probes(samples, settings, max_tokens)
    judge = _Judge(settings.engine_config(), reference_device)
    from_base = judge.base_values(probes)
    for sample, own, base in zip(samples, probes, from_base, strict=True):
        comparison = Comparison(
            sample.name, rows=len(own), notes=list(dict.fromkeys(sample.errors))
        )
        if own:
            judge.compare(sample, own, base, comparison)
        yield comparison


class _Judge:
    def __init__(self, config: EngineConfig, device: str) -> None:
        self._config = config
        self._device = device
        self._model = fetch_model(config.model, config.lora_cache_dir)
        description = describe(self._model, config.task, config.revision)
        self._layout = description.layout
        self._dtype = choose_kernels(config, description).dtype
        self._sources = AdapterSources(config.lora_cache_dir, config.lora_disk_bytes)

    def base_values(self, probes: Sequence[Sequence[Probe]]) -> list[Values | None]:
        """Each sample's values from the base, or None where it cannot give them."""
        base, layout = self._reference(None, torch.float32), self._layout
        random = {
            key.rpartition(".")[0].removeprefix(f"{layout.prefix}.") for key in base.untrained
        }
        headless = not random.isdisjoint(layout.classifier)
        return [
            None
            if headless or any(probe.highest_token >= layout.vocab_size for probe in own)
            else [probe.measure(base) for probe in own]
            for own in probes
        ]

    def compare(
        self, sample: Sample, probes: Sequence[Probe], base: Values | None, result: Comparison
    ) -> None:
        actual = [probe.values for probe in probes]
        result.digest = probes[0].digest
        try:
            with self._snapshot(sample) as (folder, digest):
                expected = self._measure(probes, folder, torch.float32)
                rounded = expected
                if self._dtype != torch.float32:
                    rounded = self._measure(probes, folder, self._dtype)
        except Exception as error:  # PEFT's own failures have no common class.
            result.notes.append(f"the reference cannot run it: {type(error).__name__}: {error}")
            return

        exact = LOGIT_TOLERANCE
        if self._config.task.head == "embedding":
            exact = EMBEDDING_TOLERANCE * max(1, *(float(row.abs().max()) for row in expected))
        result.tolerance = max(exact, ROUNDING_ALLOWANCE * (_distance(rounded, expected) or 0))
        distance = result.distance_from_reference = _distance(actual, expected)
        result.distance_from_base = _distance(actual, base)
        # Taken in float32, so that the engine's rounding cannot pass for an effect.
        effect = _distance(expected, base) if sample.lora_request is not None else None

        if any(probe.digest != digest for probe in probes):
            result.verdict = "mismatch"
            result.notes.append(f"its files have the digest {digest}, which the engine did not use")
        elif distance is None or distance > result.tolerance:
            result.verdict = "mismatch"
            result.notes.append("the engine's results differ from transformers + PEFT's")
        elif effect is not None and effect <= exact:
            result.verdict = "no effect"
            result.notes.append("on these rows its results are the base model's")
        else:
            result.verdict = "ok"
            if effect is not None and effect <= result.tolerance:
                result.notes.append(
                    "its effect is within the rounding error; only dtype float32 can show that "
                    "it is applied"
                )

    def _measure(self, probes: Sequence[Probe], folder: str | None, dtype: torch.dtype) -> Values:
        reference = self._reference(folder, dtype)
        return [probe.measure(reference) for probe in probes]

    def _reference(self, folder: str | None, dtype: torch.dtype) -> Reference:
        config = self._config
        return Reference(
            self._model, folder, config.task_type, dtype, self._device, config.revision
        )

    @contextmanager
    def _snapshot(self, sample: Sample) -> Iterator[tuple[str | None, str | None]]:
        """A local folder with one version of the adapter's files, and that version's digest."""
        if sample.lora_request is None:
            yield None, None
            return
        files = self._sources.read(sample.lora_request.lora_path)
        with tempfile.TemporaryDirectory(prefix="raylora-verify-") as folder:
            for name, data in files.contents.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
            yield folder, files.digest


def _distance(first: Values, second: Values | None) -> float | None:
    """None if the two cannot be compared: by their shapes, or because one is not finite."""
    if second is None or [row.shape for row in first] != [row.shape for row in second]:
        return None
    distance = float((torch.cat(first) - torch.cat(second)).abs().max())
    return distance if math.isfinite(distance) else None
