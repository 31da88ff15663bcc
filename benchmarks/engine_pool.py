"""Memory and time over many updates of one `EnginePool`: `python -m benchmarks.engine_pool`.

Each update changes every weight of the demo's Alice, loads it, and generates one token from it.
"""

import argparse
import time
from statistics import median

import psutil
import ray
import torch
from peft import PeftConfig, load_peft_weights
from ray._private import internal_api

from raylora import EnginePool, local_ray
from raylora.demo import ADAPTERS, MODEL
from raylora.local_only import keep_local

_MIB = 1 << 20


def memory() -> str:
    driver = psutil.Process()
    (actor,) = (each for each in driver.children(recursive=True) if "PoolActor" in each.name())
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    stats = internal_api.get_memory_info_reply(state).store_stats
    sizes = actor.memory_info().rss, driver.memory_info().rss, stats.object_store_bytes_used
    return "".join(f"{size / _MIB:14.1f}" for size in sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    updates = parser.parse_args().updates
    keep_local()
    folder = str(ADAPTERS / "alice")
    weights, config = load_peft_weights(folder), PeftConfig.from_pretrained(folder)
    digests, loads, calls = set(), [], []
    with local_ray():
        started = time.perf_counter()
        with EnginePool(MODEL, sampling_params={"max_tokens": 1}) as pool:
            print(f"start: {time.perf_counter() - started:.1f} s")
            print("update     actor MiB    driver MiB     store MiB")
            ds = ray.data.from_items([{"model": "alice", "prompt": "Hi"}])
            for update in range(1, updates + 1):
                weights = {name: at + 1e-4 * torch.randn(at.shape) for name, at in weights.items()}
                started = time.perf_counter()
                pool.load_adapter("alice", weights, config)
                loaded = time.perf_counter()
                (row,) = pool.infer(ds).take_all()
                loads.append(loaded - started)
                calls.append(time.perf_counter() - loaded)
                digests.add(row["lora_digest"])
                if update == 10 or update % max(1, updates // 5) == 0:
                    print(f"{update:6}{memory()}", flush=True)
    print(f"{len(digests)} digests; median seconds: ", end="")
    print(f"load_adapter {median(loads):.3f}, infer {median(calls):.3f}")


if __name__ == "__main__":
    main()
