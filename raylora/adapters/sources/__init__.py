"""Where adapters and base models come from: local folders, the Hub and object stores."""

from raylora.adapters.sources.base_model import fetch_model
from raylora.adapters.sources.reader import AdapterChangedError, AdapterSources, Fingerprint

__all__ = ["AdapterChangedError", "AdapterSources", "Fingerprint", "fetch_model"]
