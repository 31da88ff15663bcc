"""The names that a server answers to. No other name reaches the engine."""

import asyncio
import os
from contextlib import aclosing, suppress
from dataclasses import replace

from raylora.adapters.files import CONFIG_FILE
from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources
from raylora.errors import AdapterError, ConfigError
from raylora.server.protocol import CHECK, ApiError, Backend, Json, Target, no_such_model
from raylora.server.settings import ServerSettings
from raylora.storage.uris import absolute, redact
from raylora.values import shown

_MAX_LOADED_NAMES = 100_000


class Catalog:
    def __init__(self, settings: ServerSettings) -> None:
        self.base_names = settings.base_names
        modules, root = settings.lora_modules or {}, settings.adapters
        self._modules = AdapterNames("", None, modules)
        self._module_names = [*map(str, modules)]
        try:
            self._folders = AdapterNames("", root, {})
        except ConfigError as error:
            raise ConfigError(str(error).replace("dynamic_lora_loading_path", "adapters")) from None
        self._root = None if root is None else absolute(os.fspath(root))
        # Changes made at run time: a name's folder under the root, or None once it is unloaded.
        self._changes: dict[str, str | None] = {}
        self._listing = asyncio.Lock()
        for name in self.base_names:
            in_root = self._folder(name, name) and os.path.isfile(
                f"{self._root}/{name}/{CONFIG_FILE}"
            )
            if name in modules or in_root:
                raise ConfigError(
                    f"{name!r} is the name of the base model and of an adapter; give the base "
                    "another with --served-model-name"
                )

    def find(self, name: object) -> Target:
        """Whether a folder under the root holds an adapter, only the engine can tell."""
        if not isinstance(name, str):
            raise no_such_model(name)
        if name in self.base_names:
            return Target(name, None)
        if name in self._changes:
            target = self._folder(name, self._changes[name] or "")
        else:
            target = _exactly(self._modules, name, name) or self._folder(name, name)
        if target is None:
            raise no_such_model(name)
        return target

    async def adapter_names(self) -> list[str]:
        async with self._listing:
            found = await asyncio.to_thread(self._folder_names)
        names = dict.fromkeys([*self._module_names, *self._changes, *found])
        return [name for name in names if self._changes.get(name, name) is not None]

    async def check_modules(self, backend: Backend) -> None:
        """An adapter that the command line names must not wait for a request to be refused."""
        for name in self._module_names:
            target = self.find(name)
            try:
                await check(backend, target)
            except ApiError as error:
                where = redact(target.lora_request.lora_path) if target.lora_request else ""
                cause = f"no adapter is at {where}" if error.status == 404 else error.message
                raise ConfigError(f"lora_modules {name!r}: {cause}") from None

    async def load(self, name: str, path: str, replaces: bool, backend: Backend) -> Json:
        """Gives a name to a folder under the root, once the engine has loaded it."""
        relative = self._relative(path)
        target = self._folder(name, relative)
        if target is None:
            message = f"lora_path {shown(redact(path))} is no folder inside the adapter root"
            raise ApiError(400, "invalid_request", message, "lora_path")
        self._check_free(name, replaces)
        if not replaces and name != relative and await self._is_known(name, backend):
            raise _bad_name(f"a folder has the name {shown(name)}; set load_inplace to replace it")
        try:
            loaded = await check(backend, target)
        except ApiError as error:
            if error.status != 404:
                raise
            message = f"no adapter is at lora_path {shown(redact(path))}"
            raise ApiError(404, "adapter_not_found", message, "lora_path") from None
        self._check_free(name, replaces)  # Another request may have taken it meanwhile.
        self._changes[name] = relative
        return loaded

    async def unload(self, name: str, backend: Backend) -> None:
        """The name is unknown from now on, even if a folder has it. Running requests finish."""
        target = self.find(name)
        if target.lora_request is None:
            raise _bad_name("the base model cannot be unloaded")
        if name not in self._changes and name not in self._module_names:
            await check(backend, target)
        self._changes[name] = None

    async def _is_known(self, name: str, backend: Backend) -> bool:
        try:
            await check(backend, self.find(name))
        except ApiError as error:
            if error.status >= 500:
                raise
            return error.status != 404
        return True

    def _check_free(self, name: str, replaces: bool) -> None:
        is_taken = self._changes.get(name, name if name in self._module_names else None)
        if not name or name in self.base_names:
            problem = "lora_name cannot be empty, or a name of the base model"
        elif is_taken and not replaces:
            problem = f"{shown(name)} is loaded already; set load_inplace to replace it"
        elif name not in self._changes and len(self._changes) >= _MAX_LOADED_NAMES:
            problem = f"a server remembers at most {_MAX_LOADED_NAMES:,} loaded names"
        else:
            return
        raise _bad_name(problem)

    def _relative(self, path: str) -> str:
        """vLLM's clients send a whole path."""
        return path.removeprefix(f"{str(self._root).rstrip('/')}/").rstrip("/")

    def _folder(self, name: str, relative: str) -> Target | None:
        # A second spelling of a folder's name would outlive the unloading of the first.
        if not self._root or relative.endswith("/"):
            return None
        return _exactly(self._folders, relative, name)

    def _folder_names(self) -> list[str]:
        if self._root is None:
            return []
        with suppress(AdapterError):  # It is empty, or its store is down.
            return [name for name, at in AdapterSources().find(self._root) if at != self._root]
        return []


async def check(backend: Backend, target: Target) -> Json:
    async with aclosing(backend.answer(CHECK, {}, target)) as answers:
        return await anext(answers)


def _bad_name(problem: str) -> ApiError:
    return ApiError(400, "invalid_request", problem, "lora_name")


def _exactly(names: AdapterNames, key: str, label: str) -> Target | None:
    """Without the leeway that a table's cell gets, where "" is the base and "7.0" is 7."""
    with suppress(AdapterError):
        found = names.resolve(key)
        if found is not None and found.lora_name == key:
            return Target(label, replace(found, lora_name=label, lora_path=str(found.lora_path)))
    return None
