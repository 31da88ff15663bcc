"""Load an adapter with PEFT, doing by rule what its users do by hand.

They resize the vocabulary, pass `num_labels`, and rename keys that were saved under another
wrapper. PEFT only warns about a key that it cannot place; here that is an error.
"""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from raylora.errors import AdapterError, ConfigError

Tensors = dict[str, torch.Tensor]

_PEFT_PREFIX = "base_model.model."
# Where a key's module path ends and PEFT's own part begins.
_PEFT_PART = re.compile(
    r"\.(lora_\w+|base_layer|token_adapter|original_module|modules_to_save|weight|bias)(\.|$)"
)
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")
_TOWER = re.compile(
    r"\b(visual|vision_\w+|audio_tower|embed_vision|embed_audio|connector|multi_modal_\w+)\b"
)
_LABEL_WEIGHT = re.compile(r"(^|\.)(score|classifier|classifier\.out_proj)(\.base_layer)?\.weight$")


def require_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise not_installed("peft~=0.22.0") from error
    return peft


def not_installed(requirement: str) -> ConfigError:
    return ConfigError(
        f"the reference needs a library of raylora's `verify` extra: pip install {requirement}"
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' load reports: whatever matters in them is checked here."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def head_size(tensors: Tensors) -> int | None:
    """How many labels the adapter's own classification head has."""
    return next((len(t) for key, t in tensors.items() if _LABEL_WEIGHT.search(key)), None)


def read_tensors(folder: Path) -> Tensors:
    if (folder / "adapter_model.safetensors").exists():
        tensors = load_file(folder / "adapter_model.safetensors")
    else:
        tensors = torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True)
    noise = re.compile(r"\.default(?=\.|$)|(_orig_mod|_checkpoint_wrapped_module)\.")
    tensors = {noise.sub("", key): tensor for key, tensor in tensors.items()}
    # A raw state dict has a saved module only under its wrapper's name.
    return {key.replace(".modules_to_save.", "."): t for key, t in tensors.items()} | tensors


def apply_adapter(model: Any, settings: dict[str, Any], saved: Tensors) -> Any:
    """Inject the adapter into `model`, in place. Returns PEFT's wrapper."""
    peft = require_peft()
    modules = dict(model.named_modules())
    # In a multimodal model, the text model is the one that holds the token embedding.
    embedding = next(name for name, each in modules.items() if each is model.get_input_embeddings())
    prefixes = (model.base_model_prefix, embedding.rpartition(".")[0])
    tensors, renamed = {}, {}
    for key, tensor in saved.items():
        found = _PEFT_PART.search(key)
        cut = found.start() if found else len(key)
        old = key[:cut].removeprefix(_PEFT_PREFIX)
        expert = _ONE_EXPERT.search(old)
        new = _own_name(old.removesuffix(expert[0]) if expert else old, modules, prefixes)
        if new is not None and expert:
            new += expert[0]
        if tower := _TOWER.search(old):  # Its tail may be the name of a layer of the text model.
            new = _tower_name(old[tower.start() :], model)
            if new is None:  # This class has no such tower.
                continue
        if new is None and "pooler.dense" in old:  # RoBERTa's classifier has no use for it.
            continue
        if new is None:
            raise AdapterError(f"PEFT has no place for the tensor {key}")
        tensors[new + key[cut:]] = tensor
        if ".lora_" in key and not _is_bare_weight(new, settings):
            renamed[old] = new
    _resize_vocabulary(model, tensors, settings.get("trainable_token_indices") or [])

    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    options = {key: value for key, value in settings.items() if key in fields and value is not None}
    options["task_type"] = None  # Often wrong, and it only picks a wrapper class.
    options.setdefault("r", next((len(t) for k, t in tensors.items() if ".lora_A." in k), 8))
    if any(old != new for old, new in renamed.items()) or "target_modules" not in options:
        _retarget(options, renamed)
    wrapped = peft.PeftModel(model, peft.LoraConfig(**options))

    known = wrapped.state_dict()
    state = {}
    for key, tensor in tensors.items():
        module, _, leaf = (_PEFT_PREFIX + key).rpartition(".")
        # Old versions saved a LoRA layer's bias as if the layer were not wrapped.
        inner = f"{module}.base_layer.{leaf}"
        state[inner if inner in known else f"{module}.{leaf}"] = tensor
    _transpose_old_experts(state, wrapped, settings)
    result = peft.set_peft_model_state_dict(wrapped, state)
    # With a resized vocabulary, PEFT saves second copies under names that it does not read.
    copies = re.compile(r"\.(modules_to_save|token_adapter)\.")
    if ignored := [key for key in result.unexpected_keys if not copies.search(key)]:
        raise AdapterError(f"PEFT has no place for the tensors {', '.join(ignored[:5])}")
    return wrapped


def activated(wrapped: Any, token_ids: torch.Tensor, prompt_len: int | None) -> Any:
    """The context in which PEFT's causal LM runs an activated LoRA."""
    if wrapped is None or not wrapped.active_peft_config.alora_invocation_tokens:
        return nullcontext()
    from peft.tuners.lora.variants import calculate_alora_offsets

    prompt = token_ids[:, :prompt_len]
    (offset,) = calculate_alora_offsets(wrapped.peft_config, wrapped.active_adapter, prompt)
    offsets = [offset and offset + token_ids.shape[1] - prompt.shape[1]]
    return wrapped._enable_peft_forward_hooks(alora_offsets=offsets)


def _is_bare_weight(module: str, settings: dict[str, Any]) -> bool:
    listed = settings.get("target_parameters") or ()
    return module.endswith(".experts") or any(f".{module}.weight".endswith(f".{n}") for n in listed)


def _transpose_old_experts(state: Tensors, wrapped: Any, settings: dict[str, Any]) -> None:
    """Before 0.19, PEFT took every parameter of experts to be [experts, in, out]."""
    if not str(settings.get("peft_version")).startswith(("0.17", "0.18")):
        return
    for name, module in wrapped.named_modules():
        a_key, b_key = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
        if getattr(module, "_did_swap_in_out_features", False) and a_key in state:
            a = state[a_key].unflatten(0, (module.num_experts, -1))
            b = state[b_key].unflatten(1, (-1, module.num_experts))
            state[a_key] = b.permute(2, 1, 0).flatten(0, 1)
            state[b_key] = a.permute(2, 1, 0).flatten(1)


def _own_name(path: str, modules: dict[str, Any], prefixes: tuple[str, ...]) -> str | None:
    """The model's name for the longest tail of `path` that it has."""
    parts = path.replace("unembed_tokens", "lm_head").split(".")  # Tinker's name for it.
    for start in range(len(parts)):
        tail = ".".join(parts[start:])
        for name in (tail, *(f"{prefix}.{tail}" for prefix in prefixes)):
            if name in modules:
                return name
    return None


def _tower_name(path: str, model: Any) -> str | None:
    """`path` starts at the tower or projector, and ends at a module or a bare tensor."""
    # Older versions wrap SigLIP once more.
    for tail in (path, path.replace("vision_tower.vision_model.", "vision_tower.")):
        for name in (tail, f"{model.base_model_prefix}.{tail}"):
            with suppress(AttributeError):
                attrgetter(name)(model)
                return name
    return None


def _retarget(options: dict[str, Any], renamed: dict[str, str]) -> None:
    """Restate the targets and patterns, which were written for the old names, module by module."""
    from peft.utils.other import get_pattern_key

    options["target_modules"] = list(renamed.values())
    for name in ("exclude_modules", "layers_to_transform", "layers_pattern"):
        options.pop(name, None)
    for name in ("rank_pattern", "alpha_pattern"):
        patterns, restated = options.get(name, {}), {}
        for old, new in renamed.items():
            keys = [get_pattern_key(patterns, spelling) for spelling in (old, new)]
            if values := [patterns[key] for key in keys if key in patterns]:
                restated[f"^{re.escape(new)}"] = values[0]
        options[name] = restated


def _resize_vocabulary(
    model: Any, tensors: Tensors, trained: list[int] | dict[str, list[int]]
) -> None:
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, tensor in tensors.items():
        full = key.endswith(".weight") and ".lora_" not in key
        if full and key.startswith((f"{name}.", "lm_head.")):
            if len(tensor) != embedding.num_embeddings:  # Resizing also ties what the config ties.
                model.resize_token_embeddings(len(tensor), mean_resizing=False)
            return
    # Saved without its embeddings, it brings added tokens as trained rows.
    lists = trained.values() if isinstance(trained, dict) else [trained]
    size = max((token + 1 for tokens in lists for token in tokens), default=0)
    if size > embedding.num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
