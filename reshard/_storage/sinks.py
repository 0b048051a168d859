"""Files that take their bytes as numbered parts: on a mount, or as an upload."""

import io
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from reshard._core.errors import Error, StoreError
from reshard._core.sizes import KIB, MIB
from reshard._storage import files, stores, writing
from reshard._storage.remote.contract import Fault
from reshard._storage.writing import SequentialWriter

_LEAST_S3_PART, _MOST_S3_PARTS = 5 * MIB, 10_000
_GOOGLES_UNIT = 256 * KIB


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
    return _Multipart(path) if _is_s3(path) else _Resumable(path)


def abort_uploads(folder: str, names: set[str]) -> None:
    """Abort the uploads that a killed job left, whose parts are billed until then."""
    if not _is_s3(folder):
        return

    def unfinished(client: Any) -> list[tuple[str, str]]:
        urls = {client.key_of(url): url for url in (files.join(folder, name) for name in names)}
        pages = client.pages("list_multipart_uploads", folder, "KeyMarker", "UploadIdMarker")
        uploads = (upload for page in pages for upload in page.get("Uploads", ()))
        return [(urls[one["Key"]], one["UploadId"]) for one in uploads if one["Key"] in urls]

    with suppress(StoreError):  # The right to list them is for a whole bucket, and often withheld.
        for url, upload in stores.attempt_write(folder, unfinished):
            _call_s3(url, "abort_multipart_upload", UploadId=upload)


def _is_s3(path: str) -> bool:
    return path.startswith("s3://")


def _call_s3(url: str, method: str, **arguments: Any) -> Any:
    return stores.attempt_write(url, lambda client: client.call(method, url, **arguments))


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
            self._writer.discard()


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
        tries = count()

        def create(client: Any) -> Any:
            if next(tries):  # If only the answer was lost, there is an upload that nobody knows.
                abort_uploads(files.parent(url), {files.basename(url)})
            return client.call("create_multipart_upload", url)

        self._upload = {"UploadId": stores.attempt_write(url, create)["UploadId"]}

    def write(self, number: int, part: memoryview) -> None:
        request = {**self._upload, "PartNumber": number + 1, "ContentLength": len(part)}

        def upload(client: Any) -> Any:
            # aiohttp would copy `bytes` once more. Each try needs a stream that is at its start.
            with io.BytesIO(part) as body:
                return client.call("upload_part", self._url, **request, Body=body)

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


class _Resumable(Sink):
    """Google's upload, which takes multiples of 256 KiB until its end, and may keep fewer."""

    def __init__(self, url: str) -> None:
        self._url, self._sent, self._rest = url, 0, b""
        self._address = stores.attempt_write(url, lambda client: client.begin_upload(url))

    def write(self, number: int, part: memoryview) -> None:
        content = memoryview(self._rest + part) if self._rest else part
        whole = len(content) - len(content) % _GOOGLES_UNIT
        if whole:
            self._send(content[:whole], None)
        self._rest = bytes(content[whole:])

    def finish(self) -> None:
        self._send(memoryview(self._rest), self._sent + len(self._rest))

    def abandon(self) -> None:
        with suppress(Error):  # Google answers even a success with the status 499.
            stores.attempt_write(self._url, lambda client: client.cancel_upload(self._address))

    def _send(self, content: memoryview, total: int | None) -> None:
        start, stop, tries = self._sent, self._sent + len(content), count()

        def send(client: Any) -> None:
            upload = partial(client.upload, self._address)
            held = upload(start, content[:0], total) if next(tries) else start
            while held is not None and (held < stop or total is not None):
                before, held = held, upload(held, content[held - start :], total)
                if held is not None and held <= before:
                    raise Fault(f"the upload stays at {held:,} bytes", True)

        stores.attempt_write(self._url, send)
        self._sent = stop
