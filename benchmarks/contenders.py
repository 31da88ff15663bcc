"""Each contender as `start(workload, folder, **settings) -> run(rows) -> outputs`.

As a program, it serves one contender to `benchmarks.cpu`: a process each keeps their memory apart,
and lets vLLM come from another environment.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS, Row, Workload

# Token ids, or an embedding, for each row.
Run = Callable[[list[Row]], list[list[Any]]]

_PEFT_BATCH = 32
# Smaller, since an embed batch pads to its longest row and gains nothing from size.
_PEFT_EMBED_BATCH = 8
_ONNX_MODEL, _ONNX_BATCH = "Xenova/all-MiniLM-L6-v2", 8


def _through(llm: Any, sampling: Any, requests: list[Any], task: str, embed: str) -> Run:
    """raylora and vLLM are called alike."""

    def run(rows: list[Row]) -> list[list[Any]]:
        prompts = [{"prompt_token_ids": row.token_ids} for row in rows]
        named = [None if row.adapter is None else requests[row.adapter] for row in rows]
        options: dict[str, Any] = {"lora_request": named} if any(named) else {}
        if embed == "embed":
            options["use_tqdm"] = False
        if task == "embed":
            outputs = [result.outputs for result in getattr(llm, embed)(prompts, **options)]
            return [o.embedding if embed == "embed" else o.data.tolist() for o in outputs]
        params = [
            sampling(temperature=0, max_tokens=row.new_tokens, ignore_eos=True) for row in rows
        ]
        return [list(o.outputs[0].token_ids) for o in llm.generate(prompts, params, **options)]

    return run


def lora_requests(request: Any, workload: Workload, folder: Path) -> list[Any]:
    adapters = range(len(workload.ranks))
    return [request(str(i), i + 1, workload.adapter_path(folder, i)) for i in adapters]


def start_raylora(workload: Workload, folder: Path, **settings: Any) -> Run:
    from raylora import LLM, LoRARequest, SamplingParams

    llm = LLM(workload.model, workload.task, device="cpu", **workload.engine_kwargs, **settings)
    requests = lora_requests(LoRARequest, workload, folder)
    return _through(llm, SamplingParams, requests, workload.task, "encode")


def start_vllm(workload: Workload, folder: Path, adapters: bool = True) -> Run:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    settings: dict[str, Any] = {"runner": "pooling"} if workload.task == "embed" else {}
    if adapters:
        settings |= {"enable_lora": True, "max_loras": 16, "max_lora_rank": max(workload.ranks)}
    llm = LLM(
        workload.model,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        **settings,
    )
    requests = lora_requests(LoRARequest, workload, folder)
    return _through(llm, SamplingParams, requests, workload.task, "embed")


def start_peft(workload: Workload, folder: Path) -> Run:
    """The baseline: rows grouped by adapter and sorted by length, on merged weights."""
    import torch
    from peft import PeftModel
    from transformers import AutoModel, AutoModelForCausalLM

    generates = workload.task == "generate"
    auto = AutoModelForCausalLM if generates else AutoModel
    base = auto.from_pretrained(workload.model, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, workload.adapter_path(folder, 0), "tenant_0")
    for adapter in range(1, len(workload.ranks)):
        model.load_adapter(workload.adapter_path(folder, adapter), f"tenant_{adapter}")
    model.eval()

    def run_batch(batch: list[Row]) -> list[list[Any]]:
        tokens = [torch.tensor(row.token_ids) for row in batch]
        side = "left" if generates else "right"
        ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_side=side)
        inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        if generates:
            longest = max(row.new_tokens for row in batch)
            new = model.generate(
                **inputs, max_new_tokens=longest, do_sample=False, eos_token_id=None
            )
            pairs = zip(new[:, ids.shape[1] :].tolist(), batch, strict=True)
            return [generated[: row.new_tokens] for generated, row in pairs]
        sums = (model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(sums).tolist()

    @torch.no_grad()
    def run(rows: list[Row]) -> list[list[Any]]:
        order = sorted(range(len(rows)), key=lambda i: (rows[i].adapter, len(rows[i].token_ids)))
        outputs: dict[int, list[Any]] = {}
        for adapter, group in groupby(order, key=lambda i: rows[i].adapter):
            indices = list(group)
            model.set_adapter(f"tenant_{adapter}", inference_mode=True)
            model.merge_adapter()
            size = _PEFT_BATCH if generates else _PEFT_EMBED_BATCH
            for start in range(0, len(indices), size):
                batch = indices[start : start + size]
                outputs.update(zip(batch, run_batch([rows[i] for i in batch]), strict=True))
            model.unmerge_adapter()
        return [outputs[i] for i in range(len(rows))]

    return run


def start_onnx(workload: Workload, folder: Path, file: str, threads: int) -> Run:
    """The base model alone, on batches of rows of like length."""
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = hf_hub_download(_ONNX_MODEL, f"onnx/{file}")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(rows: list[Row]) -> list[list[Any]]:
        order = sorted(range(len(rows)), key=lambda i: len(rows[i].token_ids))
        outputs: dict[int, list[Any]] = {}
        for start in range(0, len(order), _ONNX_BATCH):
            batch = order[start : start + _ONNX_BATCH]
            ids = np.zeros((len(batch), len(rows[batch[-1]].token_ids)), np.int64)
            for padded, index in zip(ids, batch, strict=True):
                padded[: len(rows[index].token_ids)] = rows[index].token_ids
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = session.run(None, inputs)[0].sum(axis=1, where=ids[..., None] != 0)
            vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
            outputs.update(zip(batch, vectors.tolist(), strict=True))
        return [outputs[i] for i in range(len(rows))]

    return run


def peak_memory() -> int:
    import resource

    # Linux carries ru_maxrss over from the parent, so its own figure is better where there is one.
    if (status := Path("/proc/self/status")).exists():
        words = status.read_text().split()
        return int(words[words.index("VmHWM:") + 1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(engine: str, workload: str, folder: str, settings: str) -> None:
    """Answers each line of rows with a line of results. Libraries' own output goes to stderr."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    start = {"peft": start_peft, "vllm": start_vllm, "onnx": start_onnx}.get(engine, start_raylora)
    run = start(WORKLOADS[workload].within(Path(folder)), Path(folder), **json.loads(settings))  # type: ignore[operator]
    if start is start_raylora:
        assert Path(sys.modules["raylora"].__path__[0]).parent == Path.cwd(), "the wrong raylora"
    for line in sys.stdin:
        rows = [Row(*row) for row in json.loads(line)]
        began = time.monotonic()
        outputs = run(rows)
        reply = {"began": began, "ended": time.monotonic(), "outputs": outputs}
        reply["peak"] = peak_memory()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
