"""Dataset downloads, against mirrors on a loopback HTTP server."""

import hashlib
import os
import socket
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from momentpool.lab.data import download
from momentpool.lab.data.builtin import BUILTIN_DATASETS
from momentpool.lab.data.loading import load_dataset
from momentpool.lab.errors import LabError

from .builtin_files import IDX_NAMES, make_idx_arrays, write_idx

FILE_COUNT = len(IDX_NAMES)
STATUS_CODES = {"not-found": 404, "rate-limited": 429, "unavailable": 503}


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves /BEHAVIOR/FILE_NAME. A behavior with the suffix "-once" applies only to a file's first request."""

    def do_GET(self):
        self.server.request_paths.append(self.path)
        _, behavior, file_name = self.path.split("/")
        if behavior.endswith("-once"):
            is_first_request = self.server.request_paths.count(self.path) == 1
            behavior = behavior.removesuffix("-once") if is_first_request else "ok"
        if behavior == "header-timeout":
            time.sleep(1)
        if behavior in ("header-timeout", "disconnect"):
            return

        content = self.server.files[file_name]
        self.send_response(STATUS_CODES.get(behavior, 200))
        self.send_header("Content-Length", str(len(content)))
        if behavior == "rate-limited":
            self.send_header("Retry-After", "3600")
        self.end_headers()
        if behavior in ("truncated", "body-timeout"):
            content = content[:10]
        elif behavior == "corrupt":
            content = content[::-1]
        self.wfile.write(content)
        if behavior == "body-timeout":
            time.sleep(1)

    def log_message(self, *args):
        pass


@pytest.fixture
def configure_mirrors(tmp_path, monkeypatch):
    """A function that gives MNIST one mirror per behavior, and returns the server's live list of request paths."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_RETRY_POLICY", download._RETRY_POLICY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server, socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))  # Bound but not listening, so connections are refused.
        _, refusing_port = refusing_socket.getsockname()
        mirror_directory = write_idx(tmp_path / "mirror", make_idx_arrays())
        server.files = {path.name: path.read_bytes() for path in mirror_directory.iterdir()}
        server.request_paths = []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()

        def configure(*behaviors):
            mirrors = []
            for behavior in behaviors:
                if "timeout" in behavior:
                    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.3)
                port = refusing_port if behavior == "offline" else server.server_port
                mirrors.append(f"http://127.0.0.1:{port}/{behavior}/{{}}")
            checksums = {name: hashlib.md5(content).hexdigest() for name, content in server.files.items()}
            spec = replace(BUILTIN_DATASETS["mnist"], mirrors=tuple(mirrors), checksums=checksums)
            monkeypatch.setitem(BUILTIN_DATASETS, "mnist", spec)
            return server.request_paths

        yield configure
        server.shutdown()


def get_behaviors(request_paths):
    return [path.split("/")[1] for path in request_paths]


def test_download_falls_back_to_next_mirror(configure_mirrors):
    request_paths = configure_mirrors("offline", "not-found", "truncated", "corrupt", "ok", "unused")
    expected_images, *_ = make_idx_arrays()
    np.testing.assert_equal(load_dataset("mnist").train.images[..., 0], expected_images)
    assert get_behaviors(request_paths) == ["not-found", "truncated", "corrupt", "ok"] * FILE_COUNT


def test_download_uses_cache(configure_mirrors):
    request_paths = configure_mirrors("ok")
    load_dataset("mnist")
    request_paths.clear()
    assert len(load_dataset("mnist").test) == 10
    assert not request_paths


@pytest.mark.parametrize("behavior", ["disconnect-once", "unavailable-once", "rate-limited-once"])
def test_download_retries_only_transient_errors(configure_mirrors, behavior):
    request_paths = configure_mirrors("not-found", behavior)
    assert len(load_dataset("mnist").test) == 10
    assert get_behaviors(request_paths) == ["not-found", behavior, behavior] * FILE_COUNT


def test_download_makes_three_attempts_per_mirror(configure_mirrors):
    request_paths = configure_mirrors("unavailable", "ok")
    load_dataset("mnist")
    assert get_behaviors(request_paths) == ["unavailable", "unavailable", "unavailable", "ok"] * FILE_COUNT


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
def test_downloaded_files_follow_umask(configure_mirrors, tmp_path):
    configure_mirrors("ok")
    previous_umask = os.umask(0o022)
    try:
        load_dataset("mnist")
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "cache/mnist").iterdir()} == {0o644}


def test_download_fetches_only_missing_files(configure_mirrors, tmp_path):
    request_paths = configure_mirrors("ok")
    load_dataset("mnist")
    (tmp_path / "cache/mnist/t10k-images-idx3-ubyte.gz").unlink()
    request_paths.clear()
    load_dataset("mnist")
    assert request_paths == ["/ok/t10k-images-idx3-ubyte.gz"]


@pytest.mark.parametrize(
    ("behavior", "cause"),
    [
        ("offline", "connection failed"),
        ("not-found", "HTTP 404"),
        ("unavailable", "HTTP 503"),
        ("truncated", "truncated response"),
        ("corrupt", "checksum mismatch"),
        ("body-timeout", "timed out after 0.3 s"),
        ("header-timeout", "timed out after 0.3 s"),
    ],
)
def test_failed_download_reports_cause_and_leaves_no_files(configure_mirrors, tmp_path, behavior, cause):
    configure_mirrors(behavior)
    with pytest.raises(LabError, match=cause) as error:
        load_dataset("mnist")
    message = str(error.value)
    assert f"put these files in {tmp_path / 'cache' / 'mnist'}" in message
    assert all(name in message for name in BUILTIN_DATASETS["mnist"].checksums)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
