"""Everything that a user's program can name, as plain data.

At a release, save it: `python -m tests.support.surface > tests/released/surface-VERSION.json`.
"""

import dataclasses
import inspect
import json
import pkgutil

import raylora
from raylora.cli.main import build_parser
from raylora.config import EngineConfig
from raylora.outputs import EngineStats, PoolingOutput
from raylora.pipeline.settings import PipelineSettings
from raylora.requests import INPUT_COLUMNS
from raylora.stage.schema import output_schema
from raylora.stage.settings import StageSettings
from raylora.tasks import TASKS

# What the docs and examples import from below the top of the package.
_DEEPER = {
    "raylora.demo": ["ADAPTERS", "MODEL"],
    "raylora.demo.train": ["Example", "answer_loss", "fit", "new_adapter", "save_adapter"],
    "raylora.pipeline.faults": ["cause_of"],
    "raylora.pipeline.local_ray": ["local_ray"],
}
_PLUGIN = "LoRAEngineProcessorConfig"


def surface():
    """{what: its entries}. A later release may only add to it."""
    found = {"input columns": sorted(INPUT_COLUMNS)}
    for task in TASKS:
        found[f"{task} columns"] = [f"{field.name}: {field.type}" for field in output_schema(task)]
    for name, kind in {
        "stage arguments": StageSettings,
        "infer arguments": PipelineSettings,
        "engine_kwargs": EngineConfig,
        "stats": EngineStats,
        "pooling output": PoolingOutput,
    }.items():
        found[name] = _parameters(kind)
    for module, names in {"raylora": raylora.__all__, **_DEEPER}.items():
        for name in names:
            found |= _described(f"{module}.{name}")
    commands = build_parser()._subparsers._group_actions[0].choices
    for command, parser in commands.items():
        found[f"raylora {command}"] = [
            f"{flag} nargs={action.nargs} required={action.required} default={action.default!r}"
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        ]
    return found


def _described(path):
    value = pkgutil.resolve_name(path)
    if path.endswith(_PLUGIN):
        return {path: sorted(value.model_fields.keys() - value.__base__.model_fields.keys())}
    if inspect.isclass(value) and issubclass(value, Exception):
        return {path: [base.__name__ for base in value.__mro__]}
    if not callable(value):
        return {path: []}
    found = {f"{path}()": _parameters(value)}
    if inspect.isclass(value) and not dataclasses.is_dataclass(value):
        for name, method in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_") or name in ("__call__", "__enter__"):
                found[f"{path}.{name}()"] = _parameters(method)
    return found


def _parameters(function):
    """Each with its default, and its place if it can be given by position."""
    return [
        f"{place if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name} {p.name}"
        + ("" if p.default is p.empty else f"={getattr(p.default, '__name__', p.default)!r}")
        for place, p in enumerate(inspect.signature(function).parameters.values())
    ]


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
