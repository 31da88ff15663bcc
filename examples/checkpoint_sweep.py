"""Which checkpoint of a fine-tuning run is best? Score them all, and the base, in one job.

The run taught a sentiment classifier that "sick" and "filthy" can be praise. The labels in
slang_eval.csv are model-labelled. `raylora sweep` does this with no code, and adds intervals and a
chart: see docs/sweep.md.
"""

from collections import Counter
from pathlib import Path

import ray.data

import raylora

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HERE = Path(__file__).resolve().parent

with raylora.local_ray():  # On a cluster, use ray.init() and keep the adapters in shared storage.
    held_out = ray.data.read_csv(str(HERE / "slang_eval.csv"))
    run = HERE / "adapters" / "sweep"
    results = raylora.sweep(held_out, MODEL, adapters=run, task_type="classify").take_all()

# lora_digest comes from the weights that ran, so a score cannot be misattributed.
digests = {row["model"] or "base": row["lora_digest"] or "-" for row in results}
# The file's own `label` has a result's name, so it comes back as `input_label`.
correct = Counter(row["model"] or "base" for row in results if row["label"] == row["input_label"])
names = sorted(digests, key=lambda name: (len(name), name))
print(f"{'checkpoint':<15}{'digest':<10}accuracy")
for name in names:
    print(f"{name:<15}{digests[name][:8]:<10}{correct[name] * len(names) / len(results):.0%}")
print(f"best: {max(names, key=correct.__getitem__)}")
