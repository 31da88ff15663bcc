"""Imports run one way, and only the top of the package knows Ray or PEFT."""

import ast
from pathlib import Path

import pytest

import raylora

ROOT = Path(raylora.__file__).parent
# Each may import those after it, and the modules at the package's top level.
LAYERS = (
    "cli",
    "demo",
    "audit",
    "jobs",
    "openai",
    "pipeline",
    "stage",
    "engine",
    "text",
    "model",
    "adapters",
    "kernels",
    "storage",
)
MAY_IMPORT = {"ray": {"cli", "demo", "jobs", "pipeline"}, "peft": {"demo", "reference"}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")


def rank(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


@pytest.mark.parametrize(
    "layer", sorted(path.stem for path in ROOT.glob("[!_]*") if path.suffix != ".typed")
)
def test_imports_run_one_way(layer):
    for path in [*ROOT.glob(f"{layer}/**/*.py"), *ROOT.glob(f"{layer}.py")]:
        for package, *rest in imports(path):
            assert layer in MAY_IMPORT.get(package, {layer}), f"{path} imports {package}"
            if package == "raylora" and rest:
                assert rank(rest[0]) >= rank(layer), f"{path} imports raylora.{rest[0]}"
