"""The CUDA kernels, in Triton. On a CPU they run under its interpreter, for checking."""
