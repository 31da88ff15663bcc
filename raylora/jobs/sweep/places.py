"""Which adapters a sweep's output holds, and which of them have been saved anew since."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from raylora.adapters.sources import AdapterSources
from raylora.errors import AdapterError, ConfigError
from raylora.jobs.inputs.reading import ROW
from raylora.jobs.resume.output import OpenOutput, Output
from raylora.jobs.resume.summary import has_failed

_PLACES_FILE = "sweep.json"
_CHECKS_AT_ONCE = 8

# Adapters' names, and None for the base.
Places = tuple[str | None, ...]


def assign_places(
    output: Output, opened: OpenOutput, adapters: Mapping[str, str], num_rows: int
) -> Places:
    """The base, the adapters of earlier runs, then the new ones. A place is never given twice.

    Rows that failed under files that have since changed become pending: a trainer was saving them.
    """
    location, earlier, versions = output.state / _PLACES_FILE, [None], {}
    if opened.parts.files():
        try:
            saved = json.loads(location.read())
            earlier, versions = list(saved["adapters"]), dict(saved["versions"])
        except (OSError, ValueError, LookupError, TypeError):
            raise ConfigError(
                f"{location} is missing or damaged, so the sweep cannot be resumed; choose "
                "another output"
            ) from None
    places = tuple(dict.fromkeys([*earlier, *adapters]))
    with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
        now: dict[str | None, str | None] = dict(
            zip(adapters, pool.map(_version, adapters.values()), strict=True)
        )
    anew = [
        at for at, name in enumerate(earlier) if now.get(name) not in (None, versions.get(name))
    ]

    def unwanted(table: pa.Table) -> pa.Array:
        is_anew = np.isin(table[ROW].to_numpy() // num_rows, anew)
        return pa.array(is_anew & has_failed(table).to_numpy())

    if anew:
        opened.reopen()
        opened.parts.discard(unwanted)
    opened.write_json(location, {"adapters": places, "versions": versions | now})
    return places


def _version(location: str) -> str | None:
    try:
        stamps = AdapterSources(image_settings=True).open(location).version().stamps
    except AdapterError:
        return None
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
