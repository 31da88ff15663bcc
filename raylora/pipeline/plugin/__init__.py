"""raylora as an engine of `ray.data.llm`."""
