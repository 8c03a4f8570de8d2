"""The hub's real client, against a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import vit_jax
from tests.weights.test_model_files import assert_is_the_source, sharded
from tests.write_peer_fixtures import FOLDER
from vit_jax.errors import UserError
from vit_jax.weights import hub as client

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.files` as me/vit. `hub.fault` answers each address that has `hub.faulty`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            status, code = served.fault if served.faulty in self.path else (200, "")
            if status is None:
                return finished.wait()
            listing = {"id": "me/vit", "siblings": [{"rfilename": x} for x in served.files]}
            content = served.files.get(self.path.rpartition("/")[2], json.dumps(listing).encode())
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *args):
            pass

    finished = threading.Event()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files = {x.name: x.read_bytes() for x in (FOLDER / "transformers_vit").iterdir()}
        served.files["pytorch_model.bin"] = b"a second copy"
        served.requests, served.faulty, served.fault = [], "", (200, "")
        url = f"http://127.0.0.1:{served.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "*")
        huggingface_hub.close_session()
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        finished.set()
        served.shutdown()
    huggingface_hub.close_session()


def test_one_copy_is_fetched_and_then_serves_offline(hub, monkeypatch):
    assert vit_jax.load("hf://me/vit").labels == ("no", "yes")
    assert not any(path.endswith((".bin", ".npz")) for path in hub.requests)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert vit_jax.load("hf://me/vit").preprocessing.size == (32, 32)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        vit_jax.load("hf://me/other")


def test_only_the_shards_in_the_index_are_fetched(hub, tmp_path, monkeypatch):
    folder = sharded(tmp_path, "model", "safetensors")
    hub.files = {x.name: x.read_bytes() for x in folder.iterdir()}
    assert_is_the_source("hf://me/vit")
    assert not any("of-00003" in path for path in hub.requests)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is_the_source("hf://me/vit")


def test_a_timm_name_is_fetched_from_timms_repository(hub):
    hub.files = {x.name: x.read_bytes() for x in (FOLDER / "timm_vit").iterdir()}
    assert vit_jax.load("vit_base_patch16_clip_quickgelu_224.openai").module.gelu == "quick"
    assert "/timm/vit_base_patch16_clip_224.openai/resolve/main/config.json" in hub.requests


def test_an_adapter_fetches_the_base_that_it_names(hub, tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": "me/vit", "revision": "v1"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    bias = {"base_model.model.classifier.bias": np.array([3, 4], np.float32)}
    save_file(bias, tmp_path / "adapter_model.safetensors")
    assert vit_jax.load(tmp_path).variables["params"]["head"]["bias"].tolist() == [3, 4]
    assert "/me/vit/resolve/v1/config.json" in hub.requests


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("config.json", {"model_type": "llama"}, "llama"),
        ("config.json", {"architecture": "convnext_tiny"}, "convnext_tiny"),
        ("config.json", {"architecture": "tnt_s_patch16_224", "global_pool": "max"}, "this TNT"),
        ("config.json", {}, "model_type"),
        ("adapter_config.json", {"peft_type": "LOHA"}, "LOHA"),
    ],
)
def test_a_model_is_refused_before_its_weights_download(hub, name, config, named):
    hub.files[name] = json.dumps(config).encode()
    with pytest.raises(UserError, match=named):
        vit_jax.load("hf://me/vit")
    assert not any(path.endswith((".safetensors", ".bin")) for path in hub.requests)


@pytest.mark.parametrize(
    ("faulty", "fault", "reason"),
    [
        ("/resolve/", (403, "GatedRepo"), "gated"),
        ("/api/", (404, "RepoNotFound"), "not found on the hub; check the name"),
        ("/api/", (404, "RevisionNotFound"), "revision was not found"),
        ("/api/", (503, ""), "answered 503"),
        ("/api/", (None, ""), "offline.*Timeout"),
    ],
)
def test_an_error_keeps_its_reason(hub, monkeypatch, faulty, fault, reason):
    hub.faulty, hub.fault = faulty, fault
    if fault[0] is None:
        monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match=reason):
        vit_jax.load("hf://me/vit@v1")
