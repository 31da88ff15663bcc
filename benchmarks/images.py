"""Adapters over shared pictures: `python -m benchmarks.images [speed] [rows] [pictures]`.

speed     8 adapters of the language model, each over the same 16 pictures, against PEFT
rows      peak memory for those rows, and for ten questions about each picture
pictures  peak memory for 8 rows with a picture each, and for 80

Each contender has a process of its own, and is timed once it has loaded and warmed up.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from PIL import Image

from raylora import LLM, LoRARequest, SamplingParams
from raylora.audit.pictures import generated_picture
from raylora.local_only import keep_local

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CASES = ("speed", "rows", "pictures")
_RANK, _NEW_TOKENS = 16, 16
_QUESTION = "Describe this picture."
_LEAST_OVER_PEFT, _MOST_GROWTH = 4.0, 1.1
# The KV cache fills over a run too. It is kept small, so that what grows is the rows'.
_SMALL_KV = {"max_model_len": 256, "num_gpu_blocks_override": 256}

# A row's greedy tokens, and their logprobs.
Answer = tuple[list[int], list[float]]


@dataclass(frozen=True)
class Setup:
    model: str
    folder: Path
    adapters: int
    pictures: int

    @property
    def one_tile(self) -> dict[str, Any]:
        side = transformers.AutoConfig.from_pretrained(self.model).vision_config.image_size
        return {"size": {"longest_edge": side}}

    def adapter(self, index: int) -> str:
        return str(self.folder / f"tenant_{index}")

    def draw(self, first: int, count: int) -> list[str]:
        paths = {seed: self.folder / f"{seed}.png" for seed in range(first, first + count)}
        for seed, path in paths.items():
            path.write_bytes(generated_picture(seed, (1024, 768)))
        return list(map(str, paths.values()))

    def base(self) -> Any:
        auto = transformers.AutoModelForImageTextToText
        return auto.from_pretrained(self.model, dtype=torch.float32)


def write_adapters(setup: Setup) -> None:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=r".*text_model.*_proj")
    model = get_peft_model(setup.base(), config)
    torch.manual_seed(0)
    for index in range(setup.adapters):
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.02)
        model.save_pretrained(setup.adapter(index), save_embedding_layers=False)


def _chat(question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]


def _start_raylora(setup: Setup, **settings: Any) -> Callable[..., list[Answer]]:
    settings |= {"allowed_local_media_path": str(setup.folder), "device": "cpu"}
    llm = LLM(setup.model, mm_processor_kwargs=setup.one_tile, **settings)

    def run(rows: list[tuple[int, str, str]], new_tokens: int) -> list[Answer]:
        """A row is an adapter, a picture and a question."""
        outputs = llm.generate(
            [{"messages": _chat(question), "images": [path]} for _, path, question in rows],
            SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0),
            [LoRARequest(str(index), index + 1, setup.adapter(index)) for index, _, _ in rows],
            use_tqdm=False,
        )
        steps = [zip(o.outputs[0].token_ids, o.outputs[0].logprobs, strict=True) for o in outputs]
        pairs = [[(token, top[token].logprob) for token, top in each] for each in steps]
        return [tuple(map(list, zip(*each, strict=True))) for each in pairs]

    run(list(product(range(setup.adapters), setup.draw(0, 1), [_QUESTION])), _NEW_TOKENS)
    return run


def time_raylora(setup: Setup) -> tuple[float, list[Answer]]:
    run, paths = _start_raylora(setup), setup.draw(1, setup.pictures)
    began = time.perf_counter()
    answers = run(list(product(range(setup.adapters), paths, [_QUESTION])), _NEW_TOKENS)
    return time.perf_counter() - began, answers


@torch.no_grad()
def time_peft(setup: Setup, shares_tower: bool) -> tuple[float, list[Answer]]:
    """Pixels made once; for each adapter, merged weights and one batch with no padding.

    With `shares_tower`, the pictures are also encoded once, which takes code for this family.
    """
    from peft import PeftModel

    processor = transformers.AutoProcessor.from_pretrained(setup.model, **setup.one_tile)
    text = processor.tokenizer.apply_chat_template(
        _chat(_QUESTION),
        chat_template=processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )
    base = setup.base()
    model = PeftModel.from_pretrained(base, setup.adapter(0), "tenant_0")
    for index in range(1, setup.adapters):
        model.load_adapter(setup.adapter(index), f"tenant_{index}")

    def run(adapters: int, paths: list[str]) -> list[Answer]:
        images = [[Image.open(path).convert("RGB")] for path in paths]
        inputs = processor(
            text=[text] * len(paths), images=images, add_special_tokens=False, return_tensors="pt"
        )
        if shares_tower:
            ids, pixels = inputs["input_ids"], inputs["pixel_values"]
            features = base.get_image_features(pixels, inputs["pixel_attention_mask"]).pooler_output
            places = (ids == base.config.image_token_id)[..., None]
            embedded = base.get_input_embeddings()(ids).masked_scatter(
                places, torch.cat([*features])
            )
            inputs = {"inputs_embeds": embedded, "attention_mask": inputs["attention_mask"]}
        answers: list[Answer] = []
        for index in range(adapters):
            model.set_adapter(f"tenant_{index}", inference_mode=True)
            model.merge_adapter()
            output = model.generate(
                **inputs,
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
                eos_token_id=None,
                output_logits=True,
                return_dict_in_generate=True,
            )
            model.unmerge_adapter()
            best = torch.stack(output.logits, 1).log_softmax(-1).max(-1)
            answers += zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return answers

    run(1, setup.draw(0, 1))
    paths = setup.draw(1, setup.pictures)
    began = time.perf_counter()
    answers = run(setup.adapters, paths)
    return time.perf_counter() - began, answers


def peak_memory(setup: Setup, case: str) -> dict[int, int]:
    """By the number of rows in one call. No call has a picture of an earlier one."""
    run, process, peaks = _start_raylora(setup, **_SMALL_KV), psutil.Process(), {}
    for times, first in ((1, 1), (10, 1 + setup.pictures)):
        if case == "rows":
            questions = [f"{number}. {_QUESTION}" for number in range(times)]
            paths = setup.draw(first, setup.pictures)
            rows = list(product(range(setup.adapters), paths, questions))
        else:
            paths = setup.draw(first, times * setup.pictures // 2)
            rows = [(at % setup.adapters, path, _QUESTION) for at, path in enumerate(paths)]
        # Sampled, since the process's own high-water mark may date from loading.
        with ThreadPoolExecutor(1) as thread:
            running, peak = thread.submit(run, rows, 2), process.memory_info().rss
            while not running.done():
                time.sleep(0.02)
                peak = max(peak, process.memory_info().rss)
        peaks[len(running.result())] = peak
    return peaks


def check_answers(ours: list[Answer], theirs: list[Answer]) -> int:
    """The number of rows with equal tokens. After a near tie, a row may go another way."""
    for row, ((tokens, logprobs), (expected, values)) in enumerate(zip(ours, theirs, strict=True)):
        for step in range(_NEW_TOKENS):
            if abs(logprobs[step] - values[step]) > 2e-3:
                raise SystemExit(f"row {row} has another logprob than PEFT's, at token {step}")
            if tokens[step] != expected[step]:
                break
    if len({round(sum(logprobs), 3) for _, logprobs in ours}) < 0.9 * len(ours):
        raise SystemExit("the rows' results hardly depend on their adapters and pictures")
    return sum(own[0] == other[0] for own, other in zip(ours, theirs, strict=True))


def speed(setup: Setup) -> None:
    seconds, ours = _apart(time_raylora, setup)
    print(f"  {'raylora':<28}{seconds:8.1f} s for {len(ours)} rows", flush=True)
    ratios = []
    for name, shares_tower in (("PEFT", False), ("PEFT, tower shared by hand", True)):
        taken, theirs = _apart(time_peft, setup, shares_tower)
        ratios.append(taken / seconds)
        same = f"the same tokens in {check_answers(ours, theirs)} rows"
        print(f"  {name:<28}{taken:8.1f} s, {ratios[-1]:.2f}x; {same}", flush=True)
    _verdict(ratios[0], f"at least {_LEAST_OVER_PEFT}", ratios[0] >= _LEAST_OVER_PEFT)


def memory(setup: Setup, case: str) -> None:
    peaks = _apart(peak_memory, setup, case)
    for rows, peak in peaks.items():
        print(f"  {rows:>6,} rows {peak / 2**20:8,.0f} MiB")
    few, many = peaks.values()
    _verdict(many / few, f"at most {_MOST_GROWTH}", many / few <= _MOST_GROWTH)


def _verdict(ratio: float, target: str, met: bool) -> None:
    print(f"  {ratio:.2f}x, {target}: {'met' if met else 'UNMET'}", flush=True)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    quiet = transformers.logging.disable_progress_bar
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quiet) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--model", default=MODEL, help="of the Idefics3 family")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--pictures", type=int, default=16)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}")
    keep_local()
    transformers.logging.disable_progress_bar()
    print(f"float32, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(options.model, Path(scratch), options.adapters, options.pictures)
        write_adapters(setup)
        for case in options.cases or CASES:
            print(case, flush=True)
            if case == "speed":
                speed(setup)
            else:
                memory(setup, case)


if __name__ == "__main__":
    main()
