"""A program written against any release keeps working."""

import json
from pathlib import Path

import pytest

from tests.support.surface import surface

RELEASES = sorted((Path(__file__).parents[1] / "released").glob("surface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_arguments_columns_and_flags_are_all_there(release):
    today, released = surface(), json.loads(release.read_text())
    assert not released.keys() - today.keys()
    lost = {name: set(entries) - set(today[name]) for name, entries in released.items()}
    assert not {name: entries for name, entries in lost.items() if entries}
