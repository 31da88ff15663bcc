"""The base model, as transformers loads it."""

from typing import Any


def load_base(
    auto: Any, source: str, quantization: str | None, **options: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    model, report = auto.from_pretrained(
        source, output_loading_info=True, trust_remote_code=False, **options
    )
    return model, set(report["missing_keys"])
