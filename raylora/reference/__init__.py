"""What the engine's results are held to: the libraries that train adapters, one adapter at a time.

The reference shares no parsing, prompt or model code with the engine, so that one mistake cannot
hide in both.
"""

from raylora.reference.model import Reference
from raylora.reference.prompts import Prompt
from raylora.reference.rows import Row

__all__ = ["Prompt", "Reference", "Row"]
