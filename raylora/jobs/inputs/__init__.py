"""Input files as people save them, read as numbered rows with one schema."""
