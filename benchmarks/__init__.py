"""Benchmarks. Each compares contenders in one run, after checking their outputs."""
