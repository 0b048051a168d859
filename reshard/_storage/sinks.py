"""Files that take their bytes as numbered parts: on a mount, or as an upload."""

import io
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from reshard._core.errors import Error, StoreError
from reshard._core.sizes import MIB
from reshard._storage import files, stores, writing
from reshard._storage.writing import SequentialWriter

_LEAST_S3_PART, _MOST_S3_PARTS = 5 * MIB, 10_000


class Sink:
    """Where the numbered parts of one file go."""

    needs_order = True
    """Whether parts must come in order. If not, they may be written by several threads at once."""

    def write(self, number: int, part: memoryview) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the file, once it has all its parts."""

    def abandon(self) -> None:
        """Clear away a file that will not be completed."""


def least_part(path: str, size: int) -> int:
    """Return the smallest part that the store takes for a file of this size."""
    if not _is_s3(path):
        return 1
    return max(min(size, _LEAST_S3_PART), -(-size // _MOST_S3_PARTS), 1)


def open_sink(path: str, parts: int) -> Sink:
    if not files.is_url(path):
        writing.make_folder(files.parent(path))
        return _File(path)
    if parts == 1:
        return _Object(path)
    return _Multipart(path) if _is_s3(path) else _Stream(path)


def abort_uploads(folder: str, names: set[str]) -> None:
    """Abort the uploads that a killed job left, whose parts are billed until then."""
    if not _is_s3(folder):
        return
    bucket, _, prefix = folder.partition("://")[2].partition("/")
    keys, markers = {files.join(prefix, name) for name in names}, dict[str, str]()
    call = partial(_call_s3, folder, Bucket=bucket)
    with suppress(StoreError):  # A policy may forbid listing them.
        while True:
            page = call("list_multipart_uploads", Prefix=prefix, **markers)
            for upload in page.get("Uploads", ()):
                if upload["Key"] in keys:
                    call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
            if not page.get("IsTruncated"):
                return
            markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}


def _is_s3(path: str) -> bool:
    return path.startswith("s3://")


def _call_s3(url: str, method: str, **arguments: Any) -> Any:
    return stores.attempt_write(url, lambda system: system.call_s3(method, **arguments))


class _File(Sink):
    def __init__(self, path: str) -> None:
        self._writer = SequentialWriter(path)

    def write(self, number: int, part: memoryview) -> None:
        self._writer.append(part)

    def finish(self) -> None:
        self._writer.sync()
        self._writer.close()
        writing.sync_folder(files.parent(self._writer.path))

    def abandon(self) -> None:
        with suppress(Error):
            self._writer.close()
            writing.remove(self._writer.path)


class _Object(Sink):
    needs_order = False

    def __init__(self, url: str) -> None:
        self._url = url

    def write(self, number: int, part: memoryview) -> None:
        stores.put(self._url, bytes(part))


class _Multipart(Sink):
    needs_order = False

    def __init__(self, url: str) -> None:
        self._url, self._tags, self._size = url, dict[int, str](), dict[int, int]()
        bucket, _, key = url.partition("://")[2].partition("/")
        self._upload = {"Bucket": bucket, "Key": key}
        tries = count()

        def create(system: Any) -> Any:
            if next(tries):  # If only the answer was lost, there is an upload that nobody knows.
                abort_uploads(files.parent(url), {files.basename(url)})
            return system.call_s3("create_multipart_upload", **self._upload)

        self._upload["UploadId"] = stores.attempt_write(url, create)["UploadId"]

    def write(self, number: int, part: memoryview) -> None:
        request = {**self._upload, "PartNumber": number + 1, "ContentLength": len(part)}

        def upload(system: Any) -> Any:
            # aiohttp would copy `bytes` once more. Each try needs a stream that is at its start.
            with io.BytesIO(part) as body:
                return system.call_s3("upload_part", **request, Body=body)

        answer = stores.attempt_write(self._url, upload)
        self._tags[number + 1], self._size[number] = answer["ETag"], len(part)

    def finish(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StoreError:
            # If only the answer was lost, the retry finds no upload, and the object is there.
            found = stores.fresh_listing(files.parent(self._url)).get(files.basename(self._url))
            if found is None or found.size != sum(self._size.values()):
                raise

    def abandon(self) -> None:
        with suppress(Error):
            self._call("abort_multipart_upload")

    def _call(self, method: str, **arguments: Any) -> Any:
        return _call_s3(self._url, method, **self._upload, **arguments)


class _Stream(Sink):
    """Google's resumable upload, which gcsfs retries itself."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._file = stores.attempt_write(
            url, lambda system: system.open(url, "wb", block_size=4 * MIB)
        )

    def write(self, number: int, part: memoryview) -> None:
        self._do(self._file.write, part)

    def finish(self) -> None:
        self._do(self._file.close)

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.discard()
        self._file.closed = True  # Or collecting it would publish what it has.

    def _do(self, call: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as cause:
            raise StoreError(f"Cannot write {self._url}: {type(cause).__name__}.") from cause
