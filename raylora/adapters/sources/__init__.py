"""Where adapters and base models come from: local folders, the Hub and object stores."""

from raylora.adapters.sources.base_model import fetch_model
from raylora.adapters.sources.reader import AdapterSources

__all__ = ["AdapterSources", "fetch_model"]
