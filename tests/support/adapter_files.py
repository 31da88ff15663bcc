"""Adapters with every kind of feature, and ways to alter their files afterwards."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from raylora import LoRARequest
from tests.support.tiny import adapted, load_base, save_adapter

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


def request(folder):
    """Every request has one name and one id: only the content may tell them apart."""
    return None if folder is None else LoRARequest("adapter", 1, str(folder))


def train(base, folder, seed=0, task="generate", vocab=None, labels=None, save=None, **lora_config):
    """As `make_adapter`, with a resized vocabulary if asked. Returns the trained model."""
    model = load_base(base, task, labels)
    if vocab is not None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model.resize_token_embeddings(vocab, mean_resizing=False)
    trained = adapted(model, seed, task, **lora_config).eval()
    save_adapter(trained, folder, **save or {})
    return trained


def copy(source, folder) -> Path:
    return Path(shutil.copytree(source, folder))


def edit_config(folder, drop=(), **options) -> Path:
    path = Path(folder, CONFIG)
    config = json.loads(path.read_text()) | options
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))
    return Path(folder)


def edit_tensors(folder, edit) -> Path:
    """`edit` takes the tensors by key, and changes them in place or returns new ones."""
    path = Path(folder, WEIGHTS)
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edited = edit(tensors)
    tensors = edited if isinstance(edited, dict) else tensors
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, path)
    return Path(folder)


def rename_keys(folder, old, new) -> Path:
    def rename(tensors):
        assert any(old in key for key in tensors)
        return {key.replace(old, new, 1): tensor for key, tensor in tensors.items()}

    return edit_tensors(folder, rename)


def drop_tensors(folder, part) -> Path:
    def drop(tensors):
        assert any(part in key for key in tensors)
        return {key: tensor for key, tensor in tensors.items() if part not in key}

    return edit_tensors(folder, drop)


def zero_b(folder) -> Path:
    zeroed = ("lora_B", "lora_embedding_B")
    return edit_tensors(
        folder, lambda t: {k: v * 0 if any(z in k for z in zeroed) else v for k, v in t.items()}
    )


def to_bin(folder) -> Path:
    torch.save(load_file(Path(folder, WEIGHTS)), Path(folder, "adapter_model.bin"))
    Path(folder, WEIGHTS).unlink()
    return Path(folder)
