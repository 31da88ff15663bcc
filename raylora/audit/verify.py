"""Run sampled rows through the engine, through the reference, and through the base."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from PIL import Image

from raylora.adapters.declared import other_head
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.audit.differences import cautions, differences, furthest_value
from raylora.audit.folders import adapter_folder, base_folder
from raylora.audit.probes import Probe, Values, run_probes
from raylora.audit.rounding import Rounding, gaps, rounding_of
from raylora.audit.samples import Sample
from raylora.config import EngineConfig
from raylora.engine.start_up import choose_kernels
from raylora.images.decode import decode
from raylora.images.sources import ImageSources
from raylora.model.description import describe
from raylora.reference import Prompt, Reference
from raylora.stage.settings import StageSettings
from raylora.vllm_arguments import INT8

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
    # Under quantization="int8". All of the above is then of the same engine without it.
    int8: Rounding | None = None
    # Those of `rows` that have images, or else the one row of generated pictures.
    image_rows: int = 0


@dataclass
class _Expected:
    """What the reference makes of one sample's rows."""

    probes: Sequence[Probe]
    prompts: list[Prompt]
    values: list[Values]
    # The tolerance in float32.
    exact: float
    # The same for the rows as they ran in int8, where a greedy continuation may differ.
    int8: "_Expected | None" = None

    def only(self, generated: bool) -> "_Expected":
        """The row of generated pictures, or the user's rows."""
        kept = [at for at, probe in enumerate(self.probes) if probe.generated == generated]
        return _Expected(
            [self.probes[at] for at in kept],
            [self.prompts[at] for at in kept],
            [self.values[at] for at in kept],
            self.exact,
            self.int8 and self.int8.only(generated),
        )


def verify(
    samples: Sequence[Sample],
    settings: StageSettings,
    max_tokens: int,
    reference_device: str,
    on_progress: Callable[[int], None],
) -> list[Comparison]:
    """One comparison per sample. The engine and the references take turns, to share memory."""
    probes = run_probes(samples, settings, max_tokens)
    rounded: list[list[Probe]] = [[] for _ in samples]
    if settings.engine_config().quantization == INT8:
        # No tolerance that allows for int8 would catch a small fault, so the exact engine runs too.
        exact = {**(settings.engine_kwargs or {}), "quantization": None}
        settings = replace(settings, engine_kwargs=exact)
        probes, rounded = run_probes(samples, settings, max_tokens), probes
    judge = _Judge(settings.engine_config(), reference_device)
    comparisons, measured = [], []
    for sample, own, in_int8 in zip(samples, probes, rounded, strict=True):
        result = Comparison(sample.name, notes=list(sample.errors))
        result.rows = sum(not probe.generated for probe in own)
        comparisons.append(result)
        if result.rows:
            result.image_rows = sum(probe.row.has_images for probe in own)
            result.notes += [f"a row with images would fail: {why}" for why in sample.image_errors]
        if result.rows and (expected := judge.compare(sample, own, in_int8, result)):
            measured.append((expected, result))
        on_progress(len(comparisons))
    # Last, since the base is given each adapter's own tokens.
    base = judge.base() if measured else None
    for expected, result in measured:
        if base is not None:
            _compare_with_base(base, expected, result)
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
        self._sources = AdapterSources(
            cache, config.lora_disk_bytes, image_settings=self._layout.vision is not None
        )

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
        self, sample: Sample, probes: Sequence[Probe], in_int8: Sequence[Probe], result: Comparison
    ) -> _Expected | None:
        """Fills in all of `result` that does not depend on the base."""
        result.digest = probes[0].digest
        try:
            with self._snapshot(sample) as (folder, digest):
                expected, faults = self._examine(probes, in_int8, folder, result)
                prompts, values = expected.prompts, expected.values
                rounded = values
                if self._dtype != torch.float32:
                    rounded = _measure(self._reference(folder, self._dtype), probes, prompts)
        except Exception as error:  # The libraries' own failures have no common class.
            result.notes.append(f"the reference cannot run it: {type(error).__name__}: {error}")
            return None

        allowed = ROUNDING_ALLOWANCE * (_distance(rounded, values) or 0)
        result.tolerance = max(expected.exact, allowed)
        result.distance_from_reference = _distance([probe.values for probe in probes], values)
        if any(probe.digest != digest for probe in (*probes, *in_int8)):
            faults.append(f"its files have the digest {digest}, which the engine did not use")
        far: dict[str, str] = {}
        for probe, own in zip(probes, values, strict=True):
            if note := furthest_value(self._config.task_type, probe.values, own, result.tolerance):
                far.setdefault(_kind_of_row(probe), note)
        faults += [kind + note for kind, note in far.items()]
        if expected.int8:
            embeds = self._config.task.head == "embedding"
            result.int8 = rounding_of(in_int8, expected.int8.values, embeds)
            if result.int8 is None:
                faults.append("in int8 its values are not finite, or have another shape")

        result.notes += faults
        result.verdict = "mismatch" if faults else "failed" if sample.errors else "ok"
        return expected

    def _examine(
        self,
        probes: Sequence[Probe],
        in_int8: Sequence[Probe],
        folder: str | None,
        result: Comparison,
    ) -> tuple[_Expected, list[str]]:
        """What the reference expects, and the faults that no rounding could explain."""
        reference = self._reference(folder, torch.float32)
        expected = self._expect(reference, probes)
        expected.int8 = self._expect(reference, in_int8) if in_int8 else None
        result.notes += cautions(probes, reference)
        rows = zip(probes, expected.prompts, expected.values, strict=True)
        return expected, [
            _kind_of_row(row[0]) + fault for row in rows for fault in differences(*row, reference)
        ]

    def _expect(self, reference: Reference, probes: Sequence[Probe]) -> _Expected:
        prompts = [reference.encode(probe.row, self._config.max_model_len) for probe in probes]
        values, exact = _measure(reference, probes, prompts), LOGIT_TOLERANCE
        if self._config.task.head == "embedding":
            largest = max(float(row["data"].abs().max()) for row in values)
            exact = EMBEDDING_TOLERANCE * max(1, largest)
        return _Expected(probes, prompts, values, exact)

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
            self._open_image,
        )

    def _open_image(self, source: object) -> Image.Image:
        """Both sides are given the pixels that the job would read."""
        allowed = self._config.allowed_local_media_path, self._config.allowed_media_domains
        return decode(ImageSources(*allowed).read(source))

    @contextmanager
    def _snapshot(self, sample: Sample) -> Iterator[tuple[str | None, str | None]]:
        """A local folder with one version of the adapter's files, and that version's digest."""
        if sample.lora_request is None:
            yield None, None
            return
        files = self._sources.read(sample.lora_request.lora_path)
        with adapter_folder(files) as folder:
            yield folder, files.digest


def _kind_of_row(probe: Probe) -> str:
    if not probe.row.has_images:
        return ""
    return "with a generated picture, " if probe.generated else "with images, "


def _compare_with_base(base: Reference, expected: _Expected, result: Comparison) -> None:
    """On the user's rows: an effect on pictures does nothing for a job that has none."""
    expected, pictured = expected.only(generated=False), expected.only(generated=True)
    if (plain := _on_base(base, expected)) is None:
        return
    result.distance_from_base = _distance([probe.values for probe in expected.probes], plain)
    # Taken in float32, so that the engine's rounding cannot pass for an effect.
    effect = _distance(expected.values, plain)
    if result.name is None or result.verdict != "ok" or effect is None:
        return
    if effect <= expected.exact:
        result.verdict = "no effect"
        result.notes.append("on these rows its results are the base model's")
        plain = _on_base(base, pictured)
        if plain and (_distance(pictured.values, plain) or 0) > expected.exact:
            result.notes.append("it does change a row with images, and these rows have none")
    elif effect <= (result.tolerance or 0):
        result.notes.append(
            "its effect is within the rounding error; only dtype float32 can show that it is "
            "applied"
        )
    elif expected.int8 and result.int8 and (plain := _on_base(base, expected.int8)):
        from_base = _distance([probe.values for probe in expected.int8.probes], plain)
        if from_base is not None and 2 * from_base < result.int8.largest:
            result.verdict = "no effect"
            result.notes.append("in int8 its results are far nearer the base model's than its own")
        elif effect <= result.int8.largest:
            result.notes.append("int8 moves its results by more than the adapter itself does")


def _on_base(base: Reference, expected: _Expected) -> list[Values] | None:
    """None if the rows hold tokens that the base lacks."""
    rows = zip(expected.probes, expected.prompts, strict=True)
    if any(probe.highest_token(prompt) >= base.base_vocab_size for probe, prompt in rows):
        return None
    return _measure(base, expected.probes, expected.prompts)


def _measure(
    reference: Reference, probes: Sequence[Probe], prompts: Sequence[Prompt]
) -> list[Values]:
    return [probe.measure(reference, prompt) for probe, prompt in zip(probes, prompts, strict=True)]


def _distance(first: list[Values], second: list[Values]) -> float | None:
    return None if (sizes := gaps(first, second)) is None else float(sizes.max())
