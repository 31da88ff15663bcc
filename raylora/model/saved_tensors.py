"""A checkpoint's tensors, known from its files' headers and read one at a time."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    # As safetensors spells it.
    dtype: str
    # Gives a copy, so that no page of the file stays resident.
    read: Callable[[], torch.Tensor]
    # Maps the file anew. Only the pages that are touched are read, and they go with the view.
    view: Callable[[], torch.Tensor]


class SavedTensors:
    """Those of a folder's safetensors files. It is empty for weights in any other format."""

    def __init__(self, folder: str) -> None:
        self._paths = _shards(Path(folder))
        # Those that have not been taken.
        self.left: dict[str, SavedTensor] = {}
        for path in self._paths:
            file = safe_open(path, "pt", backend="pread")
            for name in file.offset_keys():
                header, read = file.get_slice(name), partial(file.get_tensor, name)
                shape, view = tuple(header.get_shape()), partial(_view, path, name)
                self.left[name] = SavedTensor(shape, header.get_dtype(), read, view)

    def stems(self, *suffixes: str) -> list[str]:
        """The names that end in one of these, without it."""
        found = (n.removesuffix(end) for n in self.left for end in suffixes if n.endswith(end))
        return list(dict.fromkeys(found))

    def take(
        self, name: str, dtypes: Iterable[str] = (), shape: Sequence[int] | None = None
    ) -> SavedTensor:
        """Raises ValueError unless it is there, with one of these types and with this shape."""
        if (tensor := self.left.pop(name, None)) is None:
            raise ValueError(f"{name} is missing")
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != tuple(shape):
            raise ValueError(f"{name} has the shape {tensor.shape}, not {tuple(shape)}")
        return tensor

    def float_type(self) -> torch.dtype | None:
        """If all that are left have the same. The config may name a narrower one."""
        floats = {t.dtype for t in self.left.values() if t.dtype.startswith(("F", "BF"))}
        return FLOAT_TYPES.get(floats.pop()) if len(floats) == 1 else None

    def mapped(self) -> dict[str, torch.Tensor]:
        """Those that are left, as views of their files."""
        tensors: dict[str, torch.Tensor] = {}
        for path in self._paths:
            with safe_open(path, "pt") as file:
                tensors |= {n: file.get_tensor(n) for n in file.offset_keys() if n in self.left}
        return tensors


def _view(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _shards(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else ()
    return [folder / name for name in sorted(set(names))]
