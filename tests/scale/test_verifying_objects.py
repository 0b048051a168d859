"""The safetensors library opens only local files, but judges objects too."""

from tests.support.corpus import checkpoint
from tests.support.faulty_writer import write_faultily


def test_the_library_judges_objects_in_a_bucket(cli, bucket, monkeypatch):
    source = checkpoint("hf-safetensors")
    assert "could not open" not in cli("merge", source, bucket.url("sound"), "--verify").stderr
    assert not cli("verify", bucket.url("sound")).stderr
    write_faultily(monkeypatch)
    assert "refuses model" in cli("merge", source, bucket.url("out"), "--verify", status=1).stderr
    assert not bucket.tree()
