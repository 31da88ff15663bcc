"""The device that an engine runs on: which one, in what type, and how much memory it has."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from raylora.config import EngineConfig
from raylora.engine.execution.graphs import graph_tokens
from raylora.engine.parallel.backends import is_built
from raylora.engine.plan import SAMPLING_ROW, SamplingPlan
from raylora.engine.sampling.sampler import sample
from raylora.engine.sizing import SMALLER_MODEL, Card, Host, Sizes
from raylora.errors import ConfigError
from raylora.host import gpus_on_node, host_budget, trim_allocator, usable_cpus
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import BASE_SLOT
from raylora.model.description import ModelDescription
from raylora.model.heads.lm import LMHead
from raylora.model.packed import PackedModel
from raylora.model.step import Spans
from raylora.vllm_arguments import refusal, sizes_up_to


def choose_device(config: EngineConfig) -> torch.device:
    name = config.device
    if name == "auto":
        name = "cuda" if config.kernel_backend != "cpu" and torch.cuda.is_available() else "cpu"
    if name.startswith("cpu"):
        return torch.device("cpu")
    index = name.partition(":")[2] or "0"
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise ConfigError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index))


def check_devices(config: EngineConfig) -> None:
    """Ranks take the GPUs from `device` on. On a CPU they may outnumber the cores."""
    if (size := config.tensor_parallel_size) == 1:
        return
    first, setting = choose_device(config), f"tensor_parallel_size={size}"
    if first.type == "cuda" and size > (most := torch.cuda.device_count() - first.index):
        raise refusal(setting, f"torch sees {most} GPU(s) from {first} on, so {sizes_up_to(most)}")
    if not is_built(first):
        backend = "NCCL" if first.type == "cuda" else "gloo"
        raise refusal(setting, f"this torch has no {backend}, so {sizes_up_to(1)}")


def choose_dtype(
    config: EngineConfig, model: ModelDescription, device: torch.device
) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    stored = model.config.dtype
    if stored == torch.float16 or torch.cuda.get_device_capability(device)[0] < 8:
        return torch.float16
    # A decoder's activations may need bfloat16's range. An encoder gains more from float16's bits.
    return torch.bfloat16 if stored == torch.bfloat16 or model.family.decoder else torch.float16


def choose_threads(config: EngineConfig) -> int:
    """Each rank's."""
    cores = min(torch.get_num_threads(), usable_cpus())
    return config.num_threads or max(1, cores // config.tensor_parallel_size)


def measure_host(config: EngineConfig) -> Host:
    cores = choose_threads(config) * config.tensor_parallel_size
    return Host(host_budget(1.0), min(1.0, cores / usable_cpus()), gpus_on_node())


def measure_card(model: PackedModel) -> Card | None:
    """The worst of the ranks' cards, or None on CPU. Trial steps need a bank and one KV block."""
    device = model.kernels.device
    if device.type != "cuda":
        return None
    own = free_bytes(device), torch.cuda.mem_get_info(device)[1], torch.cuda.memory_reserved(device)
    free, total, held = zip(*model.group.everyones(own), strict=True)
    return Card(min(total), min(free), max(held), partial(_step_bytes, model))


def free_bytes(device: torch.device) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def give_back_memory() -> None:
    """What has been freed goes from the allocators to the system, for any process to take."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_allocator()


def check_room_for_steps(model: PackedModel, sizes: Sizes) -> None:
    """On a GPU, raises OutOfMemoryError now if the largest step would."""
    if (device := model.kernels.device).type == "cuda":
        with torch.cuda.device(device):
            run_full_step(model, sizes.max_num_batched_tokens, sizes.max_num_seqs)


@contextmanager
def refusing_what_does_not_fit(model: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{model} does not fit on the GPU; {SMALLER_MODEL} ({error})") from None


@torch.inference_mode()
def run_full_step(model: PackedModel, tokens: int, seats: int) -> None:
    """The largest step of these limits, with the costliest sampling."""
    spans = _full_spans(model, tokens, seats)
    hidden = model.forward(spans)
    if not model.layout.task.generates:
        hidden.float()  # As pooling does.
        return
    params = np.zeros(seats, SAMPLING_ROW)
    params["temperature"], params["top_p"], params["logprobs"] = 1.0, 0.9, 1
    plan = SamplingPlan(np.arange(seats), params, np.zeros(seats, np.int64))
    with torch_ops(model.kernels):
        logits = LMHead(model).logits(hidden[:seats], model.runs(spans.slots))
        sample(logits, plan, model.kernels.draw).read()


def _full_spans(model: PackedModel, tokens: int, seats: int) -> Spans:
    """All their KV goes to block 0."""
    length = min(-(-tokens // seats), model.description.max_positions)
    spans = Spans.alike([BASE_SLOT] * seats, [0] * length, 0, paged=False)
    if model.layout.task.generates:
        return replace(spans, block_tables=np.zeros((seats, length), np.int32))
    return spans


def _step_bytes(model: PackedModel, tokens: int, seats: int) -> int:
    """An eager step's peak, and that of the largest graph, whose memory is its own."""
    replayed = graph_tokens(model, tokens)
    spans = _full_spans(model, replayed, min(seats, replayed))
    buffers = 2 * replayed * model.description.config.hidden_size * model.kernels.dtype.itemsize
    steps = partial(run_full_step, model, tokens, seats), partial(model.forward, spans)
    return buffers + max(model.group.everyones(sum(_peak_bytes(step, model) for step in steps)))


@torch.inference_mode()
def _peak_bytes(step: Callable[[], object], model: PackedModel) -> int:
    """As the allocator reserves it, so that its fragments count too."""
    device = model.kernels.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        with torch.cuda.device(device), model.group.together():
            step()
        peak = torch.cuda.max_memory_reserved(device) - before
    except torch.OutOfMemoryError:
        peak = torch.cuda.mem_get_info(device)[1]
    torch.cuda.empty_cache()
    return peak
