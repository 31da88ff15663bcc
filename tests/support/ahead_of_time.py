"""Compiles recorded kernel launches for a GPU that is not there, as Triton's own launcher would."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from raylora.kernels.triton.launch import COMPILER_OPTIONS


class Variants:
    """A stand-in for `TritonKernels.launch` that keeps one launch of each distinct compilation."""

    def __init__(self):
        self.launches = {}
        self._backend = make_backend(GPUTarget("cuda", 90, 32))
        self._binders = {}

    def __call__(self, kernel, grid, *args, **named):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        name = kernel.fn.__name__
        if name not in self._binders:
            self._binders[name] = _binder(kernel, self._backend)
        _, specialization, options = self._binders[name](*args, **named)
        self.launches.setdefault((name, str(specialization), str(options)), (kernel, args, named))


@dataclass(frozen=True)
class Compiled:
    ttgir: str
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


def compile_launch(kernel, args, named, capability) -> Compiled:
    target = GPUTarget("cuda", capability, 32)
    backend, named = make_backend(target), named | COMPILER_OPTIONS
    bound, specialization, options = _binder(kernel, backend)(*args, **named)
    options, signature, constants, attributes = kernel._pack_args(
        backend, named, bound, specialization, options
    )
    source = ASTSource(kernel, signature, constants, attributes)
    binary = triton.compile(source, target=target, options=options.__dict__)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    spilled = usage["STACK"] + usage["LOCAL"]
    return Compiled(
        binary.asm["ttgir"], binary.asm["ptx"], binary.metadata.shared, usage["REG"], spilled
    )


def _binder(kernel, backend):
    return create_function_from_signature(kernel.signature, kernel.params, backend)
