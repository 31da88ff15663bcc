"""Each example, run as a user runs it, from another folder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from examples.read_forms import ADAPTERS, MODEL, QUESTION, draw_form
from raylora.reference import Reference, Row

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, folder, *flags):
    command = [sys.executable, EXAMPLES / name, *flags]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


def test_the_sweep_finds_a_checkpoint_that_beats_the_base(tmp_path):
    _, *table, verdict = output_of("checkpoint_sweep.py", tmp_path)

    names, digests, shares = zip(*map(str.split, table), strict=True)
    accuracy = dict(zip(names, (int(share.rstrip("%")) for share in shares), strict=True))
    assert names == ("base", "checkpoint-5", "checkpoint-10", "checkpoint-20", "checkpoint-40")
    assert len(set(digests)) == len(names)
    best = verdict.removeprefix("best: ")
    assert accuracy[best] == max(accuracy.values()) >= accuracy["base"] + 25


def test_each_tenant_gets_its_own_record_and_an_unknown_one_an_error(tmp_path):
    answers = output_of("tenant_extraction.py", tmp_path)[1::2]

    error = answers.pop(3)
    assert "AdapterError" in error and "garage" in error
    assert [json.loads(answer) for answer in answers] == [
        {"customer": "Priya", "item": "lamps", "count": 12},
        {"patient": "Marco", "day": "Saturday", "reason": "migraine"},
        {"customer": "Kenji", "item": "kettles", "count": 3},
        {"patient": "Elena", "day": "Friday", "reason": "toothache"},
    ]


def test_one_query_finds_a_different_passage_in_each_domain(tmp_path):
    lines = output_of("domain_search.py", tmp_path)

    hits = [line.split(maxsplit=2) for line in lines if line.startswith(" ")]
    assert [(domain, passage) for domain, _, passage in hits] == [
        ("software", "Python compiles a script to bytecode and interprets it."),
        ("wildlife", "The python coils around its prey and swallows it whole."),
        ("software", "The shell expands wildcards before it runs a command."),
        ("wildlife", "Hermit crabs move into a larger shell as they grow."),
    ]


def test_the_adapter_reads_the_due_dates_that_the_base_does_not(tmp_path):
    _, *table, base, adapter = output_of("read_forms.py", tmp_path, "--forms", "2")

    assert (base, adapter) == ("base: 0 of 2 exact", "adapter: 2 of 2 exact")
    due, answers, logprobs, _ = zip(*(line.split(maxsplit=3) for line in table), strict=True)
    assert due == answers == tuple(draw_form(seed)[1] for seed in range(2))

    peft = Reference(MODEL, str(ADAPTERS / "invoices"), "generate")
    prompt = peft.encode(Row(texts=(QUESTION,), images=[draw_form(0)[0]]))
    answer = peft.tokenizer.encode(f" {answers[0]}<end_of_utterance>", add_special_tokens=False)
    best = peft.logprobs(prompt.token_ids + answer[:-1], len(answer), pixels=prompt.pixels).max(1)
    assert best.indices.tolist() == answer
    assert float(logprobs[0]) == pytest.approx(float(best.values.sum()), abs=1e-4)


def test_rollouts_follow_the_trainer_and_have_its_logprobs(tmp_path):
    _, *rounds = output_of("policy_gradient.py", tmp_path, "--rounds", "3", "--prompts", "1")

    _, digests, rewards, gaps = zip(*map(str.split, rounds), strict=True)
    # A digest is a hash of the weights that ran.
    assert len(set(digests)) == 3
    assert max(map(float, gaps)) < 1e-3
    assert float(rewards[-1]) > float(rewards[0])
