import ast

import pytest

from tests.mutants import MUTANTS, ROOT, planted


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.fault)
def test_each_fault_can_still_be_planted(mutant):
    original = (ROOT / mutant.file).read_text()
    assert ast.dump(ast.parse(planted(mutant))) != ast.dump(ast.parse(original))
