"""Opens object stores: pyarrow's clients, with Ray's spellings and a bound on their patience."""

import os
from urllib.parse import SplitResult, parse_qs, urlsplit

from pyarrow import fs

# With the AWS client's backoff, a silent store fails in about 45 s, and one that refuses in 25 s.
S3_ATTEMPTS = 7
S3_TIMEOUT_S = 3
GCS_RETRY_S = 45
# A URI can set these, and `S3FileSystem(...)` cannot.
_URI_ONLY_OPTIONS = {"tls_ca_dir_path", "tls_verify_certificates", "smart_defaults"}


def open_store(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system, and the path in it."""
    store, path = fs.FileSystem.from_uri(pyarrow_uri(uri))
    return _bounded_s3(store, urlsplit(uri)) if store.type_name == "s3" else store, path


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


def _bounded_s3(store: fs.FileSystem, uri: SplitResult) -> fs.FileSystem:
    anonymous = (uri.username, uri.password) == ("anonymous", None)
    if _URI_ONLY_OPTIONS & parse_qs(uri.query).keys() and not anonymous:
        return store
    # A URI cannot set retries, so the client is made again from what pyarrow read in it.
    _, (options,) = store.__reduce__()
    options.update(
        retry_strategy=fs.AwsStandardS3RetryStrategy(S3_ATTEMPTS),
        connect_timeout=S3_TIMEOUT_S,
        request_timeout=S3_TIMEOUT_S,
        force_virtual_addressing=os.environ.get("AWS_S3_ADDRESSING_STYLE") == "virtual",
    )
    if anonymous:
        options.update(anonymous=True, access_key=None, secret_key=None, session_token=None)
    return fs.S3FileSystem(**options)
