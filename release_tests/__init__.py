"""End-to-end tests on real models through Ray. Start with `python -m release_tests list`."""
