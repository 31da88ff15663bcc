"""What an entry may say of a family."""

from dataclasses import dataclass

from raylora.tasks import Task


@dataclass(frozen=True)
class HeadLayer:
    module: str
    # What follows it: a transformers activation name, or the config field that holds one.
    activation: str = "linear"


@dataclass(frozen=True)
class Family:
    decoder: bool = True
    classifier: tuple[HeadLayer, ...] = (HeadLayer("score"),)
    token_classifier: tuple[HeadLayer, ...] = (HeadLayer("score"),)
    # Config fields that only this family's classifier reads. An adapter's config.json may set them.
    classifier_fields: tuple[str, ...] = ()
    # Sibling linears that read one input, and so run as one matmul. Empty if they are one already.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    # The config fields that name the MLP's activation, and what divides and caps the logits.
    activation: str = "hidden_act"
    logits_divisor: str | None = None
    logits_softcap: str | None = None
    # Attention is q/k/v, optional per-head norms, full-width RoPE and o_proj, with nothing else.
    plain_attention: bool = False
    # RMS norms multiply by `norm_offset + weight`.
    norm_offset: float = 0.0
    # Norms whose input is [1, heads, tokens, dim] and not [1, tokens, ...].
    heads_first_norms: tuple[str, ...] = ()
    token_types: bool = False
    positions_follow_pad: bool = False
    # Config fields that checkpoints carry and the model's class never reads.
    unread_fields: tuple[str, ...] = ()
    # False if a step's shapes depend on its values, as with expert routing.
    capturable: bool = True

    def head_layers(self, task: Task) -> tuple[HeadLayer, ...]:
        layers = {"classifier": self.classifier, "token_classifier": self.token_classifier}
        return layers.get(task.head, ())


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, of which only the text model is loaded and run."""

    # The children of its backbone that no text row passes through.
    towers: tuple[str, ...]
    text_model: str = "language_model"
