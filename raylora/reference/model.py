"""One adapter on a fresh base, run one unpadded sequence at a time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from raylora.reference.base import as_trained, load_base, loading_options
from raylora.reference.completions import encode_completions
from raylora.reference.declared import Declared
from raylora.reference.folder import Folder
from raylora.reference.images import ImageReader, OpenImage, open_plainly
from raylora.reference.peft_loading import (
    activated,
    apply_adapter,
    head_size,
    quietly,
    read_tensors,
)
from raylora.reference.prompts import Pixels, Prompt, Truncation, encode_row
from raylora.reference.rows import Row
from raylora.reference.sentence import SentenceModel
from raylora.reference.tokenizer import load_tokenizer

_ENCODERS = ("bert", "distilbert", "modernbert", "mpnet", "deberta-v2", "roberta", "xlm-roberta")


class Reference:
    """`model` is a folder or a Hub id; `adapter` is a folder, or None for the base model.

    `tokenizer` and `trust_remote_code` are the engine's arguments for the base's tokenizer.
    """

    def __init__(
        self,
        model: str,
        adapter: str | None,
        task: str,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        revision: str | None = None,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
        quantization: str | None = None,
        open_image: OpenImage = open_plainly,
    ) -> None:
        self._open_image = open_image
        self._scores_completions = task == "likelihood"
        task = self.task = "generate" if self._scores_completions else task
        self.device = torch.device(device)
        base, own = Folder(str(model), revision), None if adapter is None else Folder(str(adapter))
        declared = self.declared = Declared(base, own, task)
        self._tokenizer_source = (Folder(tokenizer) if tokenizer else base, own, trust_remote_code)
        tensors = {} if adapter is None else read_tensors(Path(adapter))
        auto, settings = declared.auto_class(), declared.head_settings()
        # Of the attention implementations, only the eager one applies Gemma 2's softcap.
        options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "eager"}
        if declared.classifies and (labels := head_size(tensors)):
            settings["num_labels"], options["ignore_mismatched_sizes"] = labels, True
        self._sentence = self._peft_model = None
        # The weights that the base's checkpoint lacks.
        self.untrained: set[str] = set()
        with quietly():
            if saved := declared.sentence_folder():
                options |= loading_options(base.source, revision)
                self._sentence = SentenceModel(declared, saved, self.tokenizer, options, settings)
                self.model = self._sentence.library.to(self.device).transformers_model
                as_trained(self.model, base.source, revision, quantization, dtype)
            else:
                self.model, self.untrained = load_base(
                    auto, base.source, quantization, revision=revision, **options | settings
                )
            self.config = self.model.config.get_text_config()
            self.base_vocab_size = self.config.vocab_size
            if own is not None:
                self._peft_model = apply_adapter(
                    self.model, own.json("adapter_config.json"), tensors
                )
        self.model.to(self.device).eval()
        self.config.use_cache = False
        if declared.own("config.json").get("is_causal") is False:  # A decoder read both ways.
            self.config.is_causal = False
        if declared.classifies and own is not None:
            self._restore_pad_token(own)

    def _restore_pad_token(self, own: Folder) -> None:
        """Trainers set the model's from the tokenizer's, and may save only the tokenizer."""
        pad = own.json("config.json").get("pad_token_id")
        files = map(own.json, ("tokenizer_config.json", "special_tokens_map.json"))
        if pad is None and any(settings.get("pad_token") for settings in files):
            pad = self.tokenizer.pad_token_id
        if pad is not None:
            self.config.pad_token_id = pad

    @cached_property
    def tokenizer(self) -> Any:
        """None if neither folder has one."""
        with quietly():
            return load_tokenizer(*self._tokenizer_source)

    @cached_property
    def images(self) -> ImageReader:
        folders = [each for each in (self.declared.base, self.declared.adapter) if each]
        with quietly():
            tokenizer = load_tokenizer(*self._tokenizer_source)
        return ImageReader(self.model.config, folders, tokenizer, self._open_image)

    @property
    def eos_token_ids(self) -> set[int]:
        own = self.tokenizer.eos_token_id if self.tokenizer is not None else None
        return {*self.declared.eos_token_ids(), *([] if own is None else [own])}

    def encode(self, row: Row, max_model_len: int | None = None) -> Prompt:
        """What the trained model reads for a row."""
        sentence, generating = self._sentence, self.task == "generate"
        # Generation needs room for one token.
        max_len = max_model_len or _max_positions(self.config)
        max_len -= generating and not self._scores_completions
        if sentence is not None:
            max_len = min(max_len, sentence.library.max_seq_length or max_len)
        cut = Truncation.read(row.tokenization_kwargs, max_len, sentence is not None, generating)
        with quietly():
            row = self.images.as_chat(row) if row.has_images else row
            if self._scores_completions:
                return encode_completions(self.tokenizer, row, cut, self._encode)
            return self._encode(row, cut)

    def _encode(self, row: Row, cut: Truncation) -> Prompt:
        sentence, generating = self._sentence, self.task == "generate"
        if row.has_images:
            if sentence is not None and row.messages and sentence.reads(row):
                return self.images.encode_for(sentence, row, cut)
            return self.images.encode(row, cut, generating)
        if sentence is not None and sentence.reads(row):
            return sentence.encode(row, cut)
        return encode_row(self.tokenizer, row, cut, self.eos_token_ids if generating else None)

    @torch.no_grad()
    def logprobs(
        self,
        token_ids: Sequence[int],
        last: int = 0,
        prompt_len: int | None = None,
        pixels: Pixels | None = None,
    ) -> torch.Tensor:
        """[len, vocab], or its `last` rows: row i predicts token i + 1.

        The tokens past `prompt_len` were generated, and cannot invoke an activated LoRA anew.
        """
        inputs = self._inputs(token_ids, pixels)
        with activated(self._peft_model, inputs["input_ids"], prompt_len):
            if pixels and list(token_ids).count(pixels.token_id) > pixels.count:
                logits = self._decoded(token_ids, pixels)[:, -last:]
            else:
                logits = self.model(**inputs, logits_to_keep=last).logits
        return logits[0].float().log_softmax(-1).cpu()

    def _decoded(self, token_ids: Sequence[int], pixels: Pixels) -> torch.Tensor:
        """One pass would take a generated image token for an image's place, unlike `generate`."""
        end = [at for at, token in enumerate(token_ids) if token == pixels.token_id][pixels.count]
        output = self.model(**self._inputs(token_ids[:end], pixels), use_cache=True)
        cache, logits = output.past_key_values, [output.logits]
        for token in token_ids[end:]:
            ids = torch.tensor([[token]], device=self.device)
            logits.append(self.model(input_ids=ids, past_key_values=cache, use_cache=True).logits)
        return torch.cat(logits, dim=1)

    def likelihoods(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        """By the names of a likelihood's fields: those that the row has."""

        def each_token(token_ids: list[int], start: int) -> torch.Tensor:
            table = self.logprobs(token_ids, pixels=prompt.pixels)[start - 1 : -1]
            return table.gather(1, torch.tensor(token_ids[start:])[:, None])[:, 0]

        values = {"logprobs": each_token(*prompt.completions[0])} if prompt.completions else {}
        if prompt.choices:
            values["choice_logprobs"] = torch.stack([each_token(*c).sum() for c in prompt.choices])
        return values

    def greedy(self, token_ids: Sequence[int], n: int, pixels: Pixels | None = None) -> list[int]:
        """The next `n` likeliest tokens, one after another, past any EOS."""
        tokens = list(token_ids)
        for _ in range(n):
            tokens.append(int(self.logprobs(tokens, 1, len(token_ids), pixels).argmax()))
        return tokens[len(token_ids) :]

    def pool(
        self,
        token_ids: Sequence[int],
        token_type_ids: Sequence[int] | None = None,
        logits: bool = False,
        pixels: Pixels | None = None,
    ) -> torch.Tensor:
        """An embedding, a probability per label, or one score; or the head's `logits`."""
        types = None if token_type_ids is None else list(token_type_ids)
        results = self.results(Prompt(list(token_ids), types, pixels=pixels), {})
        return results["logits" if logits and "logits" in results else "data"]

    @torch.no_grad()
    def results(self, prompt: Prompt, params: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """By the names of a pooling output's fields. `params` are a row's `pooling_params`."""
        raw, activates = self._raw(prompt).float().cpu(), params.get("use_activation")
        library = self._sentence.library if self._sentence else None
        if self.task == "embed":
            width = params.get("dimensions") or getattr(library, "truncate_dim", None)
            vector = raw[: int(width)] if width else raw
            if activates is None:
                activates = self._sentence is None or self._sentence.normalises
            return {"data": functional.normalize(vector, dim=-1) if activates else vector}
        if activates is False:
            return {"logits": raw, "data": raw, "activated": raw}
        # transformers trains every token classifier with cross-entropy.
        problem_type = None if self.declared.labels_tokens else self.model.config.problem_type
        if problem_type == "regression":
            trained = raw
        elif problem_type == "multi_label_classification" or raw.shape[-1] == 1:
            trained = raw.sigmoid()
        else:
            trained = raw.softmax(-1)
        return {
            "logits": raw,
            "data": raw.sigmoid() if self.task == "score" else trained,
            "activated": trained if library is None else library.activation_fn(raw[None])[0],
        }

    def token_types(self, pair: tuple[str, str], token_ids: Sequence[int]) -> list[int] | None:
        """The types of `token_ids`, which are the pair's tokens or what truncation left of them."""
        if getattr(self.model.config, "type_vocab_size", 0) < 2:
            return None
        encoded = self.tokenizer(*pair, verbose=False)
        if "token_type_ids" not in encoded:
            return None
        remaining = zip(encoded["input_ids"], encoded["token_type_ids"], strict=True)
        return [next((kind for t, kind in remaining if t == token), 1) for token in token_ids]

    def _raw(self, prompt: Prompt) -> torch.Tensor:
        """The head's output, before any activation."""
        inputs = self._inputs(prompt.token_ids, prompt.pixels)
        if prompt.token_type_ids and getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.tensor([prompt.token_type_ids], device=self.device)
        if self._sentence is not None:
            return self._sentence.run(inputs, prompt.prompt_length)
        if type(self.model).__name__.endswith("ForMultipleChoice"):  # As a question's one choice.
            inputs = {name: tensor[None] for name, tensor in inputs.items()}
        output = self.model(**inputs)
        if self.task != "embed":
            return output[0][0]
        states = output.last_hidden_state[0].float()
        return states.mean(0) if self.model.config.model_type in _ENCODERS else states[-1]

    def _inputs(self, token_ids: Sequence[int], pixels: Pixels | None) -> dict[str, torch.Tensor]:
        ids = torch.tensor([list(token_ids)], device=self.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if hasattr(self.model.base_model, "rope_deltas"):  # Qwen keeps the last prompt's.
            self.model.base_model.rope_deltas = None
        return inputs | (pixels.inputs(ids, self.model.dtype) if pixels else {})


def _max_positions(config: Any) -> int:
    positions, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if config.model_type.endswith(("roberta", "mpnet")):  # Its positions start after the pad id.
        return positions - config.pad_token_id - 1
    if rope.get("rope_type") in ("dynamic", "yarn"):
        trained = rope.get("original_max_position_embeddings", positions)
        return max(positions, int(trained * (rope.get("factor") or 1)))
    return positions
