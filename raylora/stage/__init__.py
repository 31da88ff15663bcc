"""The map_batches stage: rows in, requests through the engine, rows out."""
