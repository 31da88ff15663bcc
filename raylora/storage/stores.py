"""Opens object stores: pyarrow's clients, with Ray's spellings and a bound on their patience."""

import os
from urllib.parse import SplitResult, parse_qs, urlsplit

from pyarrow import fs

# With the AWS client's backoff, a silent store fails in about 70 s, and one that refuses in 30 s.
S3_ATTEMPTS = 7
S3_TIMEOUT_S = 5
GCS_RETRY_S = 45
# A URI can set these, and `S3FileSystem(...)` cannot.
_URI_ONLY_OPTIONS = {"tls_ca_dir_path", "tls_verify_certificates", "smart_defaults"}
_TIMEOUT_OPTION = "request_timeout"


def open_store(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system, and the path in it."""
    parts = urlsplit(uri)
    return _open_s3(parts) if parts.scheme == "s3" else fs.FileSystem.from_uri(pyarrow_uri(uri))


def pyarrow_uri(uri: str) -> str:
    parts = urlsplit(uri)
    if parts.scheme == "azure":
        # pyarrow takes `container@` only before a dfs host, and finds the blob host from that.
        host = parts.netloc.replace(".blob.core.windows.net", ".dfs.core.windows.net")
        if "@" not in host:
            raise ValueError("write it as azure://container@account.blob.core.windows.net/folder")
        return parts._replace(scheme="abfss", netloc=host).geturl()
    if parts.scheme in ("gs", "gcs") and "retry_limit_seconds" not in parse_qs(parts.query):
        return f"{uri}{'&' if '?' in uri else '?'}retry_limit_seconds={GCS_RETRY_S}"
    return uri


def _open_s3(uri: SplitResult) -> tuple[fs.FileSystem, str]:
    query = parse_qs(uri.query)
    timeout = query.get(_TIMEOUT_OPTION, [str(S3_TIMEOUT_S)])[-1]
    if not timeout.isdecimal() or not 0 < int(timeout) <= 3600:
        raise ValueError(f"{_TIMEOUT_OPTION} must be 1 to 3600 whole seconds, not {timeout!r}")
    others = (item for item in uri.query.split("&") if item.partition("=")[0] != _TIMEOUT_OPTION)
    store, path = fs.FileSystem.from_uri(uri._replace(query="&".join(others)).geturl())
    anonymous = (uri.username, uri.password) == ("anonymous", None)
    if _URI_ONLY_OPTIONS & query.keys() and not anonymous:
        return store, path
    # pyarrow reads no retries or timeouts in a URI, so the client is made again from its options.
    _, (options,) = store.__reduce__()
    options.update(
        retry_strategy=fs.AwsStandardS3RetryStrategy(S3_ATTEMPTS),
        connect_timeout=int(timeout),
        request_timeout=int(timeout),
    )
    # These two are Ray's.
    if os.environ.get("AWS_S3_ADDRESSING_STYLE") == "virtual":
        options.update(force_virtual_addressing=True)
    if anonymous:
        options.update(anonymous=True, access_key=None, secret_key=None, session_token=None)
    return fs.S3FileSystem(**options), path
