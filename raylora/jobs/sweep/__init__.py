"""`raylora sweep` without its flags: one evaluation file under many adapters, and their ranking."""
