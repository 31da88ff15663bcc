"""One adapter on a fresh base, run one unpadded sequence at a time."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from raylora.reference.peft_loading import load_model, quietly
from raylora.reference.sentence import SentenceModules

_ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")


class Reference:
    """`model` is a folder or a Hub id; `adapter` is a folder, or None for the base model."""

    def __init__(
        self,
        model: str,
        adapter: str | None,
        task: str,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        revision: str | None = None,
    ) -> None:
        self.task = task
        self.device = torch.device(device)
        folder = None if adapter is None else Path(adapter)
        with quietly():
            # `untrained` names the weights that the base's checkpoint lacks.
            self.model, self.untrained = load_model(str(model), revision, folder, task, dtype)
        self.model.to(self.device).eval()
        self._problem_type = self.model.config.problem_type
        if task == "classify" and folder is not None and (folder / "config.json").exists():
            own_config = json.loads((folder / "config.json").read_bytes())
            self._problem_type = own_config.get("problem_type") or self._problem_type
        own_tokenizer = folder is not None and (folder / "tokenizer.json").exists()
        self._tokenizer_source = (str(folder), None) if own_tokenizer else (str(model), revision)
        if task == "embed":
            pooling = "mean" if self.model.config.model_type in _ENCODERS else "lasttoken"
            own = folder is not None and (folder / "modules.json").exists()
            self._sentence = SentenceModules(str(folder if own else model), revision, pooling)

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int], last: int = 0) -> torch.Tensor:
        """[len, vocab], or its `last` rows: row i predicts token i + 1."""
        return self._run(token_ids, logits_to_keep=last).logits[0].float().log_softmax(-1).cpu()

    @torch.no_grad()
    def greedy(self, token_ids: Sequence[int], n: int) -> list[int]:
        """The next `n` likeliest tokens, one after another, past any EOS."""
        tokens = list(token_ids)
        for _ in range(n):
            tokens.append(int(self._run(tokens, logits_to_keep=1).logits[0, -1].argmax()))
        return tokens[len(token_ids) :]

    @torch.no_grad()
    def pool(
        self,
        token_ids: Sequence[int],
        token_type_ids: Sequence[int] | None = None,
        logits: bool = False,
    ) -> torch.Tensor:
        """An embedding, a probability per label, or one score; or the head's `logits`."""
        inputs = {}
        if token_type_ids is not None and hasattr(self.model.config, "type_vocab_size"):
            inputs["token_type_ids"] = torch.tensor([list(token_type_ids)], device=self.device)
        output = self._run(token_ids, **inputs)
        if self.task == "embed":
            return self._sentence(output.last_hidden_state[0].float().cpu())
        raw = output.logits[0].float().cpu()
        if logits:
            return raw
        independent = self._problem_type == "multi_label_classification"
        return raw.sigmoid() if independent or len(raw) == 1 else raw.softmax(-1)

    def token_types(self, pair: tuple[str, str], token_ids: Sequence[int]) -> list[int] | None:
        """The types of `token_ids`, which are the pair's tokens or what truncation left of them."""
        if getattr(self.model.config, "type_vocab_size", 0) < 2:
            return None
        encoded = self._tokenizer(*pair, verbose=False)
        if "token_type_ids" not in encoded:
            return None
        remaining = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
        return [next((kind for t, kind in remaining if t == token), 1) for token in token_ids]

    @cached_property
    def _tokenizer(self) -> Any:
        source, revision = self._tokenizer_source
        return transformers.AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )

    def _run(self, token_ids: Sequence[int], **inputs: Any) -> transformers.utils.ModelOutput:
        ids = torch.tensor([list(token_ids)], device=self.device)
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs)
