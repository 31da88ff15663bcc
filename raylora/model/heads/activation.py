"""The activation that a model or an adapter's folder declares for its classification head."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from raylora.adapters.files import SENTENCE_CONFIG_FILE, ReadFile, read_json
from raylora.errors import AdapterError

Activation = Callable[[torch.Tensor], torch.Tensor]

# torch.nn's classes, which sentence-transformers saves by name.
_TORCH_MODULES: dict[str, Activation] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softmax": partial(torch.softmax, dim=-1),
}


def torch_activation(path: object) -> Activation:
    """By a class's dotted path, such as `torch.nn.modules.linear.Identity`."""
    package, _, name = str(path).rpartition(".")
    if name not in _TORCH_MODULES or package.partition(".")[0] not in ("torch", ""):
        raise AdapterError(
            f"its activation {path!r:.100} is not supported; raylora runs torch.nn's "
            f"{', '.join(_TORCH_MODULES)}"
        )
    return _TORCH_MODULES[name]


def cross_encoder_activation(read_file: ReadFile) -> Activation | None:
    """What CrossEncoder saved, in the places that its versions use, the newest first."""
    config = read_json(read_file, "config.json")
    nested = config.get("sentence_transformers")
    path = (
        read_json(read_file, SENTENCE_CONFIG_FILE).get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    return torch_activation(path) if path else None


def by_problem_type(logits: torch.Tensor, problem_type: str | None) -> torch.Tensor:
    """What the loss that transformers trains each problem type with expects."""
    if problem_type == "regression":
        return logits
    apart = logits.shape[-1] == 1 or problem_type == "multi_label_classification"
    return logits.sigmoid() if apart else logits.softmax(dim=-1)
