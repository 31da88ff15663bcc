"""Trains the adapter of read_forms.py: `python -m examples.train_form_reader OUTPUT`.

The example ships with the result, so nobody has to run this. The forms are generated.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor

from examples.read_forms import MODEL, ONE_TILE, QUESTION, draw_form
from raylora.demo.train import fit, save_adapter

SEEDS = range(1000, 1160)
TURN = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}


def train(processor: Any) -> Any:
    torch.manual_seed(0)
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    targets = r".*(text_model.*\.[qv]_proj|connector.*\.proj)"
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, target_modules=targets))
    prompt = processor.apply_chat_template([TURN], add_generation_prompt=True)

    # The layers before the connector are frozen, so each form goes through them once.
    examples = []
    for seed in SEEDS:
        form, due = draw_form(seed)
        inputs = processor(text=prompt, images=[form], return_tensors="pt")
        with torch.no_grad():
            patches = base.model.vision_model(inputs["pixel_values"][0]).last_hidden_state[0]
        answer = processor.tokenizer.encode(f" {due}<end_of_utterance>", add_special_tokens=False)
        examples.append((inputs["input_ids"][0], patches, torch.tensor(answer)))
    rng = random.Random(0)

    def next_loss() -> torch.Tensor:
        # Every prompt has the same length, and so has every answer.
        prompts, patches, answers = map(torch.stack, zip(*rng.sample(examples, 4), strict=True))
        tokens = torch.cat([prompts, answers[:, :-1]], dim=1)
        places = (tokens == base.config.image_token_id)[..., None]
        features = base.model.connector(patches).float()
        embedded = base.get_input_embeddings()(tokens).masked_scatter(places, features)
        logits = base(inputs_embeds=embedded, logits_to_keep=answers.shape[1]).logits
        return cross_entropy(logits.flatten(0, 1), answers.flatten())

    fit(model, next_loss, steps=120, rate=1e-3)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the adapter that reads invoices.")
    parser.add_argument("output", type=Path, help="the folder that gets forms/")
    folder = parser.parse_args().output / "forms" / "invoices"
    processor = AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        model = train(processor)
    save_adapter(model, folder)
    processor.image_processor.save_pretrained(folder)


if __name__ == "__main__":
    main()
