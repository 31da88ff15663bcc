"""The syntax of locations: telling paths, Hub ids and URIs apart, and joining names to them."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from raylora.errors import AdapterError

_URI = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://"
    r"(?P<authority>[^/?]*)(?P<path>[^?]*)(?P<query>\?.*)?",
    re.DOTALL,
)
_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<subfolder>.*))?",
    re.ASCII,
)
_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/[0-9a-f]{40}")
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^@\s]*@")
_SECRET_OPTION = re.compile(r"([?&][\w-]*(?:sig|secret|token|key|password)[\w-]*=)[^&\s']*", re.I)


@dataclass(frozen=True)
class LocalPath:
    path: str


@dataclass(frozen=True)
class HubPath:
    repo: str
    revision: str | None
    subfolder: str


@dataclass(frozen=True)
class StorePath:
    # The URI with no path: what pyarrow needs to make the file system.
    store: str
    path: str


Location = LocalPath | HubPath | StorePath


class Either(str):
    """A location that stands for `otherwise` if it turns out to be no folder."""

    otherwise: str


def is_uri(location: str) -> bool:
    return _URI.fullmatch(location) is not None


def parse(location: str) -> Location:
    if "\0" in location:
        raise AdapterError("a location cannot hold a NUL character")
    uri = _URI.fullmatch(location)
    if uri is None:
        # A mistyped path under a folder that exists must not become a question to the Hub.
        if _HUB_ID.fullmatch(location) and not os.path.isdir(location.partition("/")[0]):
            return _hub_path(location)
        return LocalPath(os.path.abspath(os.path.expanduser(location)))
    scheme, authority, path, query = uri.groups(default="")
    scheme = scheme.lower()
    if scheme == "hf":
        return _hub_path(authority + path)
    if scheme == "file":
        if authority not in ("", "localhost"):
            raise AdapterError("a file URI needs an absolute path, as in file:///data/adapters")
        return LocalPath(os.path.abspath(unquote(path) or "/"))
    if scheme in ("http", "https"):
        raise AdapterError(
            "web addresses are not read; give a folder, an object-store URI such as "
            "s3://bucket/folder, or a Hub id such as org/repo"
        )
    if not authority and scheme in ("s3", "gs", "gcs"):
        raise AdapterError(f"the URI names no bucket, as in {scheme}://bucket/folder")
    return StorePath(f"{scheme}://{authority}/{query}", unquote(path).strip("/"))


def _hub_path(text: str) -> HubPath:
    match = _HUB_ID.fullmatch(text)
    if match is None:
        raise AdapterError("a Hub id is org/repo, org/repo@revision or org/repo@revision/folder")
    revision = unquote(match["revision"]) if match["revision"] else None
    return HubPath(match["repo"], revision, unquote(match["subfolder"] or "").strip("/"))


def join(root: str, name: str) -> str:
    """The location of `name` under `root`. A URI keeps its query, and the name cannot add one."""
    uri = _URI.fullmatch(root)
    if uri is None:
        if isinstance(parse(root), HubPath):
            return join(f"hf://{root}", name)
        return os.path.join(root, name)
    scheme, authority, path, query = uri.groups(default="")
    return f"{scheme}://{authority}{path.rstrip('/')}/{quote(name, safe='/=')}{query}"


def last_name(location: str) -> str:
    match parse(location):
        case LocalPath(path):
            return os.path.basename(path) or path
        case HubPath(repo, _, subfolder):
            return subfolder.rpartition("/")[2] or repo
        case StorePath(store, path):
            return path.rpartition("/")[2] or redact(store)


def model_name(source: str) -> str:
    """For messages: the Hub id of a snapshot in the Hub's cache, and anything else as it is."""
    snapshot = _SNAPSHOT.fullmatch(source)
    return snapshot["repo"].replace("--", "/") if snapshot else source


def redact(text: str) -> str:
    """Hides the credentials of any URI in `text`: messages end up in logs and output files."""
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


def public_name(text: str) -> str:
    """A URI without its credentials and options, fit to be shown and saved."""
    if not is_uri(text):
        return text
    return re.sub(r"(?<=://)[^/@]*:[^@]*@", "", text.partition("?")[0]).rstrip("/")


def absolute(location: str) -> str:
    """For workers, which have their own working folder. A Hub id or a URI stays as it is."""
    path = os.path.expanduser(location)
    return os.path.abspath(path) if os.path.exists(path) else location
