"""The GPU benchmark's other contenders: transformers + PEFT, and vLLM.

Run as a module, this is vLLM's process, which may have an environment of its own.
"""

import json
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

_PEFT_BATCH = 64
_VLLM_MAX_LORAS = (8, 32)


class Peft:
    """Rows grouped by adapter and sorted by length, with each adapter merged into the base."""

    def __init__(self, model_class, model: str, device, dtype) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self._base = model_class.from_pretrained(model, dtype=dtype)
        self._base.to(device).eval()
        self._device = device

    def _with(self, adapter: str):
        import peft

        return peft.PeftModel.from_pretrained(self._base, adapter, autocast_adapter_dtype=False)

    @torch.no_grad()
    def distances(self, output, adapter: str) -> dict:
        """How far one of our outputs is from PEFT's, and from the base's."""
        distance = partial(
            self._of_tokens if isinstance(output.outputs, list) else self._of_vector, output
        )
        adapted = self._with(adapter)
        from_peft = distance(adapted)
        from_base = distance(adapted.unload())
        return {"from_peft": from_peft, "from_base": from_base, "passed": from_peft < from_base / 2}

    def _of_tokens(self, output, model) -> float:
        (completion,) = output.outputs
        ids = torch.tensor([output.prompt_token_ids + completion.token_ids], device=self._device)
        entries = [
            (row, token, entry.logprob)
            for row, top in enumerate(completion.logprobs, len(output.prompt_token_ids) - 1)
            for token, entry in top.items()
        ]
        rows, tokens, ours = (torch.tensor(column) for column in zip(*entries, strict=True))
        theirs = model(input_ids=ids).logits[0].float().log_softmax(-1).cpu()[rows, tokens]
        return float((ours - theirs).square().mean().sqrt())

    def _of_vector(self, output, model) -> float:
        states = model(input_ids=torch.tensor([output.prompt_token_ids], device=self._device))[0]
        return float((F.normalize(states.float().mean(1))[0].cpu() - output.outputs.data).norm())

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
                self._run(batch)
                done += batch
            if model is not None:
                model.unmerge_adapter()
                model.unload()
            spent += time.perf_counter() - start
            if spent >= seconds:
                break
        tokens = sum(row.counted_tokens for row in done)
        return {"tokens_per_second": tokens / spent, "rows_timed": len(done)}

    def _run(self, batch) -> None:
        longest = max(len(row.prompt) for row in batch)
        padded = torch.tensor([[-1] * (longest - len(row.prompt)) + row.prompt for row in batch])
        ids, mask = padded.clamp(min=0).to(self._device), (padded >= 0).long().to(self._device)
        if not batch[0].output_tokens:
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            states = self._base(input_ids=ids, attention_mask=mask, position_ids=positions)[0]
            F.normalize((states * mask[..., None]).sum(1)).cpu()
            return
        drawn = {key: batch[0].sampling[key] for key in ("temperature", "top_p") * batch[0].sampled}
        self._base.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(row.output_tokens for row in batch),
            do_sample=batch[0].sampled,
            **drawn,
            eos_token_id=None,
            pad_token_id=0,
        ).cpu()


def vllm_rates(python: str, model: str, task: str, runs: dict, seats: int, folder: Path) -> dict:
    """`runs` has each case's repeats, each a list of rows. Gives each case's rate by setting.

    vLLM launches a LoRA program for each of its `max_loras`, used or not, and takes rows in the
    order given. So it is also timed with few of them, on rows sorted by adapter.
    """
    job, result = folder / "vllm-job.json", folder / "vllm-result.json"
    rates: dict[str, dict] = {name: {} for name in runs}
    for max_loras in (0, *_VLLM_MAX_LORAS, seats):
        cases = {
            name: [[asdict(row) | {"sampling": row.sampling} for row in rows] for rows in each]
            for name, each in runs.items()
            if bool(max_loras) == any(row.adapter for row in each[0])
        }
        settings = {"model": model, "task": task, "seats": seats, "max_loras": max_loras}
        job.write_text(json.dumps(settings | {"cases": cases}))
        command = [python, "-m", "benchmarks.gpu_peers", job, result]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
        for name, measured in json.loads(result.read_text()).items():
            rates[name][f"max_loras={max_loras}"] = median(measured)
    return rates


def _run_vllm(model: str, task: str, seats: int, max_loras: int, cases: dict) -> dict:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    every = [row for each in cases.values() for rows in each for row in rows]
    paths = sorted({row["adapter"] for row in every} - {None})
    requests = {path: LoRARequest(path, number, path) for number, path in enumerate(paths, 1)}
    settings = {"runner": "pooling"} if task == "embed" else {"max_num_seqs": seats}
    if max_loras:
        settings |= {"enable_lora": True, "max_lora_rank": 16, "max_loras": max_loras}
        settings |= {"max_cpu_loras": max(len(paths), max_loras)}
    longest = max((len(row["prompt"]) + row["output_tokens"] for row in every), default=1)
    llm = LLM(model, skip_tokenizer_init=True, max_model_len=longest + 1, **settings)

    def rate(rows) -> float:
        rows = sorted(rows, key=lambda row: row["adapter"] or "")
        prompts = [{"prompt_token_ids": row["prompt"]} for row in rows]
        named = {"lora_request": [requests.get(row["adapter"]) for row in rows], "use_tqdm": False}
        start = time.perf_counter()
        if task == "embed":
            llm.encode(prompts, pooling_task="embed", **named)
        else:
            params = [SamplingParams(**row["sampling"], detokenize=False) for row in rows]
            llm.generate(prompts, params, **named)
        tokens = sum(row["output_tokens"] or len(row["prompt"]) for row in rows)
        return tokens / (time.perf_counter() - start)

    rates = {}
    for name, each in cases.items():
        # Untimed, as for raylora: reads the adapters, and warms up.
        rate(
            [
                row | {"prompt": [0], "sampling": row["sampling"] | {"max_tokens": 2}}
                for row in each[0]
            ]
        )
        rates[name] = [rate(rows) for rows in each]
    return rates


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_run_vllm(**json.loads(Path(sys.argv[1]).read_text()))))
