"""The engine's settings, checked without touching a model or a device."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from raylora import values
from raylora.errors import ConfigError
from raylora.tasks import TASKS, Task
from raylora.vllm_arguments import INT8, QUANTIZATIONS, own_arguments, refusal

# The `adapter_refresh_seconds` of a job: `infer`, the plugin and `raylora run`.
JOB_REFRESH_SECONDS = 300.0
_MAX_IMAGES = 100
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")


@dataclass(frozen=True)
class EngineConfig:
    """A count left as None is sized from the model and the device at start-up."""

    model: str
    task_type: str = "generate"
    device: str = "auto"
    dtype: str = "auto"
    kernel_backend: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_queued_requests: int | None = None
    # The share of the device's memory (on CPU, of the machine's or container's) to stay within.
    gpu_memory_utilization: float | None = None
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    max_loras: int | None = None
    max_cpu_loras: int | None = None
    max_lora_rank: int | None = None
    lora_device_bytes: int | None = None
    lora_host_bytes: int | None = None
    lora_disk_bytes: int | None = None
    lora_cache_dir: str | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    num_scheduler_steps: int | None = None
    num_threads: int | None = None
    enable_lora: bool = True
    enforce_eager: bool = False
    seed: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    # How long a check of a remote adapter is trusted. At 0, every request checks.
    adapter_refresh_seconds: float = 0.0
    # "bitsandbytes" rounds a plain checkpoint as QLoRA did, and "int8" for faster CPU matmuls.
    # A quantized checkpoint needs no setting.
    quantization: str | None = None
    # "fcfs" starts requests in the order of their arrival. Otherwise they are grouped by adapter.
    scheduling_policy: str | None = None
    # What `logprobs` reports of a generated token. Prompt logprobs and likelihoods are always raw.
    logprobs_mode: str = "raw_logprobs"
    # Whether a row's results are the same, bit for bit, whatever runs beside it or before it.
    batch_invariant: bool = False
    # The processes that the model is divided among, each with a GPU or with `num_threads` cores.
    tensor_parallel_size: int = 1
    # With neither of these two, a row can name no file or URL.
    allowed_local_media_path: str | None = None
    allowed_media_domains: list[str] | None = None
    # {"image": n}
    limit_mm_per_prompt: dict[str, Any] | None = None
    # The image processor's settings, over those that the model and its adapters saved.
    mm_processor_kwargs: dict[str, Any] | None = None
    # For encoded images that no row is using.
    mm_processor_cache_gb: float = 1.0
    language_model_only: bool = False

    @classmethod
    def from_kwargs(
        cls, model: str | os.PathLike[str], task_type: str, engine_kwargs: Mapping[str, Any]
    ) -> "EngineConfig":
        known = {field.name for field in fields(cls)} - {"model", "task_type"}
        engine_kwargs = own_arguments(engine_kwargs, task_type, known)
        if not isinstance(model, str | os.PathLike) or not model:
            raise ConfigError(f"model must be a Hub id, a folder or a URI, not {model!r}")
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {**engine_kwargs, "model": model, "task_type": task_type}.items()
            if value is not None
        }
        dtype = str(given.pop("dtype", "auto")).removeprefix("torch.")
        device = str(given.pop("device", "auto"))
        return cls(dtype=_DTYPE_ALIASES.get(dtype, dtype), device=device, **given)

    @property
    def task(self) -> Task:
        return TASKS[self.task_type]

    @property
    def max_images(self) -> int:
        """In one prompt."""
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get("image", _MAX_IMAGES)

    def __post_init__(self) -> None:
        if self.dtype == INT8:
            raise ConfigError("int8 is no dtype; leave that unset, and set quantization to 'int8'")
        with values.as_settings():
            values.check_fields(self, _CHECKS)
        if self.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
            raise ConfigError(f"unknown device {self.device!r}; known: auto, cpu, cuda")
        if self.block_size is not None and self.block_size & (self.block_size - 1):
            raise ConfigError(f"block_size must be a power of two, not {self.block_size}")
        if self.quantization not in (None, INT8, *QUANTIZATIONS):
            raise refusal(
                f"quantization={values.shown(self.quantization)}",
                f"the formats that load are {', '.join(QUANTIZATIONS)}; leave it unset, and use "
                "the unquantized checkpoint or one that loads. On a plain checkpoint, set it to "
                "'bitsandbytes' for QLoRA's NF4, or to 'int8' for faster matmuls on a CPU",
            )
        if not self.enable_lora:
            raise ConfigError(
                "enable_lora=False cannot be honoured: LoRA is always on, and rows that name "
                "no adapter get the base model"
            )


def _as_limits(name: str, given: Any) -> dict[str, int]:
    """vLLM also takes {"count": n}, beside sizes that only its memory profiling reads."""
    limits = values.as_options(name, given, ("image", "video", "audio"))
    counts = {kind: n.get("count") if isinstance(n, Mapping) else n for kind, n in limits.items()}
    return {kind: values.as_whole(f"{name}[{kind!r}]", n, low=0) for kind, n in counts.items()}


def _as_hosts(name: str, given: Any) -> list[str]:
    hosts = [values.as_text(name, host) for host in values.as_list(name, given)]
    for host in hosts:
        if "/" in host or "*" in host:
            raise ConfigError(f"{name} takes whole host names, as in 'example.com', not {host!r}")
    return hosts


_CHECKS: dict[str, values.Check] = {
    **{field.name: values.as_count for field in fields(EngineConfig) if field.type == int | None},
    **{field.name: values.as_switch for field in fields(EngineConfig) if field.type is bool},
    "tensor_parallel_size": values.as_count,
    "task_type": partial(values.as_choice, choices=TASKS),
    "dtype": partial(values.as_choice, choices=("auto", "float32", "float16", "bfloat16")),
    "kernel_backend": partial(values.as_choice, choices=("auto", "cpu", "triton")),
    "logprobs_mode": partial(values.as_choice, choices=LOGPROBS_MODES),
    "scheduling_policy": partial(values.as_choice, choices=("fcfs", "priority")),
    "gpu_memory_utilization": partial(values.as_real, low=0, high=1, above=True),
    "adapter_refresh_seconds": partial(values.as_real, low=0, high=math.inf),
    "seed": partial(values.as_whole, low=-math.inf),
    "allowed_local_media_path": lambda name, path: values.as_text(name, path) or None,
    "allowed_media_domains": _as_hosts,
    "limit_mm_per_prompt": _as_limits,
    "mm_processor_kwargs": values.as_dict,
    "mm_processor_cache_gb": partial(values.as_real, low=0, high=math.inf),
}
