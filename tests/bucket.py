"""Google Cloud Storage on loopback. Importing this points every client at it, for good.

That holds for the processes that a test starts too, if they inherit its environment. A test takes
the fixture `bucket`, and uses addresses such as f"{bucket}/run".
"""

import contextlib
import http.server
import io
import itertools
import logging
import os
import sys
import threading
import urllib.parse
from pathlib import Path

import pytest
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

from tests.offline import sitecustomize


class _Storage(Storage):
    def _write_config_to_file(self):
        """It would write out its whole index at every request."""


class Bucket:
    """A new, empty bucket, whose `str` is its address.

    `requests` has the method and the URL of each one so far. `before(method, url, body)` is called
    before each is served, and may return an HTTP status to answer with instead.
    """

    def __init__(self):
        self.name, self.requests, self.before = f"bucket-{next(_NUMBERS)}", [], lambda *_: None
        with _LOCK:
            buckets.create_bucket(self.name, _STORAGE)
        _BUCKETS[self.name] = self

    def __str__(self):
        return f"gs://{self.name}"

    def files(self):
        """The contents of every object, by name."""
        with _LOCK:
            names = sorted(_STORAGE.objects.get(self.name, {}))
            return {name: _STORAGE.get_file(self.name, name) for name in names}


class _Handler(server.RequestHandler):
    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return  # Its sender was killed, and the emulator would keep half a file.
        if length:
            self.rfile = io.BytesIO(body)
        url = urllib.parse.unquote(self.path)
        if bucket := next((_BUCKETS[x] for x in url.split("?")[0].split("/") if x in _BUCKETS), 0):
            bucket.requests.append((self.command, url))
            if status := bucket.before(self.command, url, body):
                return self.send_error(status)
        with _LOCK:
            server.Router(self).handle(self.command)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


def _environment(host):
    url = f"http://{host}"
    path = [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        # gcsfs, etils, google-cloud-storage, and vit_jax's download of public weights.
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "true",
        "EPATH_USE_TF": "false",
        # TensorStore and Orbax. With a token, however worthless, they look for no other.
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
        # ArrayRecord.
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
        # Whatever still looks for credentials or a cluster finds none, and only asks the emulator.
        "CLOUDSDK_CONFIG": os.devnull,
        "NO_GCE_CHECK": "true",
        **{f"GCE_METADATA_{name}": host for name in ("HOST", "ROOT", "IP")},
    }


assert not {"fsspec", "google.auth"} & sys.modules.keys(), "They read the environment on import."
logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
_STORAGE, _LOCK = _Storage(use_memory_fs=True), threading.Lock()
_BUCKETS, _NUMBERS = {}, itertools.count()
_SERVER = _Server(("127.0.0.1", 0), lambda *request: _Handler(_STORAGE, *request))
threading.Thread(target=_SERVER.serve_forever, daemon=True).start()
os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
os.environ.update(_environment(f"127.0.0.1:{_SERVER.server_port}"))


@pytest.fixture
def bucket():
    return Bucket()
