"""Tiny token classifiers, and PEFT adapters that label tokens."""

import shutil

import torch
import transformers

from raylora.reference.peft_loading import quietly
from tests.support.tiny import adapted, save_adapter, tiny_model

TAGS = ("O", "B-PER", "I-PER")


def load_tagger(base, **options):
    with quietly():
        return transformers.AutoModelForTokenClassification.from_pretrained(
            base, attn_implementation="eager", ignore_mismatched_sizes=True, **options
        ).eval()


def save_tagger(family, folder):
    """A base whose own head gives `TAGS`."""
    shutil.copytree(tiny_model(family), folder)
    load_tagger(folder, id2label=dict(enumerate(TAGS))).save_pretrained(folder)
    return str(folder)


def train_tagger(base, folder, labels, seed=0, **lora_config):
    """Saves the adapter, and returns the trained model."""
    model = load_tagger(base, num_labels=labels)
    # PEFT's all-linear takes in a token classifier's head, which it then cannot save whole.
    usual = {"task_type": "TOKEN_CLS", "exclude_modules": ["classifier", "score"]}
    trained = adapted(model, seed, **usual | lora_config).eval()
    save_adapter(trained, folder)
    return trained


@torch.no_grad()
def token_logits(model, token_ids):
    return model(input_ids=torch.tensor([token_ids])).logits[0]
