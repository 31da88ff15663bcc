"""Runs `raylora verify`, and builds the folders that trainers leave for it."""

import contextlib
import io
import json
from pathlib import Path

import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from raylora.cli.main import main
from tests.support.tiny import BOS, EOS, tiny_model

# Like Qwen's, it writes only the roles that it knows.
PICKY_TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def verify(folder, model, rows, *flags):
    """The exit status and the report by adapter, for adapters in `folder`; or 2 and the error."""
    path = Path(folder, "rows.jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["verify", str(path), "--model", str(model), "--adapters", str(folder), "--json"]
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main([*words, "--rows", "99", *flags])
    if status == 2:
        return status, errors.getvalue()
    return status, {each["name"]: each for each in json.loads(output.getvalue())}


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


def edit_json(path, **values):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def save_tokenizer(model, folder, closes_with_eos=False, **settings):
    tokenizer = AutoTokenizer.from_pretrained(model, **settings)
    if closes_with_eos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
        )
    tokenizer.save_pretrained(folder)


def embedder(mode="mean", include_prompt=True, chat=False, dense=False, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    body = modules.Transformer(tiny_model("bert"), max_seq_length=40)
    if not chat:
        del body.modality_config["message"]
    stack = [body, modules.Pooling(64, mode, include_prompt=include_prompt)]
    stack += [modules.Dense(64, 12), modules.Normalize()] if dense else []
    return SentenceTransformer(modules=stack, device="cpu", **options)


def cross_encoder(**options):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(tiny_model("bert", num_labels=1), device="cpu", **options)
    del model[0].modality_config["message"]
    return model


def save_with_adapter(model, folder, **lora_config):
    """As sentence-transformers saves a model that was given an adapter."""
    from peft import LoraConfig

    torch.manual_seed(0)
    model.add_adapter(LoraConfig(target_modules=["query"], init_lora_weights=False, **lora_config))
    model.save(str(folder), create_model_card=False)
