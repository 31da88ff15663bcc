"""What the engine hands back, in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raylora.requests import LoRARequest

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str
    # Set if the token holds part of a character, which `decoded_token` cannot show.
    token_bytes: bytes | None = field(default=None, repr=False)


# One position's candidates by token id, the actual token first.
PositionLogprobs = dict[int, Logprob]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    # None while a streamed sample goes on.
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    # Parsed out of a finished sample. The calls have OpenAI's shape.
    tool_calls: list[dict[str, Any]] | None = None
    reasoning: str | None = None
    # The text without those two, if it has either.
    content: str | None = None
    # While a chat's sample goes on: how its content and its reasoning are sure to begin.
    settled: tuple[str, str] = field(default=("", ""), repr=False, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # Nothing predicts the first token, so its entry is None.
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None
    # Taken from the weights that the forward pass used. None for the base model.
    lora_digest: str | None
    finished: bool = True

    # As vLLM's are offline, for a decoder.
    metrics = encoder_prompt = encoder_prompt_token_ids = None


@dataclass
class LikelihoodOutput:
    request_id: str
    # The tokens before the first scored one.
    prompt_token_ids: list[int]
    # These three are the completion's, and None for a request that has only choices.
    token_ids: list[int] | None
    logprobs: list[float] | None
    # Whether each token is the likeliest at its place.
    is_greedy: bool | None
    # The sum for each choice, if the request has any.
    choice_logprobs: list[float] | None
    num_cached_tokens: int
    lora_request: LoRARequest | None
    lora_digest: str | None


@dataclass
class PoolingOutput:
    # float32 on the CPU: an embedding, a probability per label, one score with shape (1,), or
    # probabilities with shape (tokens, labels).
    # It is a torch tensor from `LLM.encode` and `AsyncLLM.encode`, and a numpy array below them.
    data: Any
    # classify only: the name of the likeliest label.
    label: str | None = None
    # For every task but embed, and of the same type as `data`: the head's raw outputs, and those
    # under the activation that the model declares, which is what vLLM and CrossEncoder give.
    logits: Any = None
    activated: Any = None
    # token_classify only. Each token's likeliest label; and, if the prompt is text, the start and
    # end of its characters there, which are (0, 0) for a token that the tokenizer added.
    token_labels: list[str] | None = None
    token_offsets: list[tuple[int, int]] | None = None


@dataclass
class PoolingRequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: PoolingOutput
    lora_request: LoRARequest | None
    lora_digest: str | None
    num_cached_tokens: int = 0
    finished: bool = True
    # The text, after any chat template. None for a pair or bare token ids.
    prompt: str | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    # Under the activation that the model declares, so raw for a regression head.
    probs: list[float]
    label: str | None = None

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class EmbeddingRequestOutput(PoolingRequestOutput):
    outputs: EmbeddingOutput  # type: ignore[assignment]


@dataclass
class ClassificationRequestOutput(PoolingRequestOutput):
    outputs: ClassificationOutput  # type: ignore[assignment]


@dataclass
class ScoringRequestOutput(PoolingRequestOutput):
    outputs: ScoringOutput  # type: ignore[assignment]


@dataclass
class EngineStats:
    """Totals since start-up, then the state at this moment."""

    steps: int = 0
    # Over `steps * max_num_batched_tokens`, this is how full the steps were.
    step_tokens: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    prefill_chunks: int = 0
    multi_step_decodes: int = 0
    graph_replays: int = 0
    preemptions: int = 0
    out_of_memory_steps: int = 0
    adapter_reads: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0

    max_num_batched_tokens: int = 0
    waiting: int = 0
    running: int = 0
    kv_blocks: int = 0
    kv_blocks_used: int = 0
    leases: int = 0
    host_adapter_bytes: int = 0
    device_adapter_bytes: int = 0
    # The copies that `load_adapter` took, of versions that are current or still have rows.
    live_adapter_bytes: int = 0

    # A total, of passes through the vision tower. It is last since programs may go by position.
    images_encoded: int = 0
