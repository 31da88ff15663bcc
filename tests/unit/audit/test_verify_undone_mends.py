"""With each mend of a prompt or a head undone, one at a time, `raylora verify` reports the fault.

A case builds the folder and the row that showed the fault. They go through the engine as it is, and
then with the mend taken out of its source. docs/verify.md lists what verify cannot observe.
"""

import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForTokenClassification

from tests.mutants import Mutant, planted_here
from tests.support.adapter_files import copy, edit_config, train
from tests.support.tiny import EOS, VOCAB_SIZE, adapted, make_adapter, save_adapter, tiny_model
from tests.support.verifying import (
    CALL,
    PICKY_TEMPLATE,
    TOOL,
    cross_encoder,
    edit_json,
    embedder,
    save_tokenizer,
    save_with_adapter,
    turns,
    verify,
)

HELLO = {"prompt": "Hello"}
PAIR = {"text_1": "a query", "text_2": "a passage that is rather long"}
CUT = {"tokenization_kwargs": {"truncation": True, "max_length": 4}}

# Each takes the adapter's folder, and returns the base, the task and the row.


def generating(folder, **row):
    make_adapter(tiny_model(), folder)
    (folder / "chat_template.jinja").write_text(PICKY_TEMPLATE)
    return tiny_model(), "generate", row


def scoring(folder, **row):
    return generating(folder)[0], "likelihood", row


def closing_tokenizer(folder):
    save_tokenizer(tiny_model(), folder, closes_with_eos=True)
    return generating(folder, **HELLO)


def own_template(folder):
    case = generating(folder, messages=turns(user="Why?"))
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    return case


def unanswered(folder):
    """Its first token ends every answer, as an instruct model's may without its template."""
    case = generating(folder, **HELLO)
    edit_json(folder / "generation_config.json", eos_token_id=list(range(VOCAB_SIZE)))
    return case


def grown(folder):
    train(tiny_model(), folder, vocab=VOCAB_SIZE + 1)
    return tiny_model(), "generate", HELLO


def token_adapter(folder):
    model = AutoModelForTokenClassification.from_pretrained(tiny_model("bert"), num_labels=3)
    save_adapter(adapted(model, task_type="TOKEN_CLS", target_modules=["query"]), folder)
    return tiny_model("bert"), "classify", HELLO


def token_base(folder):
    base = copy(tiny_model("bert", num_labels=3), folder.with_name("base"))
    edit_json(base / "config.json", architectures=["BertForTokenClassification"])
    make_adapter(base, folder, task="classify")
    return base, "classify", HELLO | {"model": None}


def regression(folder):
    make_adapter(tiny_model("bert"), folder, task="classify", num_labels=1)
    edit_json(folder / "config.json", problem_type="regression")
    return tiny_model("bert"), "classify", HELLO


def reranker(folder, **options):
    save_with_adapter(cross_encoder(**options), folder, task_type="SEQ_CLS")
    return tiny_model("bert", num_labels=1), "score", PAIR


def reward_head(folder, in_config=False):
    base = tiny_model(pad_token_id=None)
    make_adapter(base, folder, task="classify", num_labels=1)
    if in_config:
        edit_json(folder / "config.json", pad_token_id=EOS)
    else:
        save_tokenizer(base, folder, pad_token="</s>")
    return base, "classify", {"tokenized_prompt": [100, 101, EOS]}


def own_class(folder):
    base = copy(tiny_model("qwen2"), folder.with_name("base"))
    make_adapter(base, folder, task="embed")
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling_qwen.Qwen2Model"})
    return base, "embed", HELLO


def decoder_embedder(folder, file, **values):
    make_adapter(tiny_model(), folder, task="embed")
    edit_json(folder / file, **values)
    return tiny_model(), "embed", HELLO


def unpooled_prompt(folder):
    model = embedder(include_prompt=False, prompts={"query": "Find: "})
    save_with_adapter(model, folder)
    return tiny_model("bert"), "embed", HELLO | {"pooling_params": {"prompt_name": "query"}}


def alpha_zero(folder):
    case = generating(folder, **HELLO)
    edit_config(folder, lora_alpha=0)
    return case


_CHAT, _HEAD = "raylora/text/chat.py", "raylora/model/heads/classifier.py"
_COMPLETIONS = "raylora/text/completions.py"
_TRAINED_AS = "raylora/adapters/peft/trained_as.py"
_IGNORES = (_CHAT, "for part in outcome.ignored:", "for part in ():")
_KEEPS_START = ("raylora/text/truncation.py", "elif generating:", "elif False:")
OK = r"ok: $"

# The mend undone, its case, and what verify says with the mend and without: `verdict: notes`.
CASES = [
    (
        Mutant("closed turn", _COMPLETIONS, 'options["add_generation_prompt"] = False', "pass"),
        partial(scoring, messages=turns(user="Why?", assistant="So.")),
        OK,
        "mismatch: the prompts differ from token",
    ),
    (
        Mutant("first scored token", _COMPLETIONS, "max(1, shared)", "max(1, shared - 1)"),
        partial(scoring, **HELLO, choices=[" you", " there"]),
        OK,
        "mismatch: the prompts differ from token",
    ),
    (
        Mutant("developer turn", _CHAT, 'turn["role"] = "system"', "pass"),
        partial(generating, messages=turns(developer="Be brief.", user="Why?")),
        OK,
        "failed: .*ignores messages.0. .role 'developer'",
    ),
    (
        Mutant("ignored turn", *_IGNORES),
        partial(generating, messages=turns(narrator="At dawn.", user="Why?")),
        "failed: .*ignores messages.0.",
        "mismatch: .*no trace of messages.0. .narrator.",
    ),
    (
        Mutant("ignored tools", *_IGNORES),
        partial(
            generating,
            messages=[*turns(user="Add"), {"role": "assistant", "tool_calls": [CALL]}],
            chat_template_kwargs={"tools": [TOOL]},
        ),
        "failed: .*ignores",
        "mismatch: .*no trace of messages.1..tool_calls, tools",
    ),
    (
        Mutant("end of ids cut", *_KEEPS_START),
        partial(generating, tokenized_prompt=list(range(100, 110)), **CUT),
        OK,
        r"mismatch: .*from token 0: the engine read .*\[100, .*the reference .*\[106, ",
    ),
    (
        Mutant("end of a chat cut", *_KEEPS_START),
        partial(generating, messages=turns(user="Why?"), **CUT),
        OK,
        r"mismatch: .*from token 1: the engine read '\[us' .*the reference 't\] '",
    ),
    (
        Mutant("closing EOS", "raylora/text/prompt_encoder.py", "len(ids) - closed", "len(ids)"),
        closing_tokenizer,
        OK,
        "mismatch: .*from token 6: the engine read '</s>' .*the reference no more",
    ),
    (
        Mutant(
            "adapter's EOS",
            "raylora/text/prompt_processor.py",
            "tokenizer_files.adapter_eos_ids(files) or ",
            "",
        ),
        unanswered,
        "ok: its answer to a text prompt is empty. The model has a chat template",
        "mismatch: the engine went on past .*an EOS",
    ),
    (
        Mutant(
            "adapter's template not read",
            "raylora/adapters/files.py",
            "or name in _SIDE_FILES]",
            "or name in _SIDE_FILES - {'chat_template.jinja'}]",
        ),
        own_template,
        OK,
        "mismatch: the prompts differ",
    ),
    # These two mends are warnings of the engine's. verify gives its own, with them or without.
    (
        Mutant("ignored column", "raylora/stage/rows.py", "for name in given:", "for name in ():"),
        partial(generating, prompt="Judge it", messages=turns(user="Answer it")),
        *["ok: a row's prompt is ignored, because it also has messages"] * 2,
    ),
    (
        Mutant(
            "no tokenizer", "raylora/adapters/peft/format.py", "not _brings_tokens(contents)", "0"
        ),
        grown,
        *["ok: .*more embedding row.* and no tokenizer"] * 2,
    ),
    (
        Mutant(
            "token classifier's adapter",
            _TRAINED_AS,
            "other_head(architecture, layout.task)",
            "None",
        ),
        token_adapter,
        "failed: .*labels each token",
        r"mismatch: .*shape \[3\].*BertForTokenClassification, which gives \[7, 3\]",
    ),
    (
        Mutant(
            "token classifier as the base",
            "raylora/model/description.py",
            "if other_head(self.layout.architecture, self.layout.task):",
            "if False:",
        ),
        token_base,
        "failed: .*labels each token",
        "mismatch: .*BertForTokenClassification",
    ),
    (
        Mutant(
            "regression",
            "raylora/model/heads/activation.py",
            'if problem_type == "regression":',
            "if False:",
        ),
        regression,
        OK,
        "mismatch: a value of probs is",
    ),
    (
        Mutant("declared activation", _HEAD, "if self.activation:", "if False:"),
        partial(reranker, activation_fn=torch.nn.Identity()),
        OK,
        "mismatch: a value under the declared activation is",
    ),
    (
        Mutant("CrossEncoder's length", _HEAD, "cross_encoder_recipe(files.get) or ", ""),
        partial(reranker, max_length=20),
        OK,
        "mismatch: the prompts differ",
    ),
    (
        Mutant("trained pad token", _HEAD, "if self.pads_as_tokenizer", "if False"),
        reward_head,
        OK,
        "mismatch: a logit is",
    ),
    (
        Mutant("pad token in the config", _HEAD, "{**self.fields, **own}", "self.fields"),
        partial(reward_head, in_config=True),
        OK,
        "mismatch: a logit is",
    ),
    (
        Mutant("attention both ways", _TRAINED_AS, "not in layout.unread_fields", "in ()"),
        partial(decoder_embedder, file="config.json", is_causal=False),
        "failed: .*is_causal",
        "mismatch: a value of the embedding is",
    ),
    (
        Mutant("adapter's own class", _TRAINED_AS, "if not layout.task.generates:", "if False:"),
        partial(
            decoder_embedder,
            file="adapter_config.json",
            auto_mapping={"parent_library": "llm2vec", "base_model_class": "LlamaBiModel"},
        ),
        "failed: .*a class that is not transformers'",
        "failed: the reference cannot run it: .*llm2vec.LlamaBiModel",
    ),
    (
        Mutant("own class", "raylora/model/configuration.py", "if named is None:", "if True:"),
        own_class,
        "could not run: .*brings its own model code",
        "failed: the reference cannot run it: .*modeling_qwen.Qwen2Model",
    ),
    (
        Mutant(
            "pooled prompt", "raylora/text/pooling_prompt.py", "skipped=self._prefix_tokens", ""
        ),
        unpooled_prompt,
        OK,
        "mismatch: a value of the embedding is",
    ),
    (
        Mutant("alpha of zero", "raylora/adapters/peft/format.py", "if not muted:", "if True:"),
        alpha_zero,
        "failed: .*lora_alpha",
        "no effect: ",
    ),
]


@pytest.mark.parametrize(
    ("mutant", "build", "mended", "undone"), CASES, ids=[case[0].fault for case in CASES]
)
def test_verify_reports_an_undone_mend(mutant, build, mended, undone, tmp_path):
    model, task, row = build(tmp_path / "own")
    row = {"model": "own"} | row
    # verify asks for a row with an adapter, even when the fault is the base's.
    rows = [row] if row["model"] else [row, row | {"model": "own"}]

    def says():
        status, found = verify(tmp_path, model, rows, "--task", task, "--max-tokens", "2")
        if status == 2:
            return f"could not run: {found}"
        result = found[row["model"]]
        assert status == (result["verdict"] != "ok")
        return f"{result['verdict']}: {'; '.join(result['notes'])}"

    assert re.match(mended, said := says()), said
    with planted_here(mutant):
        assert re.match(undone, said := says()), said
