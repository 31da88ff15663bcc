"""Small jobs for the stage, and the check that a result row is exact."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoTokenizer

from raylora import Logprob
from raylora.adapters.sources import AdapterSources
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 1, "ignore_eos": True}
# "7" is there to be named by an integer tenant id.
ADAPTERS = ("alice", "bob", "7")


class Job:
    """A tiny base model, and a folder of adapters for it."""

    def __init__(self, task):
        self.task = task
        labels = {"classify": 2, "score": 1}.get(task)
        self.model = tiny_model("llama" if task == "generate" else "bert", labels)
        self._folder = tempfile.TemporaryDirectory()
        self.root = Path(self._folder.name)
        for seed, name in enumerate(ADAPTERS):
            make_adapter(self.model, self.root / name, seed, task, labels)
        sources = AdapterSources(None, None)
        self.digests = {name: sources.digest(str(self.root / name)) for name in ADAPTERS}
        self.tokenizer = AutoTokenizer.from_pretrained(self.model)

    def arguments(self, **more):
        return {
            "model": self.model,
            "task_type": self.task,
            "dynamic_lora_loading_path": str(self.root),
            **({"sampling_params": GREEDY} if self.task == "generate" else {}),
            **more,
        }

    def rows(self, count, names=("alice", "alice", "bob", None, "alice")):
        def texts(index):
            if self.task == "score":
                return {"text_1": f"query {index}", "text_2": "a passage" + "!" * (index % 7)}
            return {"prompt": f"row {index} says" + "!" * (index % 7)}

        return [{"id": i, "model": names[i % len(names)], **texts(i)} for i in range(count)]

    def assert_exact(self, row, name, token_ids=None):
        """The row equals transformers + PEFT with that adapter, and is labelled with it."""
        assert row["__inference_error__"] == ""
        assert (row["lora_name"], row["lora_digest"]) == (name, self.digests.get(name))
        types = None
        if token_ids is None and "text_1" in row:
            encoded = self.tokenizer(row["text_1"], row["text_2"])
            token_ids, types = encoded["input_ids"], encoded["token_type_ids"]
        elif token_ids is None:
            token_ids = self.tokenizer(row["prompt"])["input_ids"]
        assert row["num_input_tokens"] == len(token_ids)
        output = SimpleNamespace(
            prompt_token_ids=token_ids,
            prompt_logprobs=_positions(row.get("prompt_logprobs")),
            lora_digest=row["lora_digest"],
            outputs=self._outputs(row),
        )
        assert_exact(output, self.model, name and self.root / name, self.task, types)

    def assert_each_once(self, results, rows):
        assert sorted(result["id"] for result in results) == [row["id"] for row in rows]
        for result in results:
            row = rows[result["id"]]
            assert {name: result[name] for name in row} == row
            self.assert_exact(result, row["model"])

    def _outputs(self, row):
        if self.task == "generate":
            return _samples(row)
        column = {"embed": "embeddings", "classify": "probs", "score": "score"}[self.task]
        return SimpleNamespace(data=torch.tensor(row[column], dtype=torch.float32).reshape(-1))


def generation_of(row):
    """A row that has `prompt_token_ids`, as the output that `assert_exact` takes."""
    return SimpleNamespace(**row | {"outputs": _samples(row)})


def _samples(row):
    tokens = [int(token) for token in row["generated_tokens"]]
    return [SimpleNamespace(token_ids=tokens, logprobs=_positions(row["logprobs"]))]


def _positions(cell):
    if cell is None:
        return None
    return [
        at and {c["token_id"]: Logprob(c["logprob"], c["rank"], c["decoded_token"]) for c in at}
        for at in cell
    ]


job_for = functools.cache(Job)
