"""The real actor with a fault added. Apart from the tests, so that a worker imports little."""

import asyncio
import logging
import os
import signal
import time
from pathlib import Path

import pyarrow as pa
import ray

from raylora.pipeline.actor import LoRAEngineActor
from raylora.pipeline.pool.actor import PoolActor

FAULTY_ID = 21


def _first_meeting(batch):
    """True once in a job: the first time that any actor meets the faulty row."""
    if FAULTY_ID not in batch["id"].to_pylist():
        return False
    try:
        Path(os.environ["FAULT_MARKER"]).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Tagging(LoRAEngineActor):
    """Adds which process and node computed each row, and with how many threads."""

    async def __call__(self, batch):
        table = await super().__call__(batch)
        tags = {
            "pid": os.getpid(),
            "node": ray.get_runtime_context().get_node_id(),
            "threads": self._engine._engine.config.num_threads,
            "refresh_seconds": self._engine._engine.config.adapter_refresh_seconds,
        }
        for name, value in tags.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
        return table


class Complaining(Tagging):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        logging.getLogger("raylora").error("a check failed: 100% [red]")
        logging.getLogger("raylora").info("a detail")


class HeldUntilTwo(Tagging):
    """Finishes no batch until a second actor has one, or for two minutes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._patient_until = time.monotonic() + 120

    async def __call__(self, batch):
        folder = Path(os.environ["FAULT_MARKER"])
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2 and time.monotonic() < self._patient_until:
            await asyncio.sleep(0.1)
        return await super().__call__(batch)


class KilledOnce(Tagging):
    async def __call__(self, batch):
        table = await super().__call__(batch)
        if _first_meeting(batch):
            os.kill(os.getpid(), signal.SIGKILL)
        return table


class StuckOnce(Tagging):
    """Holds one batch until its node is taken away."""

    async def __call__(self, batch):
        if _first_meeting(batch):
            await asyncio.sleep(3600)
        return await super().__call__(batch)


class AlwaysKilled(LoRAEngineActor):
    async def _compute(self, batch, rows):
        if FAULTY_ID in batch.cells("id"):
            os.kill(os.getpid(), signal.SIGKILL)
        await super()._compute(batch, rows)


class BrokenDevice(LoRAEngineActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        break_the_device()


class ObedientInAPool(PoolActor):
    """Adds the process's id to each row, and has the fault that a batch's `fault` column names."""

    async def run(self, call, manifest, batch):
        table = await super().run(call, manifest, batch)
        return table.append_column("pid", pa.repeat(os.getpid(), len(table)))

    async def _compute(self, batch, rows):
        if f"kill {os.getpid()}" in batch.cells("fault"):
            os.kill(os.getpid(), signal.SIGKILL)
        if "device" in batch.cells("fault"):
            break_the_device()
        await super()._compute(batch, rows)

    def versions_held(self):
        return len(self._engine._engine.live._in_use)


def break_the_device():
    """Makes every forward pass in this process raise. Returns a handle with `remove()`."""
    import torch

    def fail(module, inputs):
        raise RuntimeError("the device fell off the bus")

    return torch.nn.modules.module.register_module_forward_pre_hook(fail)
