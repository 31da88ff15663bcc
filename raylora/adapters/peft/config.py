"""adapter_config.json: each option is implemented, known to be harmless, or refused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raylora.adapters.files import CONFIG_FILE
from raylora.adapters.peft.targets import Targeting
from raylora.errors import AdapterError

MLX_REMEDY = (
    "it was saved by MLX, whose format and scale differ from PEFT's; convert it to a PEFT "
    "adapter, or fuse it into the base with mlx_lm.fuse"
)
_MERGE = "merge it into the base with PEFT's merge_and_unload() and run the merged model"

_READ = {
    *("peft_type", "base_model_name_or_path", "init_lora_weights", "ensure_weight_tying"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("use_dora", "lora_bias", "bias", "modules_to_save", "trainable_token_indices"),
    *("task_type", "auto_mapping", "target_parameters", "alora_invocation_tokens", "peft_version"),
}
_HARMLESS = {
    # Bookkeeping. PEFT corrects `fan_in_fan_out` itself.
    *("revision", "inference_mode", "runtime_config"),
    *("fan_in_fan_out", "merge_weights", "unsloth_training_method", "unsloth_load_in_4bit"),
    # Training only.
    *("lora_dropout", "velora_config", "monteclora_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # Settings of an option that is judged by its own switch.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
}
_RETRAIN = "run it with PEFT, or train without that option"
_UNIMPLEMENTED = {
    "layer_replication": ("repeated layers", _RETRAIN),
    "use_bdlora": ("block-diagonal LoRA", _MERGE),
    "arrow_config": ("routing between adapters", _RETRAIN),
    "kasa_config": ("KaSA, which changes the base's weights", _MERGE),
    "use_qalora": ("QA-LoRA, which pools its inputs by GPTQ's groups", _RETRAIN),
    "megatron_config": ("Megatron's parallel layers", "export it as a plain PEFT adapter"),
}
# These ways to initialise A and B leave the base's weights alone.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")


@dataclass(frozen=True)
class PeftConfig:
    targeting: Targeting
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    bias: str
    ensure_weight_tying: bool
    # The tokens whose rows were trained, by module name; the key None is the token embedding.
    trainable_tokens: Mapping[str | None, tuple[int, ...]]
    # Whether training left tensors in the file that inference does not read.
    training_state: bool
    base_name: str | None
    # Activated LoRA's tokens.
    invocation: tuple[int, ...]
    peft_version: str

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(options: Mapping[str, Any]) -> PeftConfig:
    _refuse_other_methods(options)
    _refuse_modified_base(options.get("init_lora_weights"))
    _refuse_unimplemented(options)

    def option(name: str, valid: Callable[[Any], bool], wanted: str, default: Any = None) -> Any:
        value = options.get(name)
        if value is not None and not valid(value):
            raise AdapterError(f"{CONFIG_FILE}: {name} must be {wanted}, not {value!r:.80}")
        return default if value is None else value

    def switch(name: str) -> bool:
        return bool(option(name, lambda value: value in (True, False), "true or false"))

    def modules(name: str) -> str | frozenset[str] | None:
        value = option(name, _one_or_many(_is_text), "a list of names or a regular expression")
        return frozenset(value) if isinstance(value, list) else value

    def sequence(name: str, valid: Callable[[Any], bool], wanted: str) -> tuple[Any, ...]:
        value = option(name, _one_or_many(valid), wanted, [])
        return tuple(value) if isinstance(value, list) else (value,)

    def pattern(name: str, valid: Callable[[Any], bool], wanted: str) -> tuple[Any, ...]:
        return tuple(option(name, _mapping_of(valid), f"a map from names to {wanted}", {}).items())

    if options.get("lora_alpha", 0) is None:
        raise AdapterError(f"{CONFIG_FILE}: lora_alpha is null; set it to the value trained with")
    tokens = option(
        "trainable_token_indices",
        lambda value: _is_token_list(value) or _mapping_of(_is_token_list)(value),
        "distinct token ids, or such lists by module",
        {},
    )
    tokens = {None: tokens} if isinstance(tokens, list) else tokens
    config = PeftConfig(
        targeting=Targeting(
            targets=modules("target_modules"),
            parameters=frozenset(sequence("target_parameters", _is_text, "a list of names")),
            excluded=modules("exclude_modules"),
            layers=sequence("layers_to_transform", _is_index, "layer numbers"),
            layer_names=sequence("layers_pattern", _is_text, "a list of names"),
            saved=sequence("modules_to_save", _is_text, "a list of names"),
            rank=option("r", _is_rank, "a whole number above 0"),
            alpha=option("lora_alpha", _is_number, "a finite number", 8),  # PEFT's default.
            rank_pattern=pattern("rank_pattern", _is_rank, "ranks"),
            alpha_pattern=pattern("alpha_pattern", _is_number, "numbers"),
        ),
        use_rslora=switch("use_rslora"),
        use_dora=switch("use_dora"),
        lora_bias=switch("lora_bias"),
        bias=option(
            "bias", lambda v: v in ("none", "all", "lora_only"), "none, all or lora_only", "none"
        ),
        ensure_weight_tying=switch("ensure_weight_tying"),
        trainable_tokens={module: tuple(ids) for module, ids in tokens.items() if ids},
        training_state=any(
            options.get(name) is not None for name in ("velora_config", "monteclora_config")
        ),
        base_name=option("base_model_name_or_path", _is_text, "a name"),
        invocation=sequence("alora_invocation_tokens", _is_index, "a list of token ids"),
        peft_version=str(options.get("peft_version") or ""),
    )
    if config.use_dora and config.lora_bias:
        raise AdapterError(f"{CONFIG_FILE} sets both use_dora and lora_bias, which PEFT forbids")
    return config


def _refuse_other_methods(options: Mapping[str, Any]) -> None:
    if "lora_parameters" in options or "fine_tune_type" in options:
        raise AdapterError(MLX_REMEDY)
    method = options.get("peft_type") or "LORA"
    if str(method).upper() != "LORA":
        raise AdapterError(
            f"its PEFT method is {method!r:.40}, and only LoRA is implemented; if the method "
            f"allows it, {_MERGE}"
        )


def _refuse_modified_base(init: object) -> None:
    name = str(init).lower()
    if init is None or name in _PLAIN_INITS:
        return
    if name.startswith(_CONVERTIBLE_INITS):
        raise AdapterError(
            f"init_lora_weights={init!r:.40} changed the base's weights, and the adapter fits "
            "only that changed base; convert it to plain LoRA by saving with PEFT's "
            "save_pretrained(folder, path_initial_model_for_weight_conversion=<the adapter as "
            "saved before training>)"
        )
    if name == "loftq":
        raise AdapterError(
            "init_lora_weights='loftq' replaced the base's weights with quantized ones, and the "
            f"adapter fits only those; {_MERGE}"
        )
    raise AdapterError(
        f"init_lora_weights={init!r:.40} is unknown, and may have changed the base's weights; if "
        "it did not, set it to true"
    )


def _refuse_unimplemented(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _UNIMPLEMENTED:
            # For a sub-config, PEFT takes {} to mean "on, with the defaults".
            if value or value == {}:
                what, remedy = _UNIMPLEMENTED[name]
                raise AdapterError(f"{name} ({what}) is not implemented; {remedy}")
        elif value and name not in _READ and name not in _HARMLESS:
            raise AdapterError(
                f"{CONFIG_FILE} switches on an unknown option, {name:.60}={value!r:.60}; if it "
                "does not change inference, delete it from the file"
            )


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_index(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _is_rank(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value == int(value)


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_index, value)) and len(set(value)) == len(value)


def _one_or_many(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(valid, value)) if isinstance(value, list) else valid(value)


def _mapping_of(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(valid, value.values()))
