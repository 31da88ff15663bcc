"""transformers + PEFT, one adapter at a time: what the engine's results are held to.

The reference shares no parsing or model code with the engine, so that one mistake cannot hide in
both.
"""

from raylora.reference.model import Reference

__all__ = ["Reference"]
