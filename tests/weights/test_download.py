import http.server
import threading

import pytest

import vit_jax
from tests.samples import google_arrays, save_npz, tiny_vit
from vit_jax.errors import UserError
from vit_jax.weights import download


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.files` on loopback, and hangs up half-way through those in `server.cut`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            if self.path not in served.files:
                return self.send_error(404)
            content = served.files[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if self.path in served.cut else content)

        def log_message(self, *args):
            pass

    def npz(num_classes):
        arrays = google_arrays(tiny_vit(num_classes=num_classes))
        return save_npz(tmp_path / "w.npz", arrays).read_bytes()

    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files = {"/a/w.npz": npz(3), "/b/w.npz": npz(4)}
        served.requests, served.cut = [], set()
        served.url = f"http://127.0.0.1:{served.server_port}"
        served.cached = lambda: [x for x in (tmp_path / "cache").rglob("*") if x.is_file()]
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_files_are_cached_by_their_whole_address(server, capsys):
    loaded = [vit_jax.load(f"{server.url}/{folder}/w.npz") for folder in "abab"]
    assert [model.module.num_classes for model in loaded] == [3, 4, 3, 4]
    assert server.requests == ["/a/w.npz", "/b/w.npz"]
    assert "kB" in capsys.readouterr().err


def test_a_broken_download_leaves_nothing_and_can_be_tried_again(server):
    server.cut.add("/a/w.npz")
    with pytest.raises(UserError, match="download failed"):
        vit_jax.load(f"{server.url}/a/w.npz")
    assert not server.cached()
    server.cut.clear()
    assert vit_jax.load(f"{server.url}/a/w.npz").module.num_classes == 3


def test_error_pages_are_not_cached(server):
    with pytest.raises(UserError, match="404"):
        vit_jax.load(f"{server.url}/page.npz")
    server.files["/page.npz"] = b"<html>Please sign in</html>"
    with pytest.raises(UserError, match="not a checkpoint"):
        vit_jax.load(f"{server.url}/page.npz")
    assert not server.cached()


def test_a_catalogue_name_is_fetched_from_its_public_bucket(server, monkeypatch):
    monkeypatch.setattr(download, "_PUBLIC_ENDPOINT", server.url)
    server.files["/vit_models/imagenet21k/R50%2BViT-B_16.npz"] = server.files["/b/w.npz"]
    assert vit_jax.load("imagenet21k/R50+ViT-B_16").module.num_classes == 4
