"""The code in the README and the engine's pages runs as printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", [r"alice [0-9a-f]{8} .*Alice", r"bob [0-9a-f]{8} .*Bob"]),
        ("docs/engine.md", [r"[0-9a-f]{64} .*Alice", r"None \w", "False I", "True I am Alice"]),
        ("docs/likelihood.md", [r"-0\.\d+ True", r"-[1-9]\d*\.\d+ False", r".* 32$"]),
    ],
)
def test_the_pages_code_runs(page, expected):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.S))
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for pattern in expected:
        assert re.search(f"^{pattern}", result.stdout, flags=re.M), result.stdout
