"""The head of score on a causal LM: after the last token, the logit of "yes" less that of "no"."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.adapters.files import ReadFile, read_json
from raylora.adapters.layout import LM_HEAD
from raylora.errors import AdapterError, RequestError
from raylora.kernels.transfer import upload
from raylora.model.description import ModelDescription
from raylora.model.heads.activation import Activation, cross_encoder_activation
from raylora.model.heads.head import PoolingHead, Prompts
from raylora.model.heads.lm import LMHead, changes_lm_head
from raylora.model.heads.text_recipe import (
    TextRecipe,
    cross_encoder_recipe,
    listed_modules,
    scores_by_logits,
)
from raylora.model.loading import read_model_file
from raylora.model.packed import PackedModel
from raylora.outputs import PoolingOutput
from raylora.params import PoolingParams

# Logits over the whole vocabulary are taken for this many prompts at a time.
_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class LogitScoreHead(PoolingHead):
    description: ModelDescription
    model: PackedModel | None
    # The true token, and then the false one if there is one.
    tokens: tuple[int, ...]
    activation: Activation
    # Whether a logit is just the product with its row of the base's LM head.
    plain: bool
    recipe: TextRecipe | None = None

    @classmethod
    def of_base(cls, description: ModelDescription, model: PackedModel | None) -> Self:
        family, layout = description.family, description.layout
        read_file = partial(read_model_file, description)
        if not family.decoder:
            raise AdapterError("its LogitScore module needs a causal LM, and it is an encoder")
        has_bias = layout.modules[LM_HEAD].has_bias
        return cls(
            description,
            model,
            _scored_tokens(read_file, layout.vocab_size),
            cross_encoder_activation(read_file) or torch.sigmoid,
            not (has_bias or family.logits_divisor or family.logits_softcap),
            cross_encoder_recipe(read_file),
        )

    def for_adapter(self, adapter: Adapter) -> Self:
        read_file, layout = adapter.side_files.get, self.description.layout
        recipe, tokens = cross_encoder_recipe(read_file), self.tokens
        if scores_by_logits(read_file):
            tokens = _scored_tokens(read_file, adapter.vocab_size)
        elif recipe is not None:
            raise AdapterError(
                f"it is a CrossEncoder with a classification head, and {layout.name} scores by its "
                "LM head; run the task classify"
            )
        elif max(tokens) >= adapter.vocab_size:
            raise AdapterError(f"its vocabulary lacks the token {max(tokens)}, which is scored")
        return replace(
            self,
            tokens=tokens,
            activation=cross_encoder_activation(read_file) or self.activation,
            plain=self.plain and not changes_lm_head(adapter, layout),
            recipe=recipe or self.recipe,
        )

    def check(self, params: PoolingParams) -> None:
        if params.dimensions is not None:
            raise RequestError("dimensions applies to embed, not to score")

    @property
    def kind(self) -> Hashable:
        return self.tokens, self.activation, self.plain

    @property
    def reads_last_token(self) -> bool:
        return True

    def vectors(self, hidden: torch.Tensor, prompts: Prompts) -> torch.Tensor:
        model, device = self.model, hidden.device
        assert model is not None
        last = hidden[upload(prompts.starts + prompts.lengths - 1, device)]
        head = LMHead(model)
        if self.plain:
            logits = F.linear(last.float(), head.rows(self.tokens))
        else:
            tokens, parts = upload(self.tokens, device), []
            for start in range(0, len(last), _PROMPTS_AT_ONCE):
                rows = slice(start, start + _PROMPTS_AT_ONCE)
                parts.append(head.logits(last[rows], model.runs(prompts.slots[rows]))[:, tokens])
            logits = torch.cat(parts)
        return logits if len(self.tokens) == 1 else logits[:, :1] - logits[:, 1:]

    def outputs(self, vectors: np.ndarray, prompts: Prompts) -> list[PoolingOutput]:
        data = activated = logits = torch.tensor(vectors)
        if prompts.pooling.use_activation is not False:
            data, activated = logits.sigmoid(), self.activation(logits)
        rows = zip(data.numpy(), vectors, activated.numpy(), strict=True)
        return [PoolingOutput(a.copy(), None, b.copy(), c.copy()) for a, b, c in rows]


def _scored_tokens(read_file: ReadFile, vocab_size: int) -> tuple[int, ...]:
    transformer = read_json(read_file, "sentence_bert_config.json")
    if (kind := transformer.get("transformer_task")) != "text-generation":
        raise AdapterError(
            f"its Transformer module has transformer_task={kind!r:.60}, and raylora runs "
            "LogitScore only after text-generation; run it with sentence-transformers"
        )
    path = f"{listed_modules(read_file)[-1][1]}/config.json"
    config = read_json(read_file, path)
    if config.get("module_input_name", "causal_logits") != "causal_logits":
        raise AdapterError("its LogitScore module sets module_input_name, which is not supported")
    names = ["true_token_id"] + ["false_token_id"] * (config.get("false_token_id") is not None)
    for name in names:
        if type(token := config.get(name)) is not int or not 0 <= token < vocab_size:
            raise AdapterError(
                f"its {path} has {name}={token!r:.60}, which is not one of the {vocab_size:,} "
                "token ids"
            )
    return tuple(config[name] for name in names)
