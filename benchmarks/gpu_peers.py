"""The GPU benchmark's other contenders: transformers + PEFT, and vLLM.

Run as a module, this is vLLM's process, which may have an environment of its own.
"""

import json
import subprocess
import sys
import time
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import torch

_PEFT_BATCH = 64


class Peft:
    """Rows grouped by adapter and sorted by length, with each adapter merged into the base."""

    def __init__(self, model: str, device, dtype) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self._base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._base.to(device).eval()
        self._device = device

    def _with(self, adapter: str):
        import peft

        return peft.PeftModel.from_pretrained(self._base, adapter, autocast_adapter_dtype=False)

    @torch.no_grad()
    def distances(self, output, adapter: str) -> dict:
        """How far one of our outputs' logprobs are from PEFT's, and from the base's."""
        (completion,) = output.outputs
        ids = torch.tensor([output.prompt_token_ids + completion.token_ids], device=self._device)
        entries = [
            (row, token, entry.logprob)
            for row, top in enumerate(completion.logprobs, len(output.prompt_token_ids) - 1)
            for token, entry in top.items()
        ]
        rows, tokens, ours = (torch.tensor(column) for column in zip(*entries, strict=True))

        def distance(model) -> float:
            theirs = model(input_ids=ids).logits[0].float().log_softmax(-1).cpu()[rows, tokens]
            return float((ours - theirs).square().mean().sqrt())

        adapted = self._with(adapter)
        from_peft = distance(adapted)
        from_base = distance(adapted.unload())
        return {"from_peft": from_peft, "from_base": from_base, "passed": from_peft < from_base / 2}

    @torch.no_grad()
    def rate(self, rows, seconds: float) -> dict:
        """All the rows would take it many minutes, so it stops at a batch's end after `seconds`."""
        in_order = list(dict.fromkeys(row.adapter for row in rows))
        rows = sorted(rows, key=lambda row: (in_order.index(row.adapter), len(row.prompt)))
        done, spent = [], 0.0
        for adapter, group in groupby(rows, key=lambda row: row.adapter):
            # Reading an adapter is start-up for every contender; merging it is not.
            model = self._with(adapter) if adapter else None
            start = time.perf_counter()
            if model is not None:
                model.merge_adapter()
            waiting = list(group)
            while not done or (waiting and spent + time.perf_counter() - start < seconds):
                batch, waiting = waiting[:_PEFT_BATCH], waiting[_PEFT_BATCH:]
                self._generate(batch)
                done += batch
            if model is not None:
                model.unmerge_adapter()
                model.unload()
            spent += time.perf_counter() - start
            if spent >= seconds:
                break
        tokens = sum(row.output_tokens for row in done)
        return {"tokens_per_second": tokens / spent, "rows_timed": len(done)}

    def _generate(self, batch) -> None:
        longest = max(len(row.prompt) for row in batch)
        padded = torch.tensor([[-1] * (longest - len(row.prompt)) + row.prompt for row in batch])
        self._base.generate(
            input_ids=padded.clamp(min=0).to(self._device),
            attention_mask=(padded >= 0).long().to(self._device),
            max_new_tokens=max(row.output_tokens for row in batch),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        ).cpu()


def vllm_rates(python: str, model: str, runs: dict, seats: int, folder: Path) -> dict:
    """`runs` has each case's repeats, each a list of rows. Gives each case's rates."""
    job, result = folder / "vllm-job.json", folder / "vllm-result.json"
    cases = {name: [list(map(asdict, rows)) for rows in each] for name, each in runs.items()}
    job.write_text(json.dumps({"model": model, "seats": seats, "cases": cases}))
    command = [python, "-m", "benchmarks.gpu_peers", job, result]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    return json.loads(result.read_text())


def _run_vllm(model: str, seats: int, cases: dict) -> dict:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    every = [row for each in cases.values() for rows in each for row in rows]
    paths = sorted({row["adapter"] for row in every} - {None})
    requests = {path: LoRARequest(path, number, path) for number, path in enumerate(paths, 1)}
    llm = LLM(
        model,
        skip_tokenizer_init=True,
        max_model_len=max(len(row["prompt"]) + row["output_tokens"] for row in every) + 1,
        max_num_seqs=seats,
        enable_lora=True,
        max_lora_rank=16,
        max_loras=seats,
        max_cpu_loras=max(len(paths), seats),
    )

    def rate(rows) -> float:
        start = time.perf_counter()
        llm.generate(
            [{"prompt_token_ids": row["prompt"]} for row in rows],
            [
                SamplingParams(
                    temperature=0,
                    max_tokens=row["output_tokens"],
                    ignore_eos=True,
                    detokenize=False,
                )
                for row in rows
            ],
            lora_request=[requests.get(row["adapter"]) for row in rows],
            use_tqdm=False,
        )
        return sum(row["output_tokens"] for row in rows) / (time.perf_counter() - start)

    rates = {}
    for name, each in cases.items():
        # Untimed, as for raylora: reads the adapters.
        rate([row | {"prompt": [0], "output_tokens": 1} for row in each[0]])
        rates[name] = [rate(rows) for rows in each]
    return rates


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_run_vllm(**json.loads(Path(sys.argv[1]).read_text()))))
