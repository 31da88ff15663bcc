"""Takes one adapter out of a model in training, and leaves the model as it was.

PEFT is imported only once a model has turned out to be one of its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from raylora.adapters.peft.state_dict import is_of_an_adapter, saved_vocab_size
from raylora.errors import AdapterError, some_of, warning_once

# Where torch.compile, DDP, DeepSpeed, FSDP and TRL's value head keep the model that they wrap.
_WRAPPED = ("_orig_mod", "module", "_fsdp_wrapped_module", "pretrained_model")
_warn = warning_once()


class LiveAdapter(NamedTuple):
    # The trainer's own, not copies.
    tensors: Mapping[str, Any]
    options: dict[str, Any]
    side_files: dict[str, bytes]


def adapter_of_model(wrapped: torch.nn.Module, config: Any, name: str | None) -> LiveAdapter:
    model: Any = _unwrap(wrapped)
    from peft import PeftModel

    adapter = _choose(model, config, name)
    tensors, options = _tensors(model, adapter), model.peft_config[adapter].to_dict()
    _warn_of_what_is_left_out(model, options)
    if isinstance(model, PeftModel):
        return LiveAdapter(tensors, options | _added_by_peft(model, options), {})
    # transformers' `add_adapter`, and so its `save_pretrained`.
    side_files = {}
    if getattr(model, "_hf_peft_config_loaded", False) and model.can_generate():
        text = model.generation_config.to_json_string(use_diff=True, keys_to_pop=["compile_config"])
        side_files["generation_config.json"] = text.encode()
    tensors = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    return LiveAdapter(tensors, options, side_files)


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    # Wrappers pass attributes on, so only a module's own children tell one.
    while inner := [child for name, child in model.named_children() if name in _WRAPPED]:
        model = inner[0]
    if isinstance(configs := getattr(model, "peft_config", None), Mapping) and configs:
        return model
    holders = (name for name, module in model.named_modules() if hasattr(module, "peft_config"))
    if holder := next(holders, None):
        raise AdapterError(
            f"a {type(model).__name__} may compute more than the PEFT model in it; give that "
            f"model, get_submodule({holder!r}), or save the whole and name its folder"
        )
    raise AdapterError(
        f"this {type(model).__name__} has no PEFT adapter; give the model that get_peft_model() "
        "returned, before any merge_and_unload()"
    )


def _choose(model: Any, config: Any, name: str | None) -> str:
    configs = model.peft_config
    if config is not None and config is not configs:
        if isinstance(config, Mapping) and len(config) == 1 and next(iter(config)) in configs:
            (config,) = config.values()
        same = [each for each in configs if configs[each] is config]
        same = same or [
            each for each in configs if config in (configs[each], configs[each].to_dict())
        ]
        if not same:
            raise AdapterError(
                "config is none of the model's own; leave it out, or choose an adapter with "
                "model.peft_config[its_name]"
            )
        configs = same
    if name in configs or len(configs) == 1:
        return name if name in configs and name is not None else next(iter(configs))
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1 or active[0] not in configs:
        raise AdapterError(
            f"the model has several adapters ({some_of(configs)}), and not just one of them is "
            "active; load it under one of those names, or join them with add_weighted_adapter()"
        )
    return str(active[0])


def _tensors(model: Any, adapter: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    tensors = get_peft_model_state_dict(
        model, adapter_name=adapter, save_embedding_layers=_saves_embeddings(model, adapter)
    )
    if not tensors:
        raise AdapterError("the model's adapter has no tensors; give it before merge_and_unload()")
    merged = {name for name, module in model.named_modules() if vars(module).get("merged_adapters")}
    if twice := [key for key in tensors if key.rpartition(".base_layer.")[0] in merged]:
        raise AdapterError(
            f"it is merged into {some_of(twice)}, which it also saves, and so would apply twice; "
            "call unmerge_adapter() first"
        )
    return tensors


def _warn_of_what_is_left_out(model: Any, options: Mapping[str, Any]) -> None:
    # FSDP's flat parameter stands for others, whose names it hides.
    kept = ("_flat_param", ".bias") if options.get("bias", "none") != "none" else "_flat_param"
    trained = (name for name, each in model.named_parameters() if each.requires_grad)
    lost = [name for name in trained if not is_of_an_adapter(name) and not name.endswith(kept)]
    if lost and options.get("peft_type") == "LORA":
        _warn(
            f"the model trains {some_of(lost)} outside its adapter, so rollouts run on the base's "
            "own and differ from the trainer; name those modules in modules_to_save"
        )


def _saves_embeddings(model: Any, adapter: str) -> Any:
    """PEFT's "auto" asks the Hub about the base at every call. Mostly, the answer is known here."""
    try:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return "auto"
    if any(hasattr(layer, "lora_A") for layer in layers):
        return "auto"
    size = saved_vocab_size(model.peft_config[adapter].base_model_name_or_path)
    now = getattr(getattr(model, "config", None), "vocab_size", None)
    return "auto" if size is None else now not in (None, size)


def _added_by_peft(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `PeftModel.save_pretrained` puts into the config."""
    base = model.get_base_model()
    added: dict[str, Any] = {"inference_mode": True}
    if options.get("base_model_name_or_path") is None:
        added["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if options.get("task_type") is None:
        kind = type(base)
        added["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return added
