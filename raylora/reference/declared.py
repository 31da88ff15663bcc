"""What an adapter's folder, and under it the base's, declare about the trained model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers

from raylora.errors import ConfigError
from raylora.reference.folder import Folder

_USUAL_CLASSES = {"generate": "AutoModelForCausalLM", "embed": "AutoModel"}
# A model class's suffix -> PEFT's `task_type`, for the heads that classify could be taken for.
_HEADS = {
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForMultipleChoice": None,
    "ForSequenceClassification": "SEQ_CLS",
}
_STOCK_LIBRARIES = ("transformers", "sentence_transformers", "peft", "torch", "unsloth")
_MODERNBERT_KEYS = ("classifier_pooling", "classifier_activation")
_ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


@dataclass(frozen=True)
class Declared:
    base: Folder
    adapter: Folder | None
    task: str

    @property
    def classifies(self) -> bool:
        return self.task not in _USUAL_CLASSES

    @property
    def labels_tokens(self) -> bool:
        return self.task == "token_classify"

    def own(self, name: str) -> Any:
        """A JSON file of the adapter's."""
        return self.adapter.json(name) if self.adapter else {}

    def auto_class(self) -> Any:
        """Raises if the model was trained as a class that transformers does not have."""
        name = _USUAL_CLASSES.get(self.task) or f"AutoModel{self._head()}"
        if custom := next(self._custom_classes(name), None):
            raise ConfigError(
                f"the files declare a class of their own, {custom}, whose code is never run; "
                "transformers' stock class could be another model"
            )
        if self.task == "generate" and "vision_config" in self.base.json("config.json"):
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, name)

    def _custom_classes(self, auto_name: str) -> Iterator[str]:
        for config in (self.own("config.json"), self.base.json("config.json")):
            classes = config.get("auto_map") or {}
            if self.task != "generate":
                # Even under a stock name, it may attend both ways or pool otherwise.
                yield from filter(None, (classes.get(auto_name), classes.get("AutoModel")))
            # A causal LM that began with its own code goes on naming it once transformers has it.
            elif (own := classes.get(auto_name)) and not hasattr(transformers, own.split(".")[-1]):
                yield own
        saved_from = self.own("adapter_config.json").get("auto_mapping") or {}
        library = saved_from.get("parent_library") or "transformers"
        if self.task != "generate" and library.split(".")[0] not in _STOCK_LIBRARIES:
            yield f"{library}.{saved_from.get('base_model_class')}"

    def head_settings(self) -> dict[str, Any]:
        """What the trainer set on the model's config, where the adapter's folder records it."""
        own, base = self.own("config.json"), self.base.json("config.json")
        keys = ["problem_type", *(key for key in _MODERNBERT_KEYS if key in base)]
        return {key: own[key] for key in keys if self.classifies and own.get(key)}

    def _head(self) -> str:
        settings = self.own("adapter_config.json")
        for suffix, task_type in _HEADS.items():
            if task_type and settings.get("task_type") == task_type:
                return suffix
        classes = [
            (settings.get("auto_mapping") or {}).get("base_model_class") or "",
            *(self.own("config.json").get("architectures") or ()),
            *(self.base.json("config.json").get("architectures") or ()),
        ]
        heads = (suffix for name in classes for suffix in _HEADS if name.endswith(suffix))
        return next(heads, f"For{'Token' if self.labels_tokens else 'Sequence'}Classification")

    def sentence_folder(self) -> Folder | None:
        """The folder that sentence-transformers saved for this task, if either is one."""
        for folder in filter(None, (self.adapter, self.base)):
            if self.task == "embed" and folder.has("modules.json"):
                return folder
            if self.task == "classify" and _has_logit_score(folder):
                continue  # An adapter brings a head of another kind.
            if self.classifies and not self.labels_tokens:
                saved_as = folder.json("config_sentence_transformers.json").get("model_type")
                if cross_encoder_settings(folder) or saved_as == "CrossEncoder":
                    return folder
                if folder.json("config.json").get("problem_type"):
                    break  # transformers trained this head, whatever lies under it.
        return None

    def labels(self, count: int) -> list[str]:
        for config in (self.own("config.json"), self.base.json("config.json")):
            if len(names := config.get("id2label") or {}) == count:
                return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]
        return [f"LABEL_{index}" for index in range(count)]

    def eos_token_ids(self) -> list[int]:
        configs = (
            self.own("generation_config.json"),
            self.base.json("generation_config.json"),
            self.base.json("config.json"),
            self.base.json("config.json").get("text_config") or {},
        )
        found = (config.get("eos_token_id") for config in configs)
        ids: int | list[int] = next((each for each in found if each not in (None, [])), [])
        return [ids] if isinstance(ids, int) else ids


def _has_logit_score(folder: Folder) -> bool:
    return any(module["type"].endswith(".LogitScore") for module in folder.json("modules.json"))


def cross_encoder_settings(folder: Folder) -> dict[str, Any]:
    """What CrossEncoder kept in config.json before it had files of its own."""
    config = folder.json("config.json")
    return {key: config[key] for key in _ACTIVATION_KEYS if config.get(key)}
