"""One engine over several processes. Rank 0 is the engine's own, and the others follow it."""
