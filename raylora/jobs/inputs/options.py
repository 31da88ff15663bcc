"""How to read an input, and the limits on what it may hold."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from raylora.errors import ConfigError
from raylora.requests import (
    IMAGE_COLUMNS,
    INPUT_COLUMNS,
    LIKELIHOOD_COLUMNS,
    PROMPT_COLUMNS,
    TOOL_COLUMNS,
)
from raylora.stage.evaluation import TRUTH_COLUMNS
from raylora.stage.prompt_template import PromptTemplate
from raylora.values import as_choice, as_settings

MAX_ROW_CHARS = 16_000_000
MAX_NESTING = 128
MAX_COLUMNS = 4096

TABLE_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv", "xlsx")
# A folder of pictures, or one picture.
PICTURES = "images"
FORMATS = (*TABLE_FORMATS, PICTURES)
NAMEABLE_COLUMNS = (*INPUT_COLUMNS, "images", *LIKELIHOOD_COLUMNS)


@lru_cache(maxsize=MAX_COLUMNS)
def loosely(name: str) -> str:
    """A column's name without the differences that people do not see: `Text 1 ` is `text_1`."""
    visible = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s-]+", "_", visible.strip().casefold())


def named_twice(kind: str, name: str, given: Iterable[str]) -> str:
    """The message for two columns or keys that `ReadOptions.respell` has made `name`."""
    twins = list(dict.fromkeys(each for each in given if loosely(each) == loosely(name)))
    if len(twins) == 1:
        return f"two {kind} are named {name!r}; rename one"
    choice = f", or choose with --column {name}={name}" if name in INPUT_COLUMNS else ""
    return f"the {kind} {twins[0]!r} and {twins[1]!r} both read as {name!r}; rename one{choice}"


@dataclass(frozen=True)
class ReadOptions:
    """Whatever is left as None is found from the files."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool = True
    # A stage column -> the input column that stands for it.
    columns: Mapping[str, str] = field(default_factory=dict)
    # A sampling or pooling parameter -> the input column that holds it.
    param_columns: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None
    prompt_template: str | None = None
    # For the rows that name none.
    default_adapter: str | None = None
    # Read besides INPUT_COLUMNS. `survey` sets a task's own.
    task_columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        with as_settings():
            as_choice("input format", self.format or FORMATS[0], FORMATS)
            for name in self.columns:
                as_choice("stage column", name, NAMEABLE_COLUMNS + TRUTH_COLUMNS)
        if self.template and self.columns.keys() & PROMPT_COLUMNS:
            raise ConfigError("--prompt-template makes the prompt, so no column can be named as it")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"the delimiter must be one character, not {self.delimiter!r}")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ConfigError(f"unknown text encoding {self.encoding!r}") from None

    @cached_property
    def template(self) -> PromptTemplate | None:
        return None if self.prompt_template is None else PromptTemplate(self.prompt_template)

    @cached_property
    def sources(self) -> dict[str, str]:
        """The input column that each stage column is read from."""
        claimed = {loosely(name) for name in (*self.columns.values(), *self.param_columns.values())}
        claimed |= set(PROMPT_COLUMNS if self.template else ())
        read = INPUT_COLUMNS + (self.task_columns or ())
        sources = {name: name for name in read if name not in claimed}
        if self.columns.keys() & PROMPT_COLUMNS:
            # Or a `messages` column that happens to be there would win over the named one.
            for rival in ("prompt", "messages", "tokenized_prompt"):
                sources.pop(rival, None)
        return sources | dict(self.columns)

    @cached_property
    def prompt_sources(self) -> list[str]:
        if self.template:
            # A question with no fields leaves the picture to tell the rows apart.
            pictures = [self.columns["images"]] if "images" in self.columns else IMAGE_COLUMNS
            return self.template.columns or list(pictures)
        return [self.sources[name] for name in PROMPT_COLUMNS if name in self.sources]

    @cached_property
    def wanted(self) -> dict[str, str]:
        """The input columns that bear on a request however they are spelt, by loose name."""
        return {loosely(name): name for name in self.prompt_sources} | self._respelt

    @cached_property
    def _respelt(self) -> dict[str, str]:
        # A template's columns keep their names, and so does a catalogue's `Tools`.
        loose = (at for name, at in self.sources.items() if name not in TOOL_COLUMNS)
        names = (*loose, *self.columns.values(), *self.param_columns.values())
        return {loosely(name): name for name in names}

    def reads(self, column: str) -> bool:
        """Whether a column, as `respell` leaves it, bears on a request."""
        if self.template and loosely(column) in map(loosely, self.template.columns):
            return True
        return column in self.wanted.values() or column in self.sources.values()

    def in_template(self, columns: Collection[str]) -> dict[str, str]:
        """For each of the template's names, the column so spelt, or else the one like it."""
        found: dict[str, str] = {}
        for name in self.template.columns if self.template else ():
            alike = (
                [name] if name in columns else [c for c in columns if loosely(c) == loosely(name)]
            )
            found |= {name: alike[0]} if len(alike) == 1 else {}
        return found

    @property
    def how_to_name_prompts(self) -> str:
        if self.template and not self.template.columns:
            return (
                "--prompt-template names no column, so it asks about pictures: name their column "
                "with --image-column, or write a column's name in braces, as in {Body}"
            )
        if self.template:
            return "Check the names in --prompt-template"
        return "Name the column with --prompt-column, or join several with --prompt-template"

    def respell(self, names: Iterable[str]) -> list[str]:
        """`names` with the wanted ones spelt as they are wanted, so that twins become equal.

        A flag that gives one twin's exact spelling has chosen, and the other stays as it is.
        """
        given = list(names)
        chosen = {*self.columns.values(), *self.param_columns.values()}.intersection(given)
        spelt = [self._respelt.get(loosely(name), name) for name in given]
        return [old if new in chosen else new for old, new in zip(given, spelt, strict=True)]
