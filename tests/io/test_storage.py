import io
import os
import pickle
import subprocess
import sys

import pytest

from tests.offline import sitecustomize
from vit_jax.errors import UserError
from vit_jax.io import bucket_path, storage
from vit_jax.io.files import filling


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path, bucket):
    return storage.locate(str({"folder": tmp_path, "bucket": bucket}[request.param]))


def test_a_folder_and_a_bucket_behave_alike(root):
    folder = root / "lr=[1, 2] #a?"
    (folder / "deep").mkdir(parents=True)
    for name, contents in {"a.json": b"0123456789", "empty": b"", "deep/b.json": b"b"}.items():
        storage.write_whole(folder / name, contents)
    storage.write_whole(root / f"{folder.name}2", b"beside it")
    assert storage.files_under(folder) == {"a.json": 10, "deep/b.json": 1, "empty": 0}
    assert sorted(x.name for x in folder.iterdir()) == ["a.json", "deep", "empty"]
    assert [*folder.glob("*.json"), *folder.glob("*/*.json")] == [
        folder / "a.json",
        folder / "deep/b.json",
    ]
    file = pickle.loads(pickle.dumps(folder.resolve() / "a.json"))
    assert (file.is_file(), file.is_dir(), folder.is_dir()) == (True, False, True)
    assert (storage.read_range(file, 2, 3), storage.read_range(file, 8, 5)) == (b"234", b"89")
    with file.open() as stream:
        assert (stream.read(), storage.size(file)) == (file.read_text(), 10)
    for _ in range(2):
        storage.remove(folder)
    assert not folder.exists() and not storage.files_under(folder)
    assert list(storage.files_under(root)) == [f"{folder.name}2"]
    with pytest.raises(FileNotFoundError, match=r"a\.json"):
        file.read_bytes()


def test_another_process_uses_the_emulator_and_its_files_are_seen_at_once(bucket):
    folder = storage.locate(f"{bucket}/run")
    (folder / "first").write_bytes(b"1")
    assert len(list(folder.iterdir())) == 1
    program = (
        "import socket; from vit_jax.io import storage;"
        "assert socket.getaddrinfo.__module__ == 'sitecustomize';"
        f"storage.write_whole(storage.locate('{folder}/second'), b'2')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (folder / "second").exists() and len(list(folder.iterdir())) == 2


def test_the_guard_stops_a_call_for_a_cloud_address():
    reached = []
    reach = sitecustomize.guarded(reached.append, lambda host: host)
    for host in ("storage.googleapis.com", b"metadata.google.internal.", "169.254.169.254"):
        with pytest.raises(PermissionError):
            reach(host)
    reach("127.0.0.1")
    assert reached == ["127.0.0.1"]
    assert bucket_path._client().credentials.method == "anon"
    assert bucket_path._client().base.startswith(os.environ["STORAGE_EMULATOR_HOST"])


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_one_line_and_never_taken_for_absence(bucket, status, caplog):
    bucket.before = lambda *_: status
    path = storage.locate(f"{bucket}/run")
    for ask in (path.exists, path.is_dir, path.read_bytes, path.iterdir, path.objects):
        with pytest.raises(OSError, match=rf"\AThe request for {path} failed \(.*\)\.\Z"):
            ask()
    assert "Traceback" not in caplog.text


def test_a_folder_that_fails_to_be_overwritten_keeps_its_old_files_or_all_the_new(bucket):
    def fill(contents):
        with filling(storage.locate(f"{bucket}/model")) as new:
            new.mkdir()
            for name in "ab":
                (new / name).write_bytes(contents + name.encode())

    fill(b"old ")
    bucket.before = lambda _, __, body: 403 * (b"new b" in body)
    with pytest.raises(OSError, match="Forbidden"):
        fill(b"new ")
    assert bucket.files() == {"model/a": b"old a", "model/b": b"old b"}
    bucket.before = lambda _, url, __: 403 * ("/b/rewriteTo" in url)
    with pytest.raises(UserError, match=rf"All the new files are in {bucket}/model/\."):
        fill(b"new ")
    assert set(bucket.files().values()) == {b"new a", b"new b"}


def test_a_bucket_has_no_append_and_no_rename(bucket):
    path = storage.locate(f"{bucket}/log")
    for change in (lambda: path.open("a"), lambda: path.replace(path.with_name("other"))):
        with pytest.raises(io.UnsupportedOperation):
            change()


@pytest.mark.parametrize("address", ["s3://a/b", "gs://", "gs:/a/b", "gs:///a", "gs://a/../b"])
def test_other_addresses_are_refused(address):
    with pytest.raises(UserError, match="gs://BUCKET/FOLDER"):
        storage.locate(address)


def test_a_missing_client_names_its_extra(bucket, monkeypatch):
    monkeypatch.setattr(bucket_path, "_client", bucket_path._client.__wrapped__)
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(UserError, match=r"vit_jax\[gcs\]"):
        storage.locate(f"{bucket}/run").exists()
