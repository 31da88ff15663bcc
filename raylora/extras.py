"""Optional dependencies, which are installed as extras."""

from importlib.util import find_spec

from raylora.errors import ConfigError


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(
            f"{purpose} needs a library of the extra raylora[{extra}]: pip install {module}"
        )
