"""Reads manifest.yaml, which has the shape of Ray's release_tests.yaml."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from raylora.errors import ConfigError, unknown_name

CHECKOUT = Path(__file__).resolve().parents[1]
MANIFEST = CHECKOUT / "release_tests" / "manifest.yaml"


@dataclass(frozen=True)
class ReleaseTest:
    name: str
    frequency: str
    working_dir: Path
    cluster_compute: str
    script: str
    timeout: float


def load_tests(smoke: bool) -> list[ReleaseTest]:
    """One test per variation. With `smoke`, each has its `smoke_test` overrides applied."""
    tests = []
    for entry in yaml.safe_load(MANIFEST.read_text()):
        for variation in entry["variations"]:
            test = _merged(entry, variation)
            if smoke:
                test = _merged(test, test["smoke_test"])
            tests.append(
                ReleaseTest(
                    name=f"{test['name']}.{test['__suffix__']}",
                    frequency=test["frequency"],
                    working_dir=CHECKOUT / test["working_dir"],
                    cluster_compute=test["cluster"]["cluster_compute"],
                    script=test["run"]["script"] + (" --smoke-test" if smoke else ""),
                    timeout=test["run"]["timeout"],
                )
            )
    return tests


def select(tests: Sequence[ReleaseTest], patterns: Sequence[str]) -> list[ReleaseTest]:
    for pattern in patterns:
        if not any(fnmatchcase(test.name, pattern) for test in tests):
            raise ConfigError(unknown_name("release test", pattern, [t.name for t in tests]))
    return [test for test in tests if any(fnmatchcase(test.name, p) for p in patterns)]


def _merged(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
