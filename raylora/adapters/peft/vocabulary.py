"""The two modules that have a row per token: resizing, trained rows, and what tying shares."""

from collections.abc import Mapping

from raylora.adapters.adapter import ModuleDelta
from raylora.adapters.layout import LM_HEAD, ModelLayout
from raylora.adapters.peft.config import PeftConfig
from raylora.adapters.peft.keys import Role, Stored, require_equal
from raylora.adapters.peft.targets import Selection, names_module, select
from raylora.errors import AdapterError

StoredModules = dict[str, dict[Role, Stored]]
TokensByModule = Mapping[str, tuple[int, ...]]

# `ensure_weight_tying` acts only on a config that names one of these.
_TIE_NAMES = ("embed_tokens", LM_HEAD)
_UNTIE = "run it on the untied base that it was trained on"


def assign_tokens(config: PeftConfig, layout: ModelLayout) -> TokensByModule:
    """For each module with trained rows, the tokens that they stand for."""
    tokens = {}
    for entry, ids in config.trainable_tokens.items():
        names = [layout.token_embedding]
        if entry is not None:
            names = [
                name
                for name in layout.modules
                if any(names_module([entry], f"{p}.{name}") for p in (layout.prefix, "model"))
            ]
        if not names:
            raise AdapterError(
                f"trainable_token_indices names {entry!r:.80}, which {layout.name} does not run "
                f"for {layout.task}; check that it was trained on this base and for this task"
            )
        tokens.update(dict.fromkeys(names, ids))
    if _tied(layout) and layout.token_embedding in tokens:
        tokens.setdefault(LM_HEAD, tokens[layout.token_embedding])
    return tokens


def vocabulary_size(stored: StoredModules, tokens: TokensByModule, layout: ModelLayout) -> int:
    """No option records a resize: a saved weight's shape does, or ids past the base's last."""
    names = _vocabulary_modules(layout)
    for role in (Role.WEIGHT, Role.INNER_WEIGHT):
        for name in names:
            entry = stored.get(name, {}).get(role)
            if entry is not None and entry.tensor.ndim == 2:
                return len(entry.tensor)
    return max([layout.vocab_size, *(max(tokens[name]) + 1 for name in names if name in tokens)])


def tie_embeddings(
    config: PeftConfig,
    stored: StoredModules,
    selections: dict[str, Selection],
    tokens: TokensByModule,
    layout: ModelLayout,
) -> None:
    """On a tied base, give both sides what PEFT would load into the parameters that they share."""
    if not _tied(layout):
        return
    names = (layout.token_embedding, LM_HEAD)
    embedding, head = sides = [stored.setdefault(name, {}) for name in names]

    saved_names = (entry.rpartition(".")[2] for entry in config.targeting.saved)
    if config.ensure_weight_tying and any(name in _TIE_NAMES for name in saved_names):
        for name in names:
            selections[name] = selections[name]._replace(saved=True, targeted=False)
        _share(embedding, Role.WEIGHT, head, Role.WEIGHT)
    elif config.ensure_weight_tying and _targets_embeddings(config):
        for name in names:
            selections[name] = selections[name]._replace(targeted=True)
        _share(embedding, Role.EMBEDDING_A, head, Role.B, transposed=True)
        _share(embedding, Role.EMBEDDING_B, head, Role.A, transposed=True)

    # A weight outside `modules_to_save` goes into the base's one parameter, so both sides see it.
    for name, side in zip(names, sides, strict=True):
        if not selections[name].saved and Role.WEIGHT in side:
            _share(side, Role.WEIGHT, side, Role.INNER_WEIGHT)
            del side[Role.WEIGHT]
    _share(embedding, Role.INNER_WEIGHT, head, Role.INNER_WEIGHT)

    if names[0] in tokens and tokens[names[0]] == tokens[LM_HEAD]:
        _share(embedding, Role.ROWS, head, Role.ROWS)
    for name in names:
        if not stored[name]:
            del stored[name]


def check_resized(deltas: Mapping[str, ModuleDelta], vocab_size: int, layout: ModelLayout) -> None:
    """Resizing makes random rows, so the file has to say what each of them became."""
    if vocab_size > layout.vocab_size and not layout.takes_added_tokens:
        raise AdapterError(
            f"it adds tokens, and {layout.name} has an embedding of each token for every layer, "
            "which raylora cannot extend; merge it into the base with PEFT"
        )
    sides = {name: deltas.get(name, ModuleDelta()) for name in _vocabulary_modules(layout)}
    for name, delta in sides.items():
        if delta.weight is not None or vocab_size == layout.vocab_size:
            continue
        if vocab_size > layout.vocab_size:
            added = sum(token >= layout.vocab_size for token in delta.token_ids)
            complete, what = added == vocab_size - layout.vocab_size, "new rows"
        else:
            # PEFT saves both sides after a resize, unless one has LoRA. Otherwise a short
            # weight is a wrong shape, and not a smaller vocabulary.
            complete, what = any(side.rank for side in sides.values()), "rows"
        if not complete:
            raise AdapterError(
                f"by its shapes it has {vocab_size} tokens and the base {layout.vocab_size}, but "
                f"the {what} of {name} are missing; check that this is its base, or train with "
                f"{name.rpartition('.')[2]!r} in modules_to_save"
            )


def _vocabulary_modules(layout: ModelLayout) -> list[str]:
    return [name for name in (layout.token_embedding, LM_HEAD) if name in layout.modules]


def _tied(layout: ModelLayout) -> bool:
    return layout.tied and LM_HEAD in layout.modules


def _targets_embeddings(config: PeftConfig) -> bool:
    targeting = config.targeting
    if isinstance(targeting.targets, frozenset):
        return any(entry.rpartition(".")[2] in _TIE_NAMES for entry in targeting.targets)
    return not targeting.all_linear and any(s.targeted for s in select(targeting, _TIE_NAMES))


def _share(
    first: dict[Role, Stored],
    first_role: Role,
    second: dict[Role, Stored],
    second_role: Role,
    transposed: bool = False,
) -> None:
    """Make two entries one tensor, whichever of them the file has."""

    def mirrored(entry: Stored) -> Stored:
        return (
            Stored(entry.key, entry.tensor.t()) if transposed and entry.tensor.ndim == 2 else entry
        )

    if first_role in first:
        shared = mirrored(first[first_role])
        if second_role in second:
            require_equal(shared, second[second_role], _UNTIE)
        second[second_role] = shared
    elif second_role in second:
        first[first_role] = mirrored(second[second_role])
