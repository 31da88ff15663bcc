"""The seeded script, and its data, behind release_tests/adapters."""
