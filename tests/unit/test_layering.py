"""Imports run one way, in no circle, and every package that is imported is declared."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each may import those after it, and the modules at the package's top level.
LAYERS = (
    *("cli", "demo", "audit", "reference", "jobs", "server", "openai", "pipeline", "stage"),
    *("engine", "images", "text", "model", "adapters", "kernels", "storage"),
)
ONLY_IMPORTED_BY = {
    "ray": ("raylora.pipeline", "raylora.cli.demo", "raylora.server.ray_serve"),
    "fastapi": ("raylora.server.app", "raylora.server.gate"),
    "peft": ("raylora.adapters.peft.live_model", "raylora.demo.train", "raylora.reference"),
    "triton": ("raylora.kernels.triton",),
    "bitsandbytes": ("raylora.model.quantization.bnb",),
    "compressed_tensors": ("raylora.model.quantization.compressed",),
    "numba": ("raylora.kernels.cpu",),
    "raylora.reference": ("raylora.reference", "raylora.audit", "raylora.cli.verify"),
    "raylora.kernels.triton": ("raylora.kernels",),
    "raylora.kernels.cpu": ("raylora.kernels",),
}
# ray.data.llm imports this, and ray[data] does not bring it.
FOR_RAY = {"pydantic"}

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("raylora/**/*.py")
}


def imports(module):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {module: set(imports(module)) for module in FILES}
# The package's own file only names what it exports, and imports each on first use.
OWN = {module: IMPORTS[module] & FILES.keys() - {"raylora"} for module in FILES}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def reached_from(package):
    reached, new = set(), {module for module in FILES if within(module, package)}
    while new:
        reached |= new
        new = set().union(*(OWN[module] for module in new)) - reached
    return reached


def rank(module):
    layer = module.split(".")[1]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def test_imports_run_down_the_layers():
    assert {path.parent.name for path in ROOT.glob("raylora/*/__init__.py")} == set(LAYERS)
    for module in FILES.keys() - {"raylora", "raylora.__main__"}:
        assert [name for name in OWN[module] if rank(name) < rank(module)] == [], module


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(OWN).static_order())) == len(FILES)


@pytest.mark.parametrize("package", ONLY_IMPORTED_BY)
def test_a_package_is_imported_only_where_it_belongs(package):
    users = [module for module in FILES if any(within(name, package) for name in IMPORTS[module])]
    assert [user for user in users if not within(user, *ONLY_IMPORTED_BY[package])] == []


def test_the_reference_and_the_engine_share_only_their_errors():
    assert reached_from("raylora.reference") & reached_from("raylora.stage") == {"raylora.errors"}


def test_the_runner_knows_neither_the_scheduler_nor_requests():
    others = [f"raylora.engine.{name}" for name in ("scheduling", "request", "completion", "loop")]
    assert [m for m in reached_from("raylora.engine.execution") if within(m, *others)] == []


def test_the_stage_needs_no_private_name_of_ray():
    assert "raylora.pipeline.ray_internals" not in reached_from("raylora.pipeline.stage")


def test_what_is_declared_is_what_is_imported():
    def spelt(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = sorted(extras.keys() - {"all", "bench", "dev"})
    assert extras["all"] == [f"raylora[{','.join(optional)}]"]
    required = [requirement for extra in optional for requirement in extras[extra]]
    declared = map(spelt, project["dependencies"] + required)
    tops = {name.partition(".")[0] for names in IMPORTS.values() for name in names}
    distributions = packages_distributions()
    imported = {
        spelt(distributions[top][0]) for top in tops - sys.stdlib_module_names - {"raylora"}
    }
    assert set(declared) == imported | FOR_RAY
