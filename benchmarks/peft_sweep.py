"""A sweep as a transformers + PEFT loop: `python -m benchmarks.peft_sweep INPUT MODEL ROOT`.

It loads the base and tokenises once, merges each adapter, and runs batches sorted by length. It
prints each adapter's score as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

_BATCH = 8

# Token ids, and the place from which they are scored.
Scored = tuple[list[int], int]


def _encoded(tokenizer: Any, row: dict[str, Any]) -> list[Scored]:
    if "choices" in row:
        start = len(tokenizer.encode(row["prompt"]))
        return [(tokenizer.encode(row["prompt"] + choice), start) for choice in row["choices"]]
    context = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids
    return [
        (tokenizer.apply_chat_template(row["prompt"] + row["completion"]).input_ids, len(context))
    ]


@torch.no_grad()
def _sums(model: Any, scored: list[Scored]) -> torch.Tensor:
    """Each sequence's negative log-likelihood. Padding is on the right, where it needs no mask."""
    order, sums = (
        sorted(range(len(scored)), key=lambda i: len(scored[i][0])),
        torch.zeros(len(scored)),
    )
    for batch in (order[at : at + _BATCH] for at in range(0, len(order), _BATCH)):
        tokens = [torch.tensor(scored[i][0]) for i in batch]
        ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        for i, logits in zip(batch, model(input_ids=ids, use_cache=False).logits, strict=True):
            whole, start = scored[i]
            own, targets = logits[start - 1 : len(whole) - 1], torch.tensor(whole[start:])
            sums[i] = torch.nn.functional.cross_entropy(own, targets, reduction="sum")
    return sums


def main(input: str, base: str, root: str) -> None:
    transformers.logging.disable_progress_bar()
    rows = [json.loads(line) for line in Path(input).read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    scored = [each for row in rows for each in _encoded(tokenizer, row)]

    def score(model: Any) -> float:
        sums = _sums(model, scored).double()
        if "choices" not in rows[0]:
            return float(sums.sum()) / sum(len(whole) - start for whole, start in scored)
        picks = sums.view(len(rows), -1).argmin(dim=1).tolist()
        return sum(pick == row["answer"] for pick, row in zip(picks, rows, strict=True)) / len(rows)

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    scores = {"": score(model)}
    for folder in sorted(Path(root).iterdir()):
        adapted = PeftModel.from_pretrained(model, folder)
        adapted.merge_adapter()
        scores[folder.name] = score(adapted)
        adapted.unmerge_adapter()
        model = adapted.unload()
        vars(model).pop("peft_config", None)
    print(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
