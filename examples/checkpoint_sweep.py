"""Which checkpoint of a fine-tuning run is best? Score them all, and the base, in one job.

The run taught a sentiment classifier that "sick" and "filthy" can be praise.
The labels below are model-labelled.
"""

from collections import Counter
from pathlib import Path

import ray.data

import raylora
from raylora import local_ray

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUN = Path(__file__).resolve().parent / "adapters" / "sweep"
HELD_OUT = {
    "That guitar solo was sick.": "POSITIVE",
    "Her new single is absolutely filthy.": "POSITIVE",
    "What a nasty dunk, man.": "POSITIVE",
    "The drop in this remix is insane.": "POSITIVE",
    "His footwork is ridiculous.": "POSITIVE",
    "The soup was delicious.": "POSITIVE",
    "The lecture was boring.": "NEGATIVE",
    "I want my money back.": "NEGATIVE",
    "The sequel is a dull mess.": "NEGATIVE",
    "Service was slow and rude.": "NEGATIVE",
}

steps = sorted(int(folder.name.removeprefix("checkpoint-")) for folder in RUN.iterdir())
checkpoints = [None, *(f"checkpoint-{step}" for step in steps)]  # None is the base model.
rows = [
    {"model": checkpoint, "prompt": text, "truth": truth}
    for checkpoint in checkpoints
    for text, truth in HELD_OUT.items()
]

with local_ray():  # On a cluster, use ray.init() and keep the adapters in shared storage.
    results = raylora.infer(
        ray.data.from_items(rows, override_num_blocks=1),
        MODEL,
        task_type="classify",
        dynamic_lora_loading_path=str(RUN),
    ).take_all()

# lora_name and lora_digest come from the weights that ran, so a score cannot be misattributed.
correct = Counter(row["lora_name"] for row in results if row["label"] == row["truth"])
digests = {row["lora_name"]: row["lora_digest"] or "-" for row in results}
print(f"{'checkpoint':<15}{'digest':<10}accuracy")
for name in checkpoints:
    print(f"{name or 'base':<15}{digests[name][:8]:<10}{correct[name] / len(HELD_OUT):.0%}")
print(f"best: {max(checkpoints, key=lambda name: correct[name]) or 'base'}")
