"""The methods of `LLM` that embed, classify and score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from raylora.engine import pooled
from raylora.engine.calls import LoRARequests, Options, Prompts, listed, one_each, run
from raylora.engine.engine import Engine
from raylora.engine.progress import UseTqdm
from raylora.errors import RequestError
from raylora.params import PoolingParams
from raylora.tasks import TASKS, Task
from raylora.values import as_dict
from raylora.vllm_keywords import CUT_KEYWORD, also_taking

# By vLLM's name for a pooling task: the head that serves it.
_POOLING_HEADS = {
    "embed": "embedding",
    "classify": "classifier",
    "token_classify": "token_classifier",
}


def check_pooling_task(task: Task, pooling_task: str | None) -> None:
    if pooling_task is None:
        return
    if pooling_task not in _POOLING_HEADS:
        raise RequestError(
            f"pooling_task={pooling_task!r} cannot be honoured: it may be embed, classify or "
            "token_classify"
        )
    if task.head != _POOLING_HEADS[pooling_task]:
        # vLLM's `convert` has no value of its own for token labels.
        argument = "task_type" if TASKS[pooling_task].labels_tokens else "convert"
        own = ", so call encode(pooling_task='token_classify')" if task.labels_tokens else ""
        raise RequestError(
            f"this engine has task_type={task.name!r}{own}; to {pooling_task}, make one with "
            f"LLM(model, {argument}={pooling_task!r})"
        )


class PoolingMethods(ABC):
    _engine: Engine
    _chat_template: str | None

    @abstractmethod
    def _engine_to(self, generate: bool) -> Engine: ...

    @also_taking(CUT_KEYWORD)
    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Any task that pools, as tensors. For score, a tuple of two strings is one pair."""
        is_pair = (
            self._engine.config.task.scores_pairs
            and isinstance(prompts, tuple)
            and [type(part) for part in prompts] == [str, str]
        )
        options = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        rows = [prompts] if is_pair else prompts
        return self._pool(pooling_task, rows, pooling_params, *options, pooled.with_tensors)

    @also_taking(CUT_KEYWORD)
    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        options = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        return self._pool("embed", prompts, pooling_params, *options, pooled.as_embedding)

    @also_taking(CUT_KEYWORD)
    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """The head's outputs, under the activation that the model declares."""
        options = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        return self._pool("classify", prompts, pooling_params, *options, pooled.as_classification)

    @also_taking(CUT_KEYWORD)
    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Options = None,
        chat_template: str | None = None,
        use_tqdm: UseTqdm = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """An output for each pair: a cross-encoder's own score, or an embedder's cosine."""
        pairs: list[Any] = pooled.pairs_of(data_1, data_2)
        if self._engine.config.task.head == "embedding":
            if chat_template is not None:
                raise RequestError("chat_template is for a cross-encoder, and this is an embedder")
            options = (tokenization_kwargs, use_tqdm, return_exceptions)
            tokenizer = self._engine.tokenizer
            return pooled.similarities(
                lambda texts, adapters: self._pool(
                    "embed", texts, pooling_params, adapters, *options
                ),
                pairs,
                one_each("lora_request", lora_request, len(pairs)),
                tokenizer.hf.pad_token_id if tokenizer else None,
                return_exceptions,
            )
        if template := chat_template or self._chat_template:
            pairs = [pooled.as_chat(pair, template) for pair in pairs]
            own = as_dict("tokenization_kwargs", tokenization_kwargs)
            tokenization_kwargs = {"add_special_tokens": True} | own
        others = (lora_request, tokenization_kwargs, use_tqdm, return_exceptions)
        return self._pool("classify", pairs, pooling_params, *others, pooled.as_score)

    def _pool(
        self, pooling_task: str | None, prompts: Any, params: Any, *options: Any
    ) -> list[Any]:
        check_pooling_task(self._engine.config.task, pooling_task)
        params = PoolingParams() if params is None else params
        return run(self._engine_to(generate=False), listed(prompts), params, *options)
