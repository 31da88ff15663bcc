"""Search one corpus for two audiences: embed with a domain's adapter, then rerank with another.

"Python" means one thing to programmers and another to naturalists. The adapters are the release
tests' own, and were trained on ambiguous words like these.
"""

from itertools import product
from pathlib import Path

import numpy as np
import ray.data

import raylora
from raylora import local_ray

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ADAPTERS = Path(__file__).resolve().parents[1] / "release_tests" / "adapters"
DOMAINS = ["software", "wildlife"]
QUERIES = ["how does python work", "what is a shell for"]
CORPUS = [
    "Python compiles a script to bytecode and interprets it.",
    "The python coils around its prey and swallows it whole.",
    "Step through the code in a debugger to find the bug.",
    "Ladybirds eat the bugs that live on garden plants.",
    "The shell expands wildcards before it runs a command.",
    "Hermit crabs move into a larger shell as they grow.",
]
SHORTLIST = 3


def run(rows: list[dict], model: str, task: str) -> list[dict]:
    ds = ray.data.from_items(rows, override_num_blocks=1)
    root = str(ADAPTERS / task)
    return raylora.infer(ds, model, task_type=task, dynamic_lora_loading_path=root).take_all()


with local_ray():  # On a cluster, use ray.init() and keep the adapters in shared storage.
    # Vectors compare only within one adapter, so every text is embedded once per domain.
    texts = [{"model": d, "prompt": text} for d, text in product(DOMAINS, QUERIES + CORPUS)]
    vectors = {
        (r["lora_name"], r["prompt"]): r["embeddings"] for r in run(texts, EMBEDDER, "embed")
    }

    pairs = []
    for query, domain in product(QUERIES, DOMAINS):
        similarity = np.array([vectors[domain, text] for text in CORPUS]) @ vectors[domain, query]
        nearest = np.argsort(-similarity)[:SHORTLIST]
        pairs += [{"model": domain, "text_1": query, "text_2": CORPUS[i]} for i in nearest]
    scored = run(pairs, RERANKER, "score")

for query in QUERIES:
    print(query)
    for domain in DOMAINS:
        shortlist = [r for r in scored if (r["lora_name"], r["text_1"]) == (domain, query)]
        best = max(shortlist, key=lambda row: row["score"])
        print(f"    {domain}  {best['score']:.2f}  {best['text_2']}")
