import gc

import pytest

from raylora.local_only import keep_local

keep_local()


def pytest_addoption(parser):
    parser.addoption("--every-mix", action="store_true", help="each family's whole matrix")


@pytest.fixture
def small_heap():
    """Hides what is older than the test from the collector, whose every full pass takes 0.4 s."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["in step", "running ahead"])
def either_pace(request, monkeypatch):
    """Also runs a test the way a GPU steps: launching a step before the last one is read."""
    if request.param == "running ahead":
        monkeypatch.setattr("raylora.kernels.cpu.backend.CPUKernels.runs_ahead", True)
