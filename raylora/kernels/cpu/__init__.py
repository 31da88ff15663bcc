"""float32 CPU kernels, compiled by Numba for the machine that they run on."""
