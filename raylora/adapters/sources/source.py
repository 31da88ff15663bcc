"""All that the host cache knows of where an adapter comes from."""

from typing import NamedTuple, Protocol

from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources.folder import Stamp
from raylora.errors import AdapterError

READ_ATTEMPTS = 5
Stamps = tuple[tuple[str, Stamp], ...]


class AdapterChangedError(AdapterError):
    """The files were being written. Another attempt may find them at rest."""

    def __init__(self, message: str = "its files kept changing while they were read") -> None:
        super().__init__(message)


class Fingerprint(NamedTuple):
    """One version of the files at a location, known without reading them."""

    stamps: Stamps
    # Where they are, which for an `Either` only the check can tell.
    location: str = ""

    @property
    def size(self) -> int:
        return sum(stamp.size for _, stamp in self.stamps)


class AdapterSource(Protocol):
    """Hashable: equal sources share their checks and loads. Its methods run on any thread."""

    @property
    def name(self) -> str:
        """For messages, so with no credentials."""

    @property
    def store(self) -> str | None:
        """The same for all the sources that an outage takes together. None is this machine."""

    def version(self) -> Fingerprint:
        """Once this has returned, any write to the adapter changes it."""

    def read(self, version: Fingerprint) -> AdapterFiles:
        """Exactly that version, or AdapterChangedError if it is no longer to be had."""

    def read_downloaded(self, version: Fingerprint) -> AdapterFiles | None:
        """That version without asking the store, if this machine has a copy."""
