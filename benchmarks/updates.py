"""Loads version after version of a live adapter, then sleeps and wakes, and prints the costs.

    python -m benchmarks.updates [--updates 500] [--sleeps 5]

Each version generates under its own weights. The trainer's model is in the same process, and its
memory is measured before the engine starts. Exits 1 if resident memory goes on growing.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time

import peft
import psutil
import torch
import transformers

from raylora import LLM, LoRARequest, SamplingParams
from raylora.host import trim_allocator

MIB = 1 << 20
RSS_NOISE_MIB = 16
PROMPT = "Tell me about yourself, about where you live, and about what you like to do at weekends."
ROLLOUT = SamplingParams(n=2, max_tokens=2, logprobs=0, seed=0, ignore_eos=True)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--sleeps", type=int, default=5)
    parser.add_argument("--rank", type=int, default=16)
    return parser.parse_args()


def rss_mib():
    return psutil.Process().memory_info().rss / MIB


def timed(call, *given):
    start = time.perf_counter()
    return call(*given), time.perf_counter() - start


def new_policy(model, rank):
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config)


@torch.no_grad()
def step(policy):
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            parameter.add_(torch.randn_like(parameter), alpha=1e-4)


def run_updates(llm, policy, count):
    """The last request, and the growth of resident memory after the first tenth."""
    seconds, digests, levels = [], set(), []
    print("| update | RSS, MiB | copies | host cache | slots |\n| --- | --- | --- | --- | --- |")
    for update in range(1, count + 1):
        step(policy)
        request, took = timed(llm.load_adapter, "policy", policy)
        seconds.append(took)
        digests.add(llm.generate(PROMPT, ROLLOUT, request, use_tqdm=False)[0].lora_digest)
        levels.append(rss_mib())
        if update in (1, count // 10, count // 2, count):
            stats = llm.stats()
            held = stats.live_adapter_bytes, stats.host_adapter_bytes, stats.device_adapter_bytes
            print(f"| {update} | {levels[-1]:.0f} |", *(f"{size / MIB:.1f} |" for size in held))
    assert len(digests) == count, "two versions ran on the same weights"
    print(f"load_adapter: {statistics.median(seconds) * 1e3:.0f} ms, the median")
    tenth = max(count // 10, 1)
    spans = (levels[start : start + tenth] for start in range(0, count, tenth))
    print("RSS in each tenth:", ", ".join(f"{min(span):.0f}-{max(span):.0f}" for span in spans))
    # The least of each, since the allocator at times holds one freed adapter more.
    return request, min(levels[-tenth:]) - min(levels[tenth:][:tenth])


def compare_with_a_folder(llm, policy):
    """From the trainer's step to the first tokens, by each way."""

    def saved():
        policy.save_pretrained(folder, save_embedding_layers=False)
        return LoRARequest("policy", 1, folder)

    def first_tokens(update):
        return llm.generate(PROMPT, ROLLOUT, update(), use_tqdm=False)

    ways = {
        "the model": lambda: llm.load_adapter("policy", policy),
        "a state dict": lambda: llm.load_adapter("policy", policy.state_dict(), policy.peft_config),
        "a folder": saved,
        "no update": lambda: llm.reset_prefix_cache() and LoRARequest("policy", 1, folder),
    }
    seconds = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as folder:
        for name in [*ways] * 9:
            step(policy)
            seconds[name].append(timed(first_tokens, ways[name])[1])
    medians = (f"{name} {statistics.median(each) * 1e3:.0f} ms" for name, each in seconds.items())
    print("an update and its first tokens:", ", ".join(medians))


def run_sleeps(llm, request, count):
    def rollout():
        llm.reset_prefix_cache()
        return llm.generate(PROMPT, ROLLOUT, request, use_tqdm=False)[0].outputs

    before = rollout()
    print("| awake, MiB | asleep, MiB | sleep, s | wake_up, s |\n| --- | --- | --- | --- |")
    for _ in range(count):
        awake, (_, sleeping), asleep = rss_mib(), timed(llm.sleep), rss_mib()
        _, waking = timed(llm.wake_up)
        assert rollout() == before, "the results changed"
        print(f"| {awake:.0f} | {asleep:.0f} | {sleeping:.2f} | {waking:.2f} |")


def main():
    given = arguments()
    policy = new_policy(given.model, given.rank)
    gc.collect()
    trim_allocator()
    print(f"the trainer alone: {rss_mib():.0f} MiB")
    with LLM(given.model, device="cpu") as llm:
        request, growth = run_updates(llm, policy, given.updates)
        print(f"RSS grew by {growth:.1f} MiB from the second tenth of the updates to the last")
        run_sleeps(llm, request, given.sleeps)
        compare_with_a_folder(llm, policy)
    return int(growth > RSS_NOISE_MIB)


if __name__ == "__main__":
    sys.exit(main())
