"""The OpenAI-compatible server: on one machine under uvicorn, or on many under Ray Serve."""
