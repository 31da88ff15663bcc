"""Proves that the tests can fail: `python -m tests.mutants` plants one fault at a time in a copy.

Each fault must make its tests fail on an assertion, and the same tests must pass without it.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Mutant(NamedTuple):
    fault: str
    file: str
    old: str
    new: str
    tests: str


def _dropped_when(condition):
    """The span runs on the base model, and is still labelled with its adapter."""
    base = "type(chunk.lease)(chunk.lease.variant, -1, chunk.lease.weights)"
    return (
        "raylora/engine/execution/runner.py",
        "lease=chunk.lease,",
        f"lease={base} if {condition} else chunk.lease,",
    )


_MATRIX = "tests/unit/engine/scheduling/test_features.py::test_every_mix_of_features_is_exact"
MUTANTS = [
    Mutant(
        "adapter dropped in encode",
        *_dropped_when("sequence.completion is None"),
        "tests/unit/model/test_families.py::test_pooling[bert-embed]",
    ),
    Mutant(
        "adapter dropped after the first decode step",
        *_dropped_when("chunk.start > sequence.prompt_len"),
        f"{_MATRIX}[in step-multi_step]",
    ),
    Mutant(
        "adapter dropped on resume from preemption",
        *_dropped_when("chunk.stop > max(sequence.prompt_len, chunk.start + 1)"),
        f"{_MATRIX}[in step-preemption]",
    ),
    Mutant(
        "prefix hash without the digest",
        "raylora/engine/scheduling/blocks.py",
        'f"{digest}/',
        'f"/',
        f"{_MATRIX}[in step-caching]",
    ),
    Mutant(
        "slot not cleared, on CPU",
        "raylora/kernels/cpu/bank.py",
        "        return weights\n\n    def clear(self, slot: int) -> None:\n"
        "        del self.tables[slot]\n",
        "        if stale := vars(self).get(slot):\n"
        "            unused = table[:, Column.RANK] == 0\n"
        "            self.tables[slot][unused] = stale[0][unused]\n"
        "        vars(self)[slot] = (self.tables[slot], weights, stale)\n"
        "        return weights\n\n    def clear(self, slot: int) -> None:\n",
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
]


def planted(mutant):
    source = (ROOT / mutant.file).read_text()
    assert source.count(mutant.old) == 1, f"{mutant.file} no longer has a place for: {mutant.fault}"
    return source.replace(mutant.old, mutant.new)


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
            failure = re.search(r"(AssertionError: |\bassert ).*", result.stdout)
            caught = result.returncode == 1 and failure is not None
            survivors += not caught
            detail = failure.group()[:70] if caught else result.stdout
            print(f"{'caught' if caught else 'SURVIVED':<9}{mutant.fault:<46}{detail}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
