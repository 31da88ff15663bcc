"""Loads `raylora serve` with many clients, and compares it with `LLM` on the same requests.

    python -m benchmarks.server [--rounds 3] [--json results.json]

Each client sends its next request when its last has ended. Some leave after two tokens, and some
requests are bad. Exits 1 on a wrong answer, or if the server holds on to anything afterwards.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

from benchmarks.workloads import GENERATOR, Workload
from raylora import LLM, LoRARequest, SamplingParams
from raylora.local_only import keep_local
from raylora.reference import Reference

# Of every 16 requests, one is left and one follows a bad one.
_CYCLE, _TOKENS_BEFORE_LEAVING = 16, 2
_BAD = (({"model": "nobody"}, 404), ({"temperature": -1}, 400), ({"prompt": [10**7]}, 400))
_IN_USE = ("raylora:pending_requests", "raylora:adapter_leases", "vllm:kv_cache_usage_perc")
_TIE = 1e-3


class Asked(NamedTuple):
    adapter: str
    token_ids: list[int]
    new_tokens: int
    leaves: bool


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--adapters", type=int, default=32)
    parser.add_argument("--requests", type=int, default=384, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--whole", action="store_true", help="stream only those that are left")
    parser.add_argument("--json", type=Path, help="also write the results here")
    return parser.parse_args()


def draw(names, count, seed):
    """Rounds have the same lengths and adapters, and new tokens: no cache can carry over."""
    shape, content = np.random.default_rng(0), np.random.default_rng([1, seed])
    return [
        Asked(
            names[number] if number < len(names) else str(shape.choice(names)),
            content.integers(1000, 30000, shape.integers(16, 129)).tolist(),
            _TOKENS_BEFORE_LEAVING
            if (leaves := number % _CYCLE == 5)
            else int(shape.integers(8, 65)),
            leaves,
        )
        for number in range(count)
    ]


def offline(llm, root, requests):
    """A request that a client leaves has only the tokens that the client read."""
    outputs = llm.generate(
        [each.token_ids for each in requests],
        [SamplingParams(temperature=0, max_tokens=r.new_tokens, ignore_eos=True) for r in requests],
        [LoRARequest(each.adapter, 1, str(root / each.adapter)) for each in requests],
        use_tqdm=False,
    )
    return [(output.lora_digest, output.outputs[0].token_ids) for output in outputs]


async def online(url, requests, clients, streams):
    answers, unsent = [None] * len(requests), iter(enumerate(requests))

    async def client(session):
        for number, asked in unsent:
            body = {"model": asked.adapter, "prompt": asked.token_ids, "temperature": 0}
            body |= {"max_tokens": 2000 if asked.leaves else asked.new_tokens, "ignore_eos": True}
            body |= {"stream": streams or asked.leaves, "return_token_ids": True}
            if number % _CYCLE == 11:
                fault, status = _BAD[number % len(_BAD)]
                async with session.post("/v1/completions", json=body | fault) as refusal:
                    if refusal.status != status or "error" not in await refusal.json():
                        raise SystemExit(f"{fault} got {refusal.status}, not {status}")
            async with session.post("/v1/completions", json=body, raise_for_status=True) as answer:
                answers[number] = await read(answer, asked)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return answers


async def read(answer, asked):
    digest, tokens = None, []
    async for line in answer.content:
        if (data := line.removeprefix(b"data: ")).startswith(b"{"):
            chunk = json.loads(data)
            digest = chunk["lora_digest"]
            tokens += chunk["choices"][0]["token_ids"]
        if asked.leaves and len(tokens) >= asked.new_tokens:
            answer.close()
            return digest, tokens[: asked.new_tokens]
    return digest, tokens


def count_wrong(root, requests, answers, expected):
    """PEFT judges the first answer, and any that differs: a near tie may fall either way."""
    wrong = 0
    for number, (asked, answer, known) in enumerate(zip(requests, answers, expected, strict=True)):
        if answer[0] != known[0] or len(answer[1]) != asked.new_tokens:
            wrong += 1
        elif answer != known or number == 0:
            peft, tokens = Reference(GENERATOR, str(root / asked.adapter), "generate"), answer[1]
            table = peft.logprobs(asked.token_ids + tokens[:-1])[-len(tokens) :]
            wrong += bool((table.amax(1) - table[range(len(tokens)), tokens]).max() > _TIE)
    return wrong


async def held(url, process):
    """What the idle server has."""
    await asyncio.sleep(0.5)
    async with aiohttp.ClientSession(url) as session, session.get("/metrics") as answer:
        text = await answer.text()
    in_use = sum(float(re.search(rf"^{name}\S* (\S+)", text, re.M)[1]) for name in _IN_USE)
    sockets = [each for each in process.net_connections() if each.status != "LISTEN"]
    rss = process.memory_info().rss / 2**20
    return {"in_use": in_use, "sockets": max(len(sockets) - 1, 0), "rss_mib": round(rss)}


@contextmanager
def server(root):
    command = [sys.executable, "-m", "raylora", "serve", GENERATOR, "--adapters", str(root)]
    command += ["--port", "0", "--device", "cpu"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            urls = (re.search(r" at (http\S+)", line) for line in process.stderr)
            yield next(filter(None, urls))[1], psutil.Process(process.pid)
        finally:
            process.terminate()


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def main():
    args = arguments()
    keep_local()
    workload, rounds = Workload("server", GENERATOR, "generate", (16,) * args.adapters), []
    with tempfile.TemporaryDirectory() as folder:
        workload.write_adapters(Path(folder))
        paths = [Path(workload.adapter_path(Path(folder), n)) for n in range(args.adapters)]
        root, names = paths[0].parent, [path.name for path in paths]
        with server(root) as (url, process), LLM(GENERATOR, device="cpu") as llm:

            def served(requests):
                return asyncio.run(online(url, requests, args.clients, not args.whole))

            served(warm_up := draw(names, args.clients, 0))
            offline(llm, root, warm_up)
            for seed in range(1, args.rounds + 1):
                requests = draw(names, args.requests, seed)
                tokens = sum(each.new_tokens for each in requests)
                expected, offline_seconds = timed(offline, llm, root, requests)
                answers, server_seconds = timed(served, requests)
                rounds.append(
                    {
                        "offline": round(tokens / offline_seconds, 1),
                        "server": round(tokens / server_seconds, 1),
                        "share": round(offline_seconds / server_seconds, 3),
                        "wrong": count_wrong(root, requests, answers, expected),
                        **asyncio.run(held(url, process)),
                    }
                )
                print(*(f"{name} {value}" for name, value in rounds[-1].items()), sep=", ")
    print(f"the server keeps {median(each['share'] for each in rounds):.0%} of the offline rate")
    if args.json:
        args.json.write_text(json.dumps({"format": 1, "rounds": rounds}, indent=2))
    if any(each["wrong"] or each["in_use"] or each["sockets"] for each in rounds):
        raise SystemExit("an answer was wrong, or the idle server holds something")


if __name__ == "__main__":
    main()
