"""What a process needs in order to start an engine, and how it ends."""

import subprocess
import sys

from tests.support.tiny import make_adapter, tiny_model


def test_the_engine_runs_and_exits_without_ray_peft_or_pydantic(tmp_path):
    program = f"""
import sys
for name in ("ray", "peft", "pydantic", "llguidance"):
    sys.modules[name] = None
from raylora import LLM, LoRARequest
llm = LLM({tiny_model()!r})
request = LoRARequest("a", 1, {make_adapter(tiny_model(), tmp_path)!r})
print(llm.generate("Hello", lora_request=request)[0].lora_digest)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, len(result.stdout.strip())) == (0, 64), result.stderr


def test_import_needs_neither_ray_nor_torch_and_exit_is_clean_mid_batch():
    script = """
import asyncio, sys, threading, time
from raylora.stage.stage import LoRAEngineStage
assert not {"ray", "torch"} & set(sys.modules)
stage = LoRAEngineStage(sys.argv[1], sampling_params={"max_tokens": 500, "ignore_eos": True})
async def call():
    await asyncio.gather(stage({"prompt": ["a"] * 2000}), return_exceptions=True)
threading.Thread(target=asyncio.run, args=(call(),), daemon=True).start()
while not stage.stats().steps:
    time.sleep(0.01)
assert "ray" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
