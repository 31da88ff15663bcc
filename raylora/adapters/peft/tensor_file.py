"""An adapter's weights file as finite, floating-point tensors. Nothing in it is ever run."""

import io
import json
import math
import zipfile

import numpy as np
import torch

from raylora.errors import AdapterError, some_of

MAX_HEADER_BYTES = 16 << 20

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COPY_AGAIN = "save or copy the adapter again"


class _Borrowed:
    """Lends `bytes` to torch with no copy. torch has no read-only tensors, and would warn."""

    def __init__(self, data: bytes) -> None:
        self._owner = np.frombuffer(data, np.uint8)
        interface = self._owner.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def read_tensors(name: str, data: bytes) -> dict[str, torch.Tensor]:
    """The results may share memory with `data`, so they must not be written to."""
    if not data:
        raise AdapterError(f"{name} is empty (0 bytes); {_COPY_AGAIN}")
    if data.startswith(b"version https://git-lfs"):
        raise AdapterError(f"{name} is a Git LFS pointer, not the weights; run `git lfs pull`")
    read = _read_safetensors if name.endswith(".safetensors") else _read_pickle
    tensors, buffers = read(name, data)
    if not tensors:
        raise AdapterError(
            f"{name} is empty: it holds no tensors. With DeepSpeed ZeRO-3 or FSDP, gather the "
            "weights before saving"
        )
    if not all(map(is_finite, buffers)):
        broken = [key for key, tensor in tensors.items() if not is_finite(tensor)]
        raise AdapterError(
            f"NaN or infinite values in {some_of(broken)}; training diverged, so use an earlier "
            "checkpoint"
        )
    return tensors


def is_finite(tensor: torch.Tensor) -> bool:
    # One pass and no temporary, unlike isfinite().all(). A NaN comes out as both extremes.
    return tensor.numel() == 0 or all(math.isfinite(end) for end in torch.aminmax(tensor))


def _read_safetensors(name: str, data: bytes) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
    """The tensors, and the fewest buffers that cover them.

    The safetensors library copies every tensor out of `bytes` while it holds the GIL, which
    would stall the stepping thread for each adapter that is read.
    """
    start, entries = _read_header(name, data)
    runs: list[list[tuple[int, int, str, torch.dtype, list[int]]]] = []
    position = 0
    for entry in sorted(entries):
        begin, end, key, dtype, shape = entry
        if begin != position or end - begin != math.prod(shape) * dtype.itemsize:
            raise AdapterError(f"{name} is damaged at the tensor {key:.200}; {_COPY_AGAIN}")
        position = end
        if not runs or runs[-1][0][3] != dtype:
            runs.append([])
        runs[-1].append(entry)
    if start + position != len(data):
        fault = "is cut short (truncated)" if start + position > len(data) else "is damaged"
        raise AdapterError(
            f"{name} {fault}: it has {len(data):,} bytes where its header says "
            f"{start + position:,}; {_COPY_AGAIN}"
        )

    whole = np.asarray(_Borrowed(data))
    tensors, buffers = {}, []
    for run in runs:
        first, last, dtype = run[0][0], run[-1][1], run[0][3]
        stored = whole[start + first : start + last]
        if (start + first) % dtype.itemsize:  # Early writers did not align the data.
            stored = stored.copy()
        buffer = torch.from_numpy(stored).view(dtype)
        buffers.append(buffer)
        for begin, _, key, _, shape in run:
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            tensors[key] = buffer.as_strided(shape, strides, (begin - first) // dtype.itemsize)
    return tensors, buffers


def _read_header(
    name: str, data: bytes
) -> tuple[int, list[tuple[int, int, str, torch.dtype, list[int]]]]:
    """Where the data starts, and each tensor's (begin, end, key, dtype, shape)."""
    size = int.from_bytes(data[:8], "little")
    if len(data) > 8 and (data[8:9] != b"{" or size > MAX_HEADER_BYTES):
        raise AdapterError(
            f"{name} is not a safetensors file with a header under {MAX_HEADER_BYTES >> 20} MiB; "
            f"{_COPY_AGAIN}"
        )
    if len(data) <= 8 or 8 + size > len(data):
        raise AdapterError(f"{name} is cut short (truncated) inside its header; {_COPY_AGAIN}")
    entries = []
    try:
        header = json.loads(data[8 : 8 + size])
        header.pop("__metadata__", None)
        for key, entry in header.items():
            (begin, end), shape = entry["data_offsets"], list(entry["shape"])
            if len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 40 for n in shape):
                raise ValueError(f"bad shape for {key:.200}")
            if type(begin) is not int or type(end) is not int:
                raise ValueError(f"bad offsets for {key:.200}")
            if entry["dtype"] not in _FLOATS:
                raise _not_float(key, entry["dtype"])
            if 0 in shape:
                raise _no_values(key)
            entries.append((begin, end, key, _FLOATS[entry["dtype"]], shape))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise AdapterError(f"{name} has a damaged header ({error!r}); {_COPY_AGAIN}") from error
    return 8 + size, entries


def _read_pickle(name: str, data: bytes) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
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
    for key, tensor in tensors.items():
        if tensor.dtype not in _FLOATS.values():
            raise _not_float(key, tensor.dtype)
        if tensor.is_meta or tensor.numel() == 0:
            raise _no_values(key)
        # Strides of zero let a few bytes claim any size.
        if tensor.layout != torch.strided or tensor.nbytes > len(data):
            raise AdapterError(f"{key:.200} is not a dense tensor; {_COPY_AGAIN}")
    tensors = {key: tensor.detach() for key, tensor in tensors.items()}
    return tensors, list(tensors.values())


def _not_float(key: str, dtype: object) -> AdapterError:
    return AdapterError(
        f"{key:.200} is stored as {dtype!s:.20}; save the adapter in float32, float16 or bfloat16"
    )


def _no_values(key: str) -> AdapterError:
    return AdapterError(
        f"{key:.200} holds no values; with DeepSpeed ZeRO-3 or FSDP, gather the weights before "
        "saving"
    )
