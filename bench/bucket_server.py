"""python -m bench.bucket_server FOLDER: an S3 server with FOLDER as `in`, behind 30 ms of delay.

It prints its environment as JSON. At each line of input it empties `out`, and prints the number
of requests since the last.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.support import buckets

if __name__ == "__main__":
    source = Path(sys.argv[1])
    with (
        tempfile.TemporaryDirectory(dir=source.parent) as folder,
        buckets.server(Path(folder)) as port,
        buckets.Proxy(port, delay=0.03) as proxy,
    ):
        s3 = buckets.client(port)
        for file in source.iterdir():
            s3.upload_file(file, "bucket", f"in/{file.name}")
        print(json.dumps(buckets.environment(proxy.port)), flush=True)
        for _ in sys.stdin:
            for found in s3.list_objects_v2(Bucket="bucket", Prefix="out/").get("Contents", ()):
                s3.delete_object(Bucket="bucket", Key=found["Key"])
            print(len(proxy.requests), flush=True)
            proxy.clear()
