"""Models and adapters with real shapes and random weights, so that nothing is downloaded."""

import json
import os
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SHAPES = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    # BERT-base, which is transformers' default.
    "bert": {"model_type": "bert"},
    "toy": {
        "model_type": "llama",
        "vocab_size": 128,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    },
    "toy-bert": {
        "model_type": "bert",
        "vocab_size": 128,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    },
}
RANK = 16
_SHARD_BYTES = 2 << 30


def config_of(name, **overrides):
    return transformers.AutoConfig.for_model(**SHAPES[name] | overrides)


def task_of(name):
    return "embed" if SHAPES[name]["model_type"] == "bert" else "generate"


def auto_class(name):
    return transformers.AutoModel if task_of(name) == "embed" else transformers.AutoModelForCausalLM


def skeleton(name, **overrides):
    """The model's modules and shapes, with no weights."""
    with torch.device("meta"):
        return auto_class(name).from_config(config_of(name, **overrides))


def block_linears(model):
    """[out, in] of every linear layer in the blocks, by name."""
    return {
        name: tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and "layer" in name
    }


def on_disk(name, root: Path, adapters, device, dtype) -> tuple[str, list[str]]:
    """The model's folder and its adapters', written under `root` unless they are there already."""
    folder = root / name
    if not folder.exists():
        staging = Path(tempfile.mkdtemp(dir=root))
        write_model(name, staging / "model", device, dtype)
        _write_adapters(name, staging, adapters, device, dtype)
        staging.rename(folder)
    return str(folder / "model"), [str(folder / str(index)) for index in range(adapters)]


def write_model(name, folder: Path, device, dtype, **overrides) -> None:
    """A shard at a time, drawn on `device`: a CPU takes a minute over 8 billion numbers."""
    model = skeleton(name, **overrides)
    model.config.dtype = dtype
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    generator = torch.Generator(device).manual_seed(0)
    shards = [{}]
    for key, parameter in model.named_parameters():
        if sum(shape.numel() for shape in shards[-1].values()) * dtype.itemsize > _SHARD_BYTES:
            shards.append({})
        shards[-1][key] = parameter.shape

    def draw(key, shape):
        if len(shape) == 1 and not key.endswith("bias"):
            return torch.ones(shape, dtype=dtype)
        weight = torch.empty(shape, dtype=dtype, device=device)
        return weight.normal_(std=0.02, generator=generator).cpu()

    files = {}
    for index, shard in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        tensors = {key: draw(key, shape) for key, shape in shard.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_adapters(name, root: Path, count, device, dtype, files=8) -> None:
    """Rank 16 on every linear layer of the blocks.

    A thousand of them for an 8B model would fill 84 GB of disk, so they share `files` weight files
    through hard links and differ in alpha. Each is still read, hashed, held and uploaded apart.
    """
    linears = block_linears(skeleton(name))
    generator = torch.Generator(device).manual_seed(1)

    def draw(rows, columns, std):
        weight = torch.empty((rows, columns), dtype=dtype, device=device)
        return weight.normal_(std=std, generator=generator).cpu()

    folders = [root / str(index) for index in range(count)]
    for index, folder in enumerate(folders):
        folder.mkdir(parents=True)
        weights = folder / "adapter_model.safetensors"
        if index < files:
            tensors = {}
            for module, (width, depth) in linears.items():
                tensors[f"base_model.model.{module}.lora_A.weight"] = draw(RANK, depth, depth**-0.5)
                tensors[f"base_model.model.{module}.lora_B.weight"] = draw(width, RANK, 0.02)
            save_file(tensors, weights, metadata={"format": "pt"})
        else:
            os.link(folders[index % files] / weights.name, weights)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if task_of(name) == "generate" else "FEATURE_EXTRACTION",
            "r": RANK,
            "lora_alpha": RANK + index // files,
            "target_modules": sorted({".".join(module.split(".")[-2:]) for module in linears}),
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))
