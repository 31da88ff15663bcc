"""Tensor parallelism within the model: what each rank holds, and the layers that join the parts."""
