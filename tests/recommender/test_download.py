import functools
import hashlib
import http.server
import threading

import pytest

from bipcl import InputError
from bipcl.data import download
from bipcl.data.sources import load_data


@pytest.fixture
def server(tmp_path, folder, monkeypatch):
    """Serves the test split on loopback, as Beauty."""
    served = tmp_path / "served/Beauty"
    served.mkdir(parents=True)
    for part in ("train", "valid", "test"):
        content = (folder / f"{part}.txt").read_bytes()
        (served / f"Beauty_{part}.txt").write_bytes(content)
        monkeypatch.setitem(download.CHECKSUMS["beauty"], part, hashlib.sha256(content).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(download, "SOURCE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("BIPCL_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def go_offline(server):
    server.shutdown()
    server.server_close()


def test_downloads_once(server):
    assert len(load_data("beauty").events.user_ids) == 200
    go_offline(server)
    assert len(load_data("beauty").events.user_ids) == 200


def test_a_changed_file_is_refused(server, tmp_path):
    (tmp_path / "served/Beauty/Beauty_valid.txt").write_text("1 2 3")
    with pytest.raises(InputError, match="checksum"):
        load_data("beauty")
    assert not (tmp_path / "cache/beauty/valid.txt").exists()


def test_offline_says_which_files_go_where(server, tmp_path):
    go_offline(server)
    with pytest.raises(InputError, match=r"Beauty_test\.txt") as refusal:
        load_data("beauty")
    assert str(tmp_path / "cache/beauty/test.txt") in str(refusal.value)
