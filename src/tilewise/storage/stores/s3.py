"""What tensorstore cannot do on S3, through botocore.

It lists only every key below a prefix, which is every chunk. And it misspells the header by which a requester
agrees to pay, as `x-amz-requester-payer`.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tilewise.storage.stores.requests import AT_ONCE, REQUESTS, Answer, range_header

_FAULTS = {403: "PERMISSION_DENIED", 416: "OUT_OF_RANGE"}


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
        return REQUESTS.get().submit(self._read, self._path + key, byte_range or slice(None))

    def write(self, key: str, value: bytes | None) -> Future[None]:
        """None deletes the key."""
        return REQUESTS.get().submit(self._write, self._path + key, value)

    def _read(self, key: str, part: slice) -> Answer:
        span = {"Range": header} if (header := range_header(part)) else {}
        with self._asking() as client:
            try:
                if part.stop == (part.start or 0):
                    client.head_object(Key=key, **self._shared)
                    return Answer("value")
                found = client.get_object(Key=key, **span, **self._shared)
                return Answer("value", found["Body"].read(), found.get("ETag"))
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
        max_pool_connections=AT_ONCE,
    )
    return session.create_client("s3", given.get("region"), endpoint_url=given.get("endpoint"), config=config)
