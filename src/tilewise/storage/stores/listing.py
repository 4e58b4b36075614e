"""The names directly below a prefix on S3. tensorstore can only list every key below it, which is every chunk."""

import os
from functools import lru_cache
from typing import Any

from tilewise.storage.stores.bulk import StoreSpec


def s3_children(where: StoreSpec) -> list[str]:
    from botocore import exceptions

    bucket, _, path = where.url.removeprefix("s3://").partition("/")
    prefix, names = path and path + "/", set[str]()
    payer = {"RequestPayer": "requester"} if dict(where.options).get("requester_pays") else {}
    try:
        pages = _client(where.options, where.timeout, os.getpid()).get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/", **payer):
            names.update(item["Key"] for item in page.get("Contents", ()))
            names.update(item["Prefix"] for item in page.get("CommonPrefixes", ()))
    except exceptions.ClientError as error:
        # The rest of the server's answer may echo the request's credentials.
        kind = PermissionError if error.response["ResponseMetadata"]["HTTPStatusCode"] == 403 else OSError
        raise kind(f"{where.url} cannot be listed: {error.response['Error'].get('Code')}.") from None
    except (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError):
        raise where.timed_out() from None
    except exceptions.BotoCoreError as error:
        _client.cache_clear()
        raise OSError(f"{where.url} cannot be listed: {error}") from None
    return sorted({name.removeprefix(prefix).rstrip("/") for name in names} - {""})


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
    )
    return session.create_client("s3", given.get("region"), endpoint_url=given.get("endpoint"), config=config)
