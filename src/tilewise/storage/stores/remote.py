"""`storage_options` and URLs, as tensorstore's key-value stores take them."""

import tempfile
from collections.abc import Mapping
from functools import cache
from typing import IO, Any
from urllib.parse import urlsplit

_NAMES = ("endpoint", "region", "anonymous", "profile", "key", "secret", "token", "timeout")
# What fsspec and boto3 call them.
_SYNONYMS = {
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "anonymous",
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
}


def clean_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`storage_options` under our own names. Messages show no value, since it may be a secret."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a dict with keys from {_NAMES}.")
    given = dict(options or {})
    given |= given.pop("client_kwargs", {})
    cleaned = {_SYNONYMS.get(name, name): value for name, value in given.items() if value is not None}
    if unknown := sorted(set(cleaned) - set(_NAMES)):
        raise ValueError(f"Unknown storage_options {unknown}. The known ones are {list(_NAMES)}.")
    if ("key" in cleaned) != ("secret" in cleaned):
        raise ValueError('storage_options needs both "key" and "secret", or neither.')
    if "@" in urlsplit(cleaned.get("endpoint", "")).netloc:
        raise ValueError('The endpoint holds a password. Pass it as storage_options "key" and "secret".')
    return cleaned


def check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("s3", "http", "https"):
        raise ValueError(f"{parts.scheme}:// is not supported. Use a local path, s3://, http:// or https://.")
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            f"The {parts.scheme}:// URL holds a password or a query, which would end up in messages. "
            "Remove it; S3 credentials go in the environment, a profile or storage_options."
        )


def kvstore_spec(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if not url.startswith("s3://"):
        return {"driver": "http", "base_url": url + "/"}
    bucket, _, path = url.removeprefix("s3://").partition("/")
    spec: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": path and path + "/"}
    if "endpoint" in options:
        spec["endpoint"] = options["endpoint"].rstrip("/")
    if "region" in options:
        spec["aws_region"] = options["region"]
    if options.get("anonymous"):
        spec["aws_credentials"] = {"type": "anonymous"}
    elif "key" in options:
        file = _credentials_file(options["key"], options["secret"], options.get("token"))
        path = f"/dev/fd/{file.fileno()}"
        spec["aws_credentials"] = {"type": "profile", "profile": "tilewise", "credentials_file": path}
    elif "profile" in options:
        spec["aws_credentials"] = {"type": "profile", "profile": options["profile"]}
    return spec


@cache
def _credentials_file(key: str, secret: str, token: str | None) -> IO[str]:
    """tensorstore takes keys only from a file. This one has no name, and goes with the process."""
    file = tempfile.TemporaryFile("w")  # noqa: SIM115
    file.write(f"[tilewise]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    file.write(f"aws_session_token={token}\n" if token else "")
    file.seek(0)
    return file
