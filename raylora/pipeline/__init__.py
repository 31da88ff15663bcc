"""Ray Data jobs around the stage: tuning, the ray.data.llm plugin, files and resume."""
