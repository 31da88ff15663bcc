"""Holds a real engine's steps up, makes them fail, and waits for what its threads do."""

import threading
import time
from contextlib import contextmanager

import torch

from raylora.model.blocks import PreNormBlock


async def final(iterator):
    outputs = [output async for output in iterator]
    assert outputs[-1].finished
    return outputs[-1]


@contextmanager
def failing_inside_steps(error, above_tokens=0):
    """Raises in the middle of a real forward pass, after the first layer has written its KV."""

    def hook(module, inputs, output):
        if isinstance(module, PreNormBlock) and inputs[0].shape[1] > above_tokens:
            raise error

    with torch.nn.modules.module.register_module_forward_hook(hook):
        yield


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never came true")


@contextmanager
def one_step_for_each_release():
    allowed, stopped = threading.Semaphore(0), threading.Event()

    def wait(module, _):
        if type(module).__name__ == "LlamaModel" and not stopped.is_set():
            allowed.acquire(timeout=60)

    with torch.nn.modules.module.register_module_forward_pre_hook(wait):
        try:
            yield allowed.release
        finally:
            stopped.set()
            allowed.release()
