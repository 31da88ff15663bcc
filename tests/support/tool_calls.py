"""Tools, and a tiny model whose tokenizer has real models' markers."""

import functools
import json
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import jsonschema
from transformers import AddedToken, AutoTokenizer

from tests.support.tiny import VOCAB_SIZE, tiny_model

# Real models' templates, as TRL ships them.
REAL = Path(find_spec("trl").origin).parent / "chat_templates"
# Mistral's earlier format, of which TRL has no template.
LISTING = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] "
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}{% endfor %}"
)
MARKERS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
)
ASK = [{"role": "user", "content": "What is the weather?"}]
SKY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 4},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}], "default": None},
        "hours": {"type": "array", "items": {"enum": [6, 18]}, "maxItems": 2},
    },
    "required": ["city", "unit"],
    "$defs": {"Unit": {"type": "string", "enum": ["C", "F"]}},
}
LAMP = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "level": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["on", "level"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": schema}}
    for name, schema in {"sky": SKY, "lamp": LAMP}.items()
]
ENGINE = {"max_model_len": 4096, "seed": 0}


def template(name):
    return LISTING if name == "listing" else (REAL / f"{name}.jinja").read_text()


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="raylora-tools-")


def tool_model(markers=None):
    """With Qwen3's template. `markers`: None, or the kind of token each is: "added", "special"."""
    source = tiny_model(vocab_size=VOCAB_SIZE + len(MARKERS), max_position_embeddings=4096)
    if (folder := Path(_folder().name) / str(markers)).exists():
        return str(folder)
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(source, folder))
    tokenizer.chat_template = template("qwen3")
    if markers:
        tokenizer.add_tokens([AddedToken(each, special=markers == "special") for each in MARKERS])
    tokenizer.save_pretrained(folder)
    return str(folder)


def saying(*texts, **more):
    """Sampling parameters under which each sample is one of these texts."""
    return {"structured_outputs": {"choice": list(texts)}, "max_tokens": 1000, **more}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def called(calls):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls or ()]


def assert_valid(calls):
    assert calls and len({call["id"] for call in calls}) == len(calls)
    for name, arguments in called(calls):
        schema = {"sky": SKY, "lamp": LAMP}[name]
        jsonschema.validate(arguments, schema | {"additionalProperties": False})
