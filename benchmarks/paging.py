"""Pages many adapters from an object store through small budgets, and prints memory and disk.

    python -m benchmarks.paging [--adapters 2000] [--json results.json]

Every adapter is different and is used once. The store is moto's S3 server, on loopback and in a
process of its own, so that its memory is not counted. Exits 1 if a budget is exceeded, or if
resident memory goes on growing once the host cache is full.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from pyarrow import fs
from safetensors.torch import save

from raylora import LLM, LoRARequest, SamplingParams
from raylora.local_only import keep_local
from raylora.model.description import describe
from raylora.storage.uris import join
from raylora.tasks import TASKS

MIB = 1 << 20
RSS_NOISE_MIB = 16
TARGETS = ("q_proj", "v_proj")
BUDGETS = {"host": 128, "device": 64, "disk": 128}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=2000)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--per-call", type=int, default=100, help="rows in each generate call")
    for tier, default in BUDGETS.items():
        parser.add_argument(f"--{tier}-mib", type=float, default=default)
    parser.add_argument("--json", type=Path, help="also write the table here")
    return parser.parse_args()


@contextmanager
def object_store():
    """The URI of an empty folder in a new bucket."""
    os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing")
    os.environ.pop("AWS_SESSION_TOKEN", None)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(server, port)
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            root = f"s3://paging/adapters?{options}"
            fs.FileSystem.from_uri(f"{root}&allow_bucket_creation=true")[0].create_dir("paging")
            yield root
        finally:
            server.terminate()


def wait_for_port(server, port):
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise SystemExit("moto's server did not start; pip install 'moto[server]'")


def upload_adapters(root, model, count, rank):
    """Returns the bytes stored."""
    layout = describe(model, TASKS["generate"]).layout
    shapes = {name: spec.shape for name, spec in layout.modules.items() if name.endswith(TARGETS)}
    if not shapes:
        raise SystemExit(f"{model} has no {' or '.join(TARGETS)} layers")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": TARGETS}
    store, folder = fs.FileSystem.from_uri(root)
    torch.manual_seed(0)
    stored = 0
    for number in range(count):
        tensors = {}
        for name, (width, depth) in shapes.items():
            key = f"base_model.model.{layout.prefix}.{name}"
            tensors[f"{key}.lora_A.weight"] = (torch.randn(rank, depth) * depth**-0.5).half()
            tensors[f"{key}.lora_B.weight"] = (torch.randn(width, rank) * 0.02).half()
        files = {
            "adapter_config.json": json.dumps(config).encode(),
            "adapter_model.safetensors": save(tensors),
        }
        for name, content in files.items():
            with store.open_output_stream(f"{folder}/{number}/{name}") as file:
                stored += file.write(content)
    return stored


def serve(llm, root, cache_dir, count, per_call):
    """Yields the state after each call."""
    params, digests = SamplingParams(temperature=0, max_tokens=2), set()
    for first in range(0, count, per_call):
        numbers = range(first, min(first + per_call, count))
        requests = [LoRARequest(str(n), n + 1, join(root, str(n))) for n in numbers]
        outputs = llm.generate(["Hello, my name is"] * len(requests), params, requests)
        digests |= {output.lora_digest for output in outputs}
        stats = llm.stats()
        on_disk = sum(file.stat().st_size for file in Path(cache_dir).rglob("*") if file.is_file())
        yield {
            "adapters": len(digests),
            "rss_mib": psutil.Process().memory_info().rss / MIB,
            "host_mib": stats.host_adapter_bytes / MIB,
            "device_mib": stats.device_adapter_bytes / MIB,
            "disk_mib": on_disk / MIB,
        }


def main():
    args = arguments()
    keep_local()
    budgets = {tier: getattr(args, f"{tier}_mib") for tier in BUDGETS}
    settings = {f"lora_{tier}_bytes": int(mib * MIB) for tier, mib in budgets.items()}
    rows = []
    with object_store() as root, tempfile.TemporaryDirectory() as cache_dir:
        stored = upload_adapters(root, args.model, args.adapters, args.rank)
        print(f"{args.adapters:,} adapters, {stored / MIB:,.1f} MiB in the store")
        print(f"{'adapters':>9}", *(f"{f'{name} MiB':>11}" for name in ("RSS", *budgets)))
        print(f"{'budget':>9}", " " * 11, *(f"{mib:11.1f}" for mib in budgets.values()))
        # The KV cache fills over a run too. It is kept small, so that RSS shows the adapters.
        small_kv = {"max_model_len": 64, "num_gpu_blocks_override": 128}
        with LLM(args.model, lora_cache_dir=cache_dir, **settings, **small_kv) as llm:
            for row in serve(llm, root, cache_dir, args.adapters, args.per_call):
                rows.append(row)
                served, *sizes = row.values()
                print(f"{served:9,}", *(f"{mib:11.1f}" for mib in sizes), flush=True)
    halfway = rows[len(rows) // 2]
    growth = rows[-1]["rss_mib"] - halfway["rss_mib"]
    print(f"RSS changed by {growth:+.1f} MiB over the second half of the run")
    if args.json:
        results = {"format": 1, "model": args.model, "budgets_mib": budgets, "rows": rows}
        args.json.write_text(json.dumps(results, indent=2))
    over = [tier for tier, mib in budgets.items() if any(row[f"{tier}_mib"] > mib for row in rows)]
    if over:
        raise SystemExit(f"over budget: {', '.join(over)}")
    if halfway["host_mib"] > 0.9 * args.host_mib and growth > max(args.host_mib / 2, RSS_NOISE_MIB):
        raise SystemExit("resident memory did not level off")
    if rows[-1]["adapters"] != args.adapters:
        raise SystemExit("some rows were served by the same adapter")


if __name__ == "__main__":
    main()
