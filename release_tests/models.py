"""Each task's base model, and the folder that holds its two trained adapters."""

from pathlib import Path

from raylora import demo

MODELS = {
    "generate": demo.MODEL,
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    # This base has a trained head, so there is a base label for an adapter to flip.
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def adapter_root(task: str) -> Path:
    return demo.ADAPTERS if task == "generate" else Path(__file__).parent / "adapters" / task
