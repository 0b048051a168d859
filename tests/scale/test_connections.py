"""Which connection to a store a job gets. No request is made."""

from reshard._core.job_caches import job_scope
from reshard._storage.remote.connections import connection


def test_a_job_reads_the_settings_once(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with job_scope():
        first = connection("s3")
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:2")
        assert connection("s3") is first
    with job_scope():
        assert connection("s3") is not first
