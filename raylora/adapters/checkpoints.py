"""The adapters that a sweep compares: their names, and where each stands in its training run."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from raylora.adapters.sources import AdapterSources
from raylora.errors import AdapterError, ConfigError, some_of
from raylora.storage.uris import absolute, last_name, public_name

# As transformers, verl, OpenRLHF and torchtune name a checkpoint's folder.
_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter|epoch)[-_=]?(\d{1,15})", re.IGNORECASE)


class Place(NamedTuple):
    # The name with its step left out, which a run's checkpoints share.
    run: str
    step: int


def place_in_run(name: str) -> Place | None:
    if not (found := list(_STEP.finditer(name))):
        return None
    start, stop = found[-1].span(1)
    return Place(f"{name[:start]}*{name[stop:]}", int(found[-1][1]))


def find_checkpoints(adapters: Any, include: str | Sequence[str] | None = None) -> dict[str, str]:
    """Locations by name, in training order.

    `adapters` is a root, a list of roots and adapters, or locations by name.
    """
    if isinstance(adapters, Mapping):
        found = {str(name): absolute(os.fspath(at)) for name, at in adapters.items()}
    else:
        roots = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
        if not isinstance(roots, Iterable) or not all(
            isinstance(root, str | os.PathLike) and root for root in roots
        ):
            raise ConfigError(f"adapters must be a root, or a list of locations, not {adapters!r}")
        found = _under(list(dict.fromkeys(absolute(os.fspath(root)) for root in roots)))
    if not found:
        raise ConfigError("adapters is empty, so there is nothing to sweep")
    globs = [include] if isinstance(include, str) else include or ["*"]
    names = [name for name in found if any(_matches(name, glob) for glob in globs)]
    if not names:
        raise ConfigError(f"no adapter's name matches {some_of(globs)}; there are {some_of(found)}")
    return {name: found[name] for name in sorted(names, key=_training_order)}


def _under(roots: list[str]) -> dict[str, str]:
    """Among several roots, a name starts with its root's last part, if that is unique."""
    sources, found = AdapterSources(), dict[str, str]()
    repeats = Counter(map(last_name, roots))
    for root in roots:
        label = last_name(root) if repeats[last_name(root)] == 1 else public_name(root)
        try:
            inside = sources.find(root)
        except AdapterError as error:
            if len(roots) == 1:
                raise ConfigError(str(error)) from None
            inside = [(label, root)]  # Its rows fail, and say why.
        prefix = f"{label}/" if len(roots) > 1 else ""
        found |= {prefix + name: at for name, at in inside if at != root}
        if any(at == root for _, at in inside):
            found["." if label in found else label] = root
    return found


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name.rpartition("/")[2], glob)


def _training_order(name: str) -> tuple[bool, str, int]:
    """What a trainer saves when it ends has no step, and comes last."""
    place = place_in_run(name)
    return (False, *place) if place else (True, name, 0)
