"""Loads a 4-bit checkpoint, and prints its peak memory against the dequantized model's size.

    python -m benchmarks.quantized [--model ID] [--dtype float32] [--json results.json]

The model is quantized to NF4 and saved first. A fresh process then starts an engine on a model of
almost no weights, whose resident memory is the idle engine's, and then one on the checkpoint. The
peak is the kernel's high-water mark, mapped files included, so this needs Linux. Exits 1 if the
target is missed.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.workloads import GENERATOR
from raylora import LLM, SamplingParams
from raylora.host import trim_allocator

MIB = 1 << 20
TARGET = 1.3
# The KV cache is kept small, so that memory shows the weights.
SETTINGS = {"device": "cpu", "max_model_len": 64, "num_gpu_blocks_override": 8}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=GENERATOR, help="a plain checkpoint")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def save_in_4bit(model, tokenizer, folder):
    """Returns its number of parameters."""
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=settings, device_map="cpu"
    )
    loaded.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return loaded.num_parameters()


def save_empty(vocab_size, folder, heads=1, dtype=torch.float32):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": heads}
    config = transformers.LlamaConfig(
        vocab_size=vocab_size, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)


def resident(field, pid="self"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) << 10


def measure(empty, checkpoint, dtype):
    """The idle engine's bytes, and the checkpoint's peak. One token touches every weight."""
    with LLM(empty, dtype=dtype, **SETTINGS) as llm:
        llm.generate(["Hello"], SamplingParams(max_tokens=1))
        trim_allocator()
        idle = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    with LLM(checkpoint, dtype=dtype, **SETTINGS) as llm:
        llm.generate(["Hello"], SamplingParams(max_tokens=1))
        return idle, resident("VmHWM")


def main():
    args = arguments()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as root:
        plain, empty, checkpoint = (f"{root}/{name}" for name in ("plain", "empty", "checkpoint"))
        save_empty(len(tokenizer), plain)
        save_in_4bit(plain, tokenizer, empty)
        parameters = save_in_4bit(args.model, tokenizer, checkpoint)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            idle, peak = process.submit(measure, empty, checkpoint, args.dtype).result()
    size = parameters * getattr(torch, args.dtype).itemsize
    ratio = (peak - idle) / size
    figures = {"dequantized_mib": size / MIB, "idle_mib": idle / MIB, "peak_mib": peak / MIB}
    print(f"{args.model} in NF4, dequantized to {args.dtype}: {size / MIB:,.0f} MiB")
    print(f"idle engine {idle / MIB:,.0f} MiB, peak {peak / MIB:,.0f} MiB")
    verdict = "met" if ratio <= TARGET else "missed"
    print(f"peak above idle: {ratio:.2f}x the model; the target of at most {TARGET}x is {verdict}")
    if args.json:
        results = {"format": 1, "model": args.model, "dtype": args.dtype, **figures, "ratio": ratio}
        args.json.write_text(json.dumps(results, indent=2))
    if ratio > TARGET:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
