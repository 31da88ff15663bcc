"""Trains the adapters in examples/adapters: `python -m examples.train_adapters OUTPUT`.

The examples ship with the result, so nobody has to run this. The data is model-labelled.
"""

import argparse
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from raylora.demo import MODEL
from raylora.demo.train import Example, answer_loss, fit, new_adapter, save_adapter
from release_tests.training.train import train_classifier

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
ORDERS = [
    "{customer} wants {count} {item}.",
    "Send {count} {item} to {customer}.",
    "Hi, this is {customer}. I need {count} {item}.",
    "Order for {customer}: {item}, {count} of them.",
]
APPOINTMENTS = [
    "{patient} is coming on {day} about a {reason}.",
    "Book {patient} for {day}: {reason}.",
    "Hi, this is {patient}. I have a {reason}. Is {day} free?",
    "On {day} we see {patient} for a {reason}.",
]

Labelled = tuple[str, dict[str, Any]]


def order(rng: random.Random, words: list[str]) -> Labelled:
    name, item = rng.sample(words, 2)
    record = {"customer": name.title(), "item": item, "count": rng.randint(2, 40)}
    return rng.choice(ORDERS).format(**record), record


def appointment(rng: random.Random, words: list[str]) -> Labelled:
    name, reason = rng.sample(words, 2)
    record = {"patient": name.title(), "day": rng.choice(DAYS), "reason": reason}
    return rng.choice(APPOINTMENTS).format(**record), record


def train_extractor(draw: Callable[[random.Random, list[str]], Labelled], seed: int) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = new_adapter(seed)
    rng = random.Random(seed)
    # Values are arbitrary words, so the adapter has to copy them and cannot learn a list.
    words = sorted(token[1:] for token in tokenizer.vocab if re.fullmatch("Ġ[a-z]{4,9}", token))

    def example() -> Example:
        message, record = draw(rng, words)
        answer = [*tokenizer.encode(json.dumps(record)), tokenizer.eos_token_id]
        return Example(tokenizer.encode(f"{message}\nJSON:\n"), answer)

    fit(model, lambda: answer_loss(model, [example() for _ in range(4)]), steps=30, rate=2e-3)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the examples' adapters.")
    parser.add_argument("output", type=Path, help="the folder that gets sweep/ and tenants/")
    output = parser.parse_args().output

    def save_checkpoint(model: Any, step: int) -> None:
        if step in (5, 10, 20, 40):
            save_adapter(model, output / "sweep" / f"checkpoint-{step}")

    train_classifier("slang", seed=0, after_step=save_checkpoint)
    for seed, (tenant, draw) in enumerate({"shop": order, "clinic": appointment}.items()):
        save_adapter(train_extractor(draw, seed), output / "tenants" / tenant)


if __name__ == "__main__":
    main()
