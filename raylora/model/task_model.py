"""The transformers class that holds a task's weights, and the text backbone inside it."""

from functools import cache
from typing import Any

import transformers

from raylora.model.families import WRAPPERS
from raylora.tasks import Task


def task_class(config: Any, task: Task) -> Any:
    """A wrapper's class comes without its towers, so their weights are never read."""
    wrapper, stock = WRAPPERS.get(config.model_type), stock_class(config, task)
    return _without(stock, wrapper.towers) if wrapper else stock


def stock_class(config: Any, task: Task) -> Any:
    name = task.auto_class
    if config.model_type in WRAPPERS and name == "AutoModelForCausalLM":
        name = "AutoModelForImageTextToText"
    stock = getattr(transformers, name)._model_mapping.get(type(config), None)
    if stock is None:
        raise ValueError(f"it has no {name} for {config.model_type}")
    return stock


def backbone_of(task_model: Any) -> Any:
    wrapper, whole = WRAPPERS.get(task_model.config.model_type), task_model.base_model
    return getattr(whole, wrapper.text_model) if wrapper else whole


def backbone_prefix(task_model: Any) -> str:
    """What a model with a head puts before the backbone's names."""
    wrapper, prefix = WRAPPERS.get(task_model.config.model_type), task_model.base_model_prefix
    return f"{prefix}.{wrapper.text_model}" if wrapper else prefix


def named_modules(task_model: Any) -> dict[str, Any]:
    """A task model's modules under the names that `ModelLayout` uses."""
    inner = {module: name for name, module in backbone_of(task_model).named_modules()}
    return {inner.get(module, name): module for name, module in task_model.named_modules()}


@cache
def _without(stock: Any, towers: tuple[str, ...]) -> Any:
    def build(self: Any, config: Any) -> None:
        stock.__init__(self, config)
        # In a plain dict they are no part of the model, and stay without weights.
        self.left_out = {tower: getattr(self.base_model, tower, None) for tower in towers}
        for tower in towers:
            setattr(self.base_model, tower, None)

    # transformers finds a class's renamed weights and attention by its name and its module.
    return type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
