from benchmarks.floor import matmul_flops


def test_the_floor_can_run_each_matmul():
    assert 0 < matmul_flops() < float("inf")
