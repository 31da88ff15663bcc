"""PEFT's files, read into a change for each module: exactly, or refused with the cause."""
