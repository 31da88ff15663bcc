"""The numerical kernels, behind the one interface in `interface.py`."""
