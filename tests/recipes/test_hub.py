"""Asking a hub, here a local server, whether a branch has moved since the last download."""

import http.server
import json
import shutil
import ssl
import subprocess
import threading

import pytest

from pipeline.recipes import hub

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the server's certificate")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its certificate lies in `trusted/`, and is not yet trusted. Each download is noted in `downloads`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"sha": served.commit}).encode())

    def download(*_):
        served.downloads.append(served.commit)
        (tmp_path / served.commit).mkdir(exist_ok=True)
        (tmp_path / served.commit / "config.json").touch()
        return tmp_path / served.commit, ["config.json"]

    (tmp_path / "trusted").mkdir()
    certificate, key = tmp_path / "trusted/hub.pem", tmp_path / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=hub"]
    subprocess.run(
        [*request, "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key], check=True
    )
    subprocess.run(["openssl", "rehash", certificate.parent], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.socket = context.wrap_socket(served.socket, server_side=True)
        served.commit, served.downloads = "first", []
        threading.Thread(target=served.serve_forever, daemon=True).start()
        monkeypatch.setattr(hub, "_download", download)
        monkeypatch.setenv("HF_ENDPOINT", f"https://127.0.0.1:{served.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        yield served
        served.shutdown()


@pytest.mark.parametrize(("variable", "path"), [("SSL_CERT_DIR", "trusted"), ("SSL_CERT_FILE", "trusted/hub.pem")])
def test_a_model_is_downloaded_again_only_when_its_branch_has_moved(server, tmp_path, monkeypatch, variable, path):
    monkeypatch.setenv(variable, str(tmp_path / path))
    for commit in ("first", "first", "second", "second"):
        server.commit = commit
        assert hub.resolve("team/model", None, tmp_path)[1]["revision"] == commit
    assert server.downloads == ["first", "second"]


def test_the_word_of_an_untrusted_server_is_not_taken(server, tmp_path):
    for _ in range(2):
        hub.resolve("team/model", None, tmp_path)
    assert server.downloads == ["first", "first"]
