import hashlib
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

import bayescate as bc
from bayescate import datasets

CONTENT = b"X,nextGPA\n0.5,2\n-0.5,3\n"


@pytest.fixture
def http_server(tmp_path, monkeypatch):
    """Serve a directory on loopback instead of the published file, and use an empty cache."""
    (tmp_path / "gpa.csv").write_bytes(CONTENT)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    file = datasets._FILES["probation"]._replace(
        url=f"http://127.0.0.1:{server.server_port}/gpa.csv",
        sha256=hashlib.sha256(CONTENT).hexdigest(),
    )
    monkeypatch.setitem(datasets._FILES, "probation", file)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("BAYESCATE_DATA", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_is_cached(http_server, tmp_path):
    first = datasets.load("probation")
    (tmp_path / "gpa.csv").unlink()
    assert first["nextGPA"].tolist() == [2, 3] and "Lindo" in first.attrs["credit"]
    assert datasets.load("probation").equals(first)


def test_a_download_with_a_wrong_checksum_is_rejected_and_not_cached(http_server, tmp_path):
    (tmp_path / "gpa.csv").write_bytes(CONTENT + b"1,1\n")
    with pytest.raises(ValueError, match="SHA256"):
        datasets.load("probation")
    assert not list((tmp_path / "cache").iterdir())


def test_the_offline_error_names_the_url_and_the_destination_path(
    http_server, tmp_path, monkeypatch
):
    http_server.shutdown()
    http_server.server_close()
    monkeypatch.setenv("BAYESCATE_DATA", str(tmp_path / "data"))
    path = tmp_path / "data" / "gpa.csv"
    with pytest.raises(
        OSError, match=rf"Get it from http://127.* save it as {re.escape(str(path))}"
    ):
        datasets.load("probation")
    path.parent.mkdir()
    path.write_bytes(CONTENT)
    assert len(datasets.load("probation")) == 2
    path.write_bytes(b"X\n1\n")
    with pytest.raises(bc.InputError, match="checksum differs"):
        datasets.load("probation")
    assert path.read_bytes() == b"X\n1\n"


def test_the_motorcycle_data_need_no_network(monkeypatch):
    monkeypatch.delenv("BAYESCATE_DATA", raising=False)
    frame = datasets.load("motorcycle")
    assert frame.shape == (133, 2) and frame["times"].nunique() == 94
    with pytest.raises(bc.InputError, match="Did you mean '401k'"):
        datasets.load("401(k)")
