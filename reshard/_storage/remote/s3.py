"""S3, through s3fs.

Its `info` and `ls` also ask about the folder above, which credentials for one prefix may not.
"""

from collections.abc import Iterator
from typing import Any

from fsspec.asyn import sync
from s3fs import S3FileSystem

from reshard._storage.info import Info
from reshard._storage.remote.contract import (
    PIECE,
    Client,
    Fault,
    Take,
    configured,
    fault_of_answer,
    fault_of_exception,
    is_on,
    range_header,
)

_PROTOCOLS = ("s3", "s3a")
_CONFIG = {"max_pool_connections": 64, "read_timeout": 60, "retries": {"total_max_attempts": 1}}
_PASSING_CODES = ("BadDigest", "IncompleteBody", "OperationAborted", "RequestTimeout", "SlowDown")
"""Codes that another try may cure, though their status says otherwise."""
_DENYING_CODES = ("ExpiredToken", "InvalidToken")


class S3(Client):
    advice = (
        "Check the name and the credentials (AWS_PROFILE or AWS_ACCESS_KEY_ID), which need "
        "s3:ListBucket and s3:GetObject on the prefix, and to write also s3:PutObject and "
        "s3:DeleteObject. For a requester-pays bucket set FSSPEC_S3_REQUESTER_PAYS=true. A public "
        "one needs no credentials, and FSSPEC_S3_ANON=true skips the search for them."
    )

    @staticmethod
    def prefers_anonymity() -> bool:
        return is_on(configured(*_PROTOCOLS).get("anon"))

    def __init__(self, is_anonymous: bool) -> None:
        settings = configured(*_PROTOCOLS)
        self._system = S3FileSystem(
            anon=is_anonymous,
            requester_pays=is_on(settings.get("requester_pays")),
            config_kwargs=_CONFIG | settings.get("config_kwargs", {}),
            skip_instance_cache=True,
            use_listings_cache=False,
        )
        self._system.retries, self._payer = 1, self._system.req_kw

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        return self._system.call_s3(method, self._payer, **self._address(url), **arguments)

    def pages(self, method: str, url: str, *markers: str, **arguments: Any) -> Iterator[Any]:
        """Yield the pages of a listing of `url/`. `markers` are what leads to the next."""
        bucket, key = self._address(url).values()
        arguments |= {"Bucket": bucket, "Prefix": key and f"{key}/"}
        while True:
            yield (page := self._system.call_s3(method, self._payer, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments |= {name: page[f"Next{name}"] for name in markers}

    def key_of(self, url: str) -> str:
        return self._address(url)["Key"]

    def info(self, url: str) -> Info:
        found = self.call("head_object", url)
        return Info(False, found["ContentLength"], _stamp(found))

    def entries(self, url: str, is_deep: bool = False) -> Iterator[tuple[str, Info]]:
        skipped = len(key) + 1 if (key := self.key_of(url)) else 0
        depth = {} if is_deep else {"Delimiter": "/"}
        for page in self.pages("list_objects_v2", url, "ContinuationToken", **depth):
            for found in page.get("Contents", ()):
                yield found["Key"][skipped:], Info(False, found["Size"], _stamp(found))
            for found in page.get("CommonPrefixes", ()):
                yield found["Prefix"][skipped:-1], Info(True, 0)

    def read(self, url: str, start: int, stop: int, take: Take) -> None:
        async def stream() -> None:
            request = {**self._address(url), "Range": range_header(start, stop)}
            body = (await self._system._call_s3("get_object", self._payer, **request))["Body"]
            try:
                while piece := await body.read(PIECE):
                    take(piece)
            finally:
                body.close()

        sync(self._system.loop, stream)

    def put(self, url: str, content: bytes) -> None:
        self.call("put_object", url, Body=content)

    def remove(self, url: str) -> None:
        self.call("delete_object", url)

    def fault_of(self, cause: Exception) -> Fault:
        answer = getattr(cause.__cause__, "response", None)
        if not isinstance(answer, dict):
            return fault_of_exception(cause)
        about, code = answer["ResponseMetadata"], answer["Error"].get("Code", "")
        words = ": ".join(filter(None, [code.strip("0123456789"), answer["Error"].get("Message")]))
        fault = fault_of_answer(about["HTTPStatusCode"], words, about.get("HTTPHeaders", {}))
        fault.is_passing |= code in _PASSING_CODES
        fault.is_denial |= code in _DENYING_CODES
        return fault

    def _address(self, url: str) -> dict[str, str]:
        bucket, key, _ = self._system.split_path(url)  # A bucket may be an ARN, with a slash.
        return {"Bucket": bucket, "Key": key}


def _stamp(found: dict[str, Any]) -> str:
    return str(found.get("ETag") or found.get("LastModified", ""))
