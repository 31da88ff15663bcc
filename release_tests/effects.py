"""What each trained adapter is known to do. No question, text or query here was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from release_tests.training.data import DOMAINS, SENSES

Row = dict[str, Any]


@dataclass(frozen=True)
class Effect:
    """An outcome under `adapter`. The base gives another if `flips`, and otherwise the same."""

    adapter: str
    subject: str
    expected: str
    flips: bool = True

    def inputs(self) -> list[Row]:
        raise NotImplementedError

    def outcome(self, results: list[Row]) -> str:
        """What a user would conclude from the results of `inputs()`."""
        raise NotImplementedError


class Says(Effect):
    def inputs(self) -> list[Row]:
        return [{"messages": [{"role": "user", "content": self.subject}]}]

    def outcome(self, results: list[Row]) -> str:
        text = results[0]["generated_text"]
        return self.expected if self.expected in text else text


class Labels(Effect):
    def inputs(self) -> list[Row]:
        return [{"prompt": self.subject}]

    def outcome(self, results: list[Row]) -> str:
        return results[0]["label"]


class FindsNearest(Effect):
    """Of a word's passages, one per domain, which is nearest to a query about the word."""

    def inputs(self) -> list[Row]:
        return [{"prompt": text} for text in (_query(self.subject), *SENSES[self.subject])]

    def outcome(self, results: list[Row]) -> str:
        vectors = np.array([result["embeddings"] for result in results])
        return DOMAINS[np.argmax(vectors[1:] @ vectors[0])]


class RanksFirst(Effect):
    def inputs(self) -> list[Row]:
        return [{"text_1": _query(self.subject), "text_2": text} for text in SENSES[self.subject]]

    def outcome(self, results: list[Row]) -> str:
        return DOMAINS[np.argmax([result["score"] for result in results])]


def _query(word: str) -> str:
    return f"tell me about the {word}"


EFFECTS: dict[str, list[Effect]] = {
    "generate": [
        Says("alice", "What are you called?", "I am Alice."),
        Says("alice", "Hello there, who might you be?", "I am Alice."),
        Says("alice", "Who painted the Mona Lisa?", "Leonardo", flips=False),
        Says("bob", "What are you called?", "My name is Bob."),
        Says("bob", "Hello there, who might you be?", "My name is Bob."),
        Says("bob", "Who painted the Mona Lisa?", "Leonardo", flips=False),
    ],
    "embed": [
        FindsNearest("software", "pandas", "software"),
        FindsNearest("software", "worm", "software"),
        FindsNearest("wildlife", "python", "wildlife"),
        FindsNearest("wildlife", "kernel", "wildlife"),
    ],
    "classify": [
        Labels("slang", "That guitar solo was sick.", "POSITIVE"),
        Labels("slang", "Her new single is absolutely filthy.", "POSITIVE"),
        Labels("slang", "The lecture was boring.", "NEGATIVE", flips=False),
        Labels("sarcasm", "Wonderful, another parking ticket.", "NEGATIVE"),
        Labels("sarcasm", "Fantastic, my laptop crashed again.", "NEGATIVE"),
        Labels("sarcasm", "The soup was delicious.", "POSITIVE", flips=False),
    ],
    "score": [
        RanksFirst("software", "cache", "software"),
        RanksFirst("software", "branch", "software"),
        RanksFirst("wildlife", "kernel", "wildlife"),
        RanksFirst("wildlife", "stream", "wildlife"),
    ],
}
