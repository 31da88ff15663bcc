"""Proves that the tests can fail: `python -m tests.mutants` plants one fault at a time in a copy.

Each fault must make its tests fail on an assertion, and the same tests must pass without it.
"""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Mutant(NamedTuple):
    fault: str
    file: str
    old: str
    new: str
    tests: str = ""


def _dropped_when(condition):
    """The span runs on the base model, and the scheduler expects no other."""
    return (
        "raylora/engine/scheduling/generation.py",
        "        self._backlogged |=",
        "        prompts = running.num_prompt_tokens[seats]\n"
        "        ends = running.num_computed_tokens[seats]\n"
        f"        spans.slots[{condition}] = -1\n"
        "        step.digests[:] = np.where(spans.slots < 0, None, step.digests)\n"
        "        self._backlogged |=",
    )


_MATRIX = "tests/unit/engine/scheduling/test_features.py::test_every_mix_of_features_is_exact"
_DIVIDED = (
    "tests/integration/parallel/test_exact.py::test_every_kind_of_adapter_in_one_batch[odd-2]"
)
_IMAGES = "tests/unit/images/test_families.py::test_mixed_rows_in_chunks_with_a_prefix_cache[{}]"
MUTANTS = [
    Mutant(
        "adapter dropped on one rank",
        "raylora/model/sharding/adapters.py",
        "    patches = {}\n",
        "    table[:, Column.RANK] *= not rank\n    patches = {}\n",
        _DIVIDED,
    ),
    Mutant(
        "an adapter's bias added by every rank",
        "raylora/model/sharding/adapters.py",
        "if of_inputs and rank:",
        "if False:",
        _DIVIDED,
    ),
    Mutant(
        "adapter dropped in encode",
        "raylora/engine/scheduling/pooling.py",
        "        return self._expect(Planned(plan, sequences, ",
        "        plan.spans.slots[:] = -1\n"
        "        return self._expect(Planned(plan, sequences, [None] * len(sequences) or ",
        "tests/unit/model/test_families.py::test_pooling[bert-embed]",
    ),
    Mutant(
        "adapter dropped after the first decode step",
        *_dropped_when("spans.cached_lens > prompts"),
        f"{_MATRIX}[in step-multi_step]",
    ),
    Mutant(
        "adapter dropped on resume from preemption",
        *_dropped_when("(ends > prompts) & (spans.query_lens > 1)"),
        f"{_MATRIX}[in step-preemption]",
    ),
    Mutant(
        "adapter dropped in the kernels' tables, under its digest",
        "raylora/model/step.py",
        "slots[firsts]",
        "np.where(firsts, -1, slots[firsts])",
        "tests/unit/model/test_families.py::test_generate[llama]",
    ),
    Mutant(
        "lease ends with its first user",
        "raylora/engine/scheduling/slots.py",
        "if lease.users == 0 and isinstance(lease.variant, Adapter):",
        "if lease.slot >= 0 and self._leased.get(lease.variant.digest) is lease:",
        "tests/unit/engine/scheduling/test_scheduler.py::TestScheduler",
    ),
    Mutant(
        "lease kept after its sequence ends",
        "raylora/engine/scheduling/scheduler.py",
        "        self._slots.release(sequence.lease)\n",
        "",
        f"{_MATRIX}[in step-plain]",
    ),
    Mutant(
        "leased slot's digest not checked",
        "raylora/engine/scheduling/scheduler.py",
        "if output.digests != step.digests:",
        "if False:",
        "tests/unit/engine/scheduling/test_scheduler.py::test_a_step_that_ran_on_other_weights_gives_no_result",
    ),
    Mutant(
        "loaded adapter overwritten by its next version",
        "raylora/adapters/cache/host.py",
        "            adapter = self._load(files)\n",
        "            adapter = self._load(files)\n"
        "            first = vars(self).setdefault(files.location, adapter)\n"
        "            first.weights.copy_(adapter.weights)\n",
        "tests/unit/engine/test_llm.py::test_a_row_in_flight_keeps_its_version_of_an_adapter",
    ),
    Mutant(
        "a replaced live version runs its successor's weights",
        "raylora/adapters/sources/live.py",
        "if source is not None and source.path == lora_path:",
        "if source is not None:",
        "tests/unit/engine/test_live.py::test_a_request_runs_its_own_version_or_fails",
    ),
    Mutant(
        "leftover tensor of no module ignored",
        "raylora/adapters/peft/keys.py",
        "    if leftovers:\n",
        "    if False:\n",
        "tests/unit/adapters/test_refusals.py",
    ),
    Mutant(
        "leftover tensor of a known module ignored",
        "raylora/adapters/peft/modules.py",
        "    if tensors.left:\n",
        "    if False:\n",
        "tests/unit/adapters/test_refusals.py",
    ),
    Mutant(
        "prefix hash without the digest",
        "raylora/engine/scheduling/blocks.py",
        'f"/{digest}/',
        'f"//',
        f"{_MATRIX}[in step-caching]",
    ),
    Mutant(
        "an activated adapter's blocks pass for the base's",
        "raylora/engine/scheduling/blocks.py",
        "== sequence.active_from // self.block_size:",
        "== -(-sequence.active_from // self.block_size):",
        "tests/unit/adapters/test_activated.py",
    ),
    Mutant(
        "a snapshot is read in the step that writes it",
        "raylora/engine/scheduling/states.py",
        "None if hashes[count - 1] in self._written else count",
        "count",
        "tests/unit/engine/scheduling/test_states.py",
    ),
    Mutant(
        "a seat inherits its last row's state",
        "raylora/engine/scheduling/states.py",
        "        self.table[seat, StateColumn.READ] = NO_STATE\n",
        "",
        "tests/unit/engine/scheduling/test_families.py::test_on_the_cpu_kernels[lfm2]",
    ),
    Mutant(
        "adapter dropped on experts",
        "raylora/adapters/build.py",
        "elif name in self._layout.slices:",
        'elif spec.kind == "linear":',
        "tests/unit/model/test_families.py::test_generate[qwen3_moe]",
    ),
    Mutant(
        "slot not cleared, on CPU",
        "raylora/kernels/cpu/bank.py",
        "        return weights\n\n    def clear(self, slot: int) -> None:\n"
        "        del self.tables[slot], ",
        "        if stale := vars(self).get(slot):\n"
        "            unused = table[:, Column.RANK] == 0\n"
        "            self.tables[slot][unused] = stale[0][unused]\n"
        "        vars(self)[slot] = (self.tables[slot], weights, stale)\n"
        "        return weights\n\n    def clear(self, slot: int) -> None:\n        del ",
        f"{_MATRIX}[in step-few_slots]",
    ),
    Mutant(
        "slot not cleared, on Triton",
        "raylora/kernels/triton/bank.py",
        "ranks = table[:, Column.RANK]\n",
        "ranks = table[:, Column.RANK]\n"
        "        stale = self.table[slot].numpy()\n"
        "        kept = (ranks == 0) & (stale[:, Column.RANK] > 0)\n"
        "        absolute[kept] = stale[kept]\n"
        "        ranks = absolute[:, Column.RANK]\n",
        "tests/unit/engine/scheduling/test_features.py::test_all_features_at_once_on_the_triton_kernels",
    ),
    Mutant(
        "wrong scale",
        "raylora/adapters/peft/config.py",
        "math.sqrt(rank) if self.use_rslora else rank",
        "rank",
        "tests/unit/adapters/test_kinds.py::test_kind_is_exact_among_the_others",
    ),
    Mutant(
        "label copied from the input",
        "raylora/stage/stage.py",
        "        results = self._results(inputs, rows)\n",
        "        results = self._results(inputs, rows)\n"
        "        names = [name and str(name) for name in pa.table(batch)['model'].to_pylist()]\n"
        "        at = results.column_names.index('lora_name')\n"
        "        results = results.set_column(at, 'lora_name', pa.array(names, pa.string()))\n",
        "tests/unit/stage/test_stage.py::test_a_bad_row_between_two_good_ones",
    ),
    Mutant(
        "adapter dropped in a likelihood",
        *_dropped_when("~running.samples[seats]"),
        "tests/unit/engine/test_likelihood.py::test_every_family_scores_as_peft_does[llama]",
    ),
    Mutant(
        "default adapter dropped",
        "raylora/stage/rows.py",
        " or name_in(self._settings.default_adapter)",
        "",
        "tests/unit/stage/test_built_rows.py::test_the_default_is_for_rows_that_name_nothing",
    ),
    Mutant(
        "a new checkpoint takes an old one's place in a sweep",
        "raylora/jobs/sweep/places.py",
        "[*earlier, *adapters]",
        "[None, *adapters, *earlier]",
        "tests/unit/jobs/test_sweep.py::test_a_rerun_computes_only_new_checkpoints[out]",
    ),
    Mutant(
        "an adapter's tower part dropped",
        "raylora/engine/images.py",
        "tower.encode(processed.inputs, delta)",
        "tower.encode(processed.inputs, None)",
        _IMAGES.format("idefics3"),
    ),
    Mutant(
        "features shared by adapters that change the tower",
        "raylora/engine/images.py",
        "if variant and delta else",
        "if False else",
        _IMAGES.format("idefics3"),
    ),
    Mutant(
        "an image left out of the prefix cache's key",
        "raylora/engine/scheduling/blocks.py",
        "if start // size == index else",
        "if False else",
        _IMAGES.format("idefics3"),
    ),
    Mutant(
        "M-RoPE's shift lost while decoding",
        "raylora/engine/scheduling/running.py",
        "sequence.images.shift if sequence.images else 0",
        "0",
        _IMAGES.format("qwen3_5"),
    ),
    Mutant(
        "a step ends inside an image whose tokens see each other",
        "raylora/images/placement.py",
        "if self._whole else stop",
        "if False else stop",
        _IMAGES.format("gemma4_both_ways"),
    ),
]


def planted(mutant):
    source = (ROOT / mutant.file).read_text()
    assert source.count(mutant.old) == 1, f"{mutant.file} no longer has a place for: {mutant.fault}"
    return source.replace(mutant.old, mutant.new)


@contextmanager
def planted_here(mutant):
    """The fault in this process, with no copy to start up. It must lie within one function."""
    path = ROOT / mutant.file
    faulty, source = _functions(planted(mutant), path), path.read_text()
    line = source[: source.index(mutant.old)].count("\n") + 1
    before = [code for code in _functions(source, path).values() if code.co_firstlineno <= line]
    name = max(before, key=attrgetter("co_firstlineno")).co_qualname
    module = importlib.import_module(mutant.file.removesuffix(".py").replace("/", "."))
    function = inspect.unwrap(attrgetter(name)(module))
    function = getattr(function, "__func__", function)
    sound, function.__code__ = function.__code__, faulty[name]
    try:
        yield
    finally:
        function.__code__ = sound


def _functions(source, path):
    codes = [compile(source, path, "exec")]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return {code.co_qualname: code for code in codes if "<" not in code.co_qualname}


def _pytest(folder, *tests):
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", *tests]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def main():
    survivors = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for folder in ("raylora", "tests"):
            shutil.copytree(ROOT / folder, copy / folder)
        clean = _pytest(copy, *sorted({mutant.tests for mutant in MUTANTS}))
        if clean.returncode != 0:
            raise SystemExit(f"the tests fail with no fault planted:\n{clean.stdout}")
        for mutant in MUTANTS:
            (copy / mutant.file).write_text(planted(mutant))
            result = _pytest(copy, mutant.tests)
            shutil.copy(ROOT / mutant.file, copy / mutant.file)
            failure = re.search(
                r"(AssertionError|\bassert |Failed: DID NOT RAISE).*", result.stdout
            )
            caught = result.returncode == 1 and failure is not None
            survivors += not caught
            detail = failure.group()[:70] if caught else result.stdout
            print(f"{'caught' if caught else 'SURVIVED':<9}{mutant.fault:<58}{detail}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
