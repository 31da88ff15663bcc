"""From an adapter's files to an Adapter for one base model: exact, or an AdapterError."""

import logging
import threading

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.change import Change
from raylora.adapters.files import CONFIG_FILE, WEIGHTS_FILES, AdapterFiles
from raylora.adapters.fitting import BaseWeights, Fitter
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft_format import parse_adapter
from raylora.adapters.tensor_file import is_finite
from raylora.errors import AdapterError

__all__ = ["BaseWeights", "load_adapter"]

logger = logging.getLogger("raylora")

_MAX_REMEMBERED = 1 << 14
_warned: set[str] = set()
_warned_lock = threading.Lock()


def load_adapter(
    files: AdapterFiles,
    layout: ModelLayout,
    base: BaseWeights,
    dtype: torch.dtype,
    max_rank: int | None,
) -> Adapter:
    try:
        with torch.no_grad():
            return _load(files, layout, base, dtype, max_rank)
    except AdapterError as error:
        raise AdapterError(f"adapter {files.location}: {error}") from error


def _load(
    files: AdapterFiles,
    layout: ModelLayout,
    base: BaseWeights,
    dtype: torch.dtype,
    max_rank: int | None,
) -> Adapter:
    parsed = parse_adapter(files, layout)
    if max_rank is not None and (rank := max(parsed.ranks, default=0)) > max_rank:
        raise AdapterError(
            f"its rank, {rank}, is above max_lora_rank={max_rank}; raise that or leave it unset"
        )
    changes = dict(parsed.changes)
    if parsed.vocab_size != layout.vocab_size and LM_HEAD in layout.modules:
        changes.setdefault(LM_HEAD, Change())  # A smaller vocabulary cuts the base's head short.
    fitter = Fitter(layout, base, parsed.vocab_size)
    for name, change in changes.items():
        fitter.add(name, change)
    weights = fitter.packer.pack(dtype)
    if not is_finite(weights):
        raise AdapterError(
            f"its weights, once scaled, are not finite in {str(dtype).removeprefix('torch.')}; "
            "check lora_alpha, or run with dtype bfloat16 or float32"
        )

    for warning in parsed.warnings:
        if _is_new(warning):  # Said once, however many adapters it is true of.
            logger.warning("adapter %s: %s", files.location, warning)
    if not fitter.has_effect and _is_new(f"{files.location} {files.digest}"):
        logger.warning(
            "adapter %s changes nothing, so its rows equal the base model's: its alpha or "
            "its B matrices are zero, as they are before training",
            files.location,
        )
    return Adapter(
        digest=files.digest,
        weights=weights,
        table=fitter.table,
        patches=fitter.patches,
        vocab_size=parsed.vocab_size,
        label_names=parsed.label_names,
        problem_type=parsed.problem_type,
        side_files={
            name: data
            for name, data in files.contents.items()
            if name != CONFIG_FILE and name not in WEIGHTS_FILES
        },
    )


def _is_new(warning: str) -> bool:
    """An evicted adapter is loaded again, and should not warn again."""
    with _warned_lock:
        if warning in _warned:
            return False
        if len(_warned) >= _MAX_REMEMBERED:
            _warned.clear()
        _warned.add(warning)
        return True
