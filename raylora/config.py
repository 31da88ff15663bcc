"""The engine's settings, checked without touching a model or a device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from raylora.errors import ConfigError, unknown_name
from raylora.tasks import TASKS, Task

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CHOICES = {
    "task_type": tuple(TASKS),
    "dtype": ("auto", "float32", "float16", "bfloat16"),
    "kernel_backend": ("auto", "cpu", "triton"),
}
_COUNTS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_queued_requests",
    "block_size",
    "num_gpu_blocks_override",
    "max_loras",
    "max_cpu_loras",
    "max_lora_rank",
    "lora_device_bytes",
    "lora_host_bytes",
    "lora_disk_bytes",
    "num_scheduler_steps",
    "num_threads",
)
_SWITCHES = (
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enable_lora",
    "enforce_eager",
    "trust_remote_code",
)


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

    @classmethod
    def from_kwargs(
        cls, model: str | os.PathLike[str], task_type: str, engine_kwargs: Mapping[str, Any]
    ) -> "EngineConfig":
        known = {field.name for field in fields(cls)} - {"model", "task_type"}
        for name in engine_kwargs:
            if name not in known:
                raise ConfigError(unknown_name("engine argument", name, known))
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

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ConfigError(unknown_name(name, getattr(self, name), choices))
        if self.device.partition(":")[0] not in ("auto", "cpu", "cuda"):
            raise ConfigError(unknown_name("device", self.device, ("auto", "cpu", "cuda")))
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"{name} must be a whole number above 0, not {value!r}")
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.seed is not None and type(self.seed) is not int:
            raise ConfigError(f"seed must be a whole number, not {self.seed!r}")
        share = self.gpu_memory_utilization
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ConfigError(f"gpu_memory_utilization must be in (0, 1], not {share!r}")
        if self.block_size is not None and self.block_size & (self.block_size - 1):
            raise ConfigError(f"block_size must be a power of two, not {self.block_size}")
        if not self.enable_lora:
            raise ConfigError(
                "enable_lora=False cannot be honoured: LoRA is always on, and rows that name "
                "no adapter get the base model"
            )
