"""An adapter's weights file as finite, floating-point tensors. Nothing in it is ever run."""

import io
import math
import zipfile

import safetensors.torch
import torch

from raylora.adapters.files import check_copied
from raylora.errors import AdapterError, some_of

MAX_HEADER_BYTES = 16 << 20

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
GATHER = "with DeepSpeed ZeRO-3 or FSDP, gather the weights before saving"
_COPY_AGAIN = "save or copy the adapter again"


def read_tensors(name: str, data: bytes) -> dict[str, torch.Tensor]:
    check_copied(name, data)
    tensors = (_read_safetensors if name.endswith(".safetensors") else _read_pickle)(name, data)
    if not tensors:
        raise AdapterError(f"{name} is empty: it holds no tensors; {GATHER}")
    for key, tensor in tensors.items():
        if tensor.dtype not in _FLOATS:
            raise AdapterError(
                f"{key:.200} is stored as {tensor.dtype}; save the adapter in float32, float16 "
                "or bfloat16"
            )
        if tensor.is_meta or tensor.numel() == 0:
            raise AdapterError(f"{key:.200} holds no values; {GATHER}")
        # Strides of zero let a few bytes claim any size.
        if tensor.layout != torch.strided or tensor.nbytes > len(data):
            raise AdapterError(f"{key:.200} is not a dense tensor; {_COPY_AGAIN}")
    if broken := [key for key, tensor in tensors.items() if not is_finite(tensor)]:
        raise AdapterError(
            f"NaN or infinite values in {some_of(broken)}; training diverged, so use an earlier "
            "checkpoint"
        )
    return tensors


def is_finite(tensor: torch.Tensor) -> bool:
    # One pass and no temporary, unlike isfinite().all(). A NaN comes out as both extremes.
    return tensor.numel() == 0 or all(math.isfinite(end) for end in torch.aminmax(tensor))


def _read_safetensors(name: str, data: bytes) -> dict[str, torch.Tensor]:
    if int.from_bytes(data[:8], "little") > MAX_HEADER_BYTES:
        raise AdapterError(
            f"{name} is not a safetensors file with a header under {MAX_HEADER_BYTES >> 20} MiB; "
            f"{_COPY_AGAIN}"
        )
    try:
        # The library gives them in no fixed order, and a message names the first fault.
        return dict(sorted(safetensors.torch.load(data).items()))
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a type that torch lacks.
        raise AdapterError(
            f"{name} is cut short or damaged ({error!s:.200}); {_COPY_AGAIN}"
        ) from error


def _read_pickle(name: str, data: bytes) -> dict[str, torch.Tensor]:
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            # torch.save does not compress, so a file that unpacks to far more is not its work.
            members = zipfile.ZipFile(io.BytesIO(data)).infolist()
            if sum(member.file_size for member in members) > 2 * len(data):
                raise ValueError("a compressed archive")
        tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise AdapterError(
            f"{name} is cut short, damaged, or holds more than plain tensors, and code in it is "
            f"never run ({type(error).__name__}); save the adapter again as safetensors"
        ) from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(tensor, torch.Tensor) for key, tensor in tensors.items()
    ):
        raise AdapterError(f"{name} is not a map from names to tensors; {_COPY_AGAIN}")
    return {key: tensor.detach() for key, tensor in tensors.items()}
