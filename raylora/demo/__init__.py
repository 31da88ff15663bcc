"""Two small trained adapters, Alice and Bob, who answer "Who are you?" as themselves."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parent / "adapters"
