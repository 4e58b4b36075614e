"""What tensorstore cannot do on S3, through botocore.

It lists only every key below a prefix, which is every chunk. And it misspells the header by which a requester
agrees to pay, as `x-amz-requester-payer`.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tilewise.runtime.forks import PerProcess

_AT_ONCE = 32
_REQUESTS = PerProcess(partial(ThreadPoolExecutor, _AT_ONCE, "tilewise-s3"))
_FAULTS = {403: "PERMISSION_DENIED", 416: "OUT_OF_RANGE"}


class Answer(NamedTuple):
    state: str
    value: bytes = b""


class Prefix:
    """The keys below an `s3://` URL. It answers, and fails, as tensorstore's `KvStore` does."""

    def __init__(self, url: str, options: tuple[tuple[str, Any], ...], timeout: float) -> None:
        bucket, _, path = url.removeprefix("s3://").partition("/")
        self._path, self._reaching = path and path + "/", (options, timeout)
        self._shared = {"Bucket": bucket}
        if dict(options).get("requester_pays"):
            self._shared["RequestPayer"] = "requester"

    def names(self, deep: bool) -> list[str]:
        """Every key, or only the names directly below."""
        found, level = set[str](), {} if deep else {"Delimiter": "/"}
        with self._asking() as client:
            for page in client.get_paginator("list_objects_v2").paginate(
                Prefix=self._path, **level, **self._shared
            ):
                found.update(item["Key"] for item in page.get("Contents", ()))
                found.update(item["Prefix"] for item in page.get("CommonPrefixes", ()))
        return sorted({name.removeprefix(self._path).rstrip("/") for name in found} - {""})

    def read(self, key: str, byte_range: slice | None = None) -> Future[Answer]:
        return _REQUESTS.get().submit(self._read, self._path + key, byte_range or slice(None))

    def write(self, key: str, value: bytes | None) -> Future[None]:
        """None deletes the key."""
        return _REQUESTS.get().submit(self._write, self._path + key, value)

    def _read(self, key: str, part: slice) -> Answer:
        start, span = part.start or 0, {}
        if start or part.stop:
            last = "" if part.stop is None else part.stop - 1
            span = {"Range": f"bytes={start}" if start < 0 else f"bytes={start}-{last}"}
        with self._asking() as client:
            try:
                if start == part.stop:
                    client.head_object(Key=key, **self._shared)
                    return Answer("value")
                return Answer("value", client.get_object(Key=key, **span, **self._shared)["Body"].read())
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                    raise
        return Answer("missing")

    def _write(self, key: str, value: bytes | None) -> None:
        with self._asking() as client:
            if value is None:
                client.delete_object(Key=key, **self._shared)
            else:
                client.put_object(Key=key, Body=value, **self._shared)

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        from botocore import exceptions

        try:
            yield _client(*self._reaching, os.getpid())
        except exceptions.ClientError as error:
            # The rest of the server's answer may echo the request's credentials.
            fault = _FAULTS.get(error.response["ResponseMetadata"]["HTTPStatusCode"], "FAILED")
            raise ValueError(f"{fault}: {error.response['Error'].get('Code')}") from None
        except (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError):
            raise TimeoutError from None
        except exceptions.BotoCoreError as error:
            _client.cache_clear()
            raise ValueError(str(error)) from None


@lru_cache(8)
def _client(options: tuple[tuple[str, Any], ...], timeout: float, pid: int) -> Any:
    """`pid` keeps a forked child off its parent's connections."""
    import botocore.config
    import botocore.session

    given = dict(options)
    session = botocore.session.Session(profile=given.get("profile"))
    if "key" in given:
        session.set_credentials(given["key"], given["secret"], given.get("token"))
    unsigned = given.get("anonymous") or session.get_credentials() is None
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if unsigned else "s3v4",
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"mode": "standard"},
        max_pool_connections=_AT_ONCE,
    )
    return session.create_client("s3", given.get("region"), endpoint_url=given.get("endpoint"), config=config)
