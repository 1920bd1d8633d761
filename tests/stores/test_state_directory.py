"""The embedded store's directory is private, and root can share it safely with the workers."""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from ra_django.stores import state_directory
from ra_django.stores.lmdb import EmbeddedStore
from tests.stores.helpers import consume_one, create_request, peek_remaining

WORKER_UID = 65534  # nobody
REQUEST = create_request(limit=3, period=3600)

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def shared_temp_directory(monkeypatch):
    """A world-writable directory that replaces /tmp. A second one replaces the fallbacks."""
    with tempfile.TemporaryDirectory() as default, tempfile.TemporaryDirectory() as fallback:
        os.chmod(default, 0o1777)
        os.chmod(fallback, 0o1777)
        monkeypatch.setattr(tempfile, "tempdir", default)
        monkeypatch.setattr(state_directory, "FALLBACK_PARENTS", (fallback,))
        yield Path(default)


def open_store_context(parent_directory=""):
    return closing(EmbeddedStore("site", parent_directory=str(parent_directory), megabytes=1))


@contextmanager
def running_as_worker_user():
    os.seteuid(WORKER_UID)
    try:
        yield
    finally:
        os.seteuid(0)


def create_worker_store_directory():
    """Consume REQUEST as an unprivileged user, and return the state directory's path."""
    with open_store_context() as store, running_as_worker_user():
        consume_one(store, REQUEST)
    return store.environment.directory.path


def find_or_create_directory():
    return state_directory.find_or_create_state_directory(
        namespace="site", preferred_parent="", required_bytes=1
    ).path


def test_other_users_have_no_permissions(tmp_path):
    with open_store_context(tmp_path) as store:
        consume_one(store, REQUEST)
    directory = store.environment.directory.path
    for path in (directory, *directory.iterdir()):
        assert path.stat().st_mode & 0o077 == 0


def test_the_directory_is_found_after_the_secret_key_is_rotated(tmp_path, settings):
    with open_store_context(tmp_path) as store:
        consume_one(store, REQUEST)
        store.close()
        settings.SECRET_KEY_FALLBACKS = [settings.SECRET_KEY]
        settings.SECRET_KEY = "new"
        assert consume_one(store, REQUEST) == 1


@pytest.mark.parametrize(
    "defect", ["world-writable", "symlink", pytest.param("other-owner", marks=requires_root)]
)
def test_an_unsafe_directory_with_the_expected_name_is_skipped(
    shared_temp_directory, tmp_path, defect
):
    path = find_or_create_directory()
    match defect:
        case "world-writable":
            path.chmod(0o777)
        case "symlink":
            path.rmdir()
            path.symlink_to(tmp_path)
        case "other-owner":
            os.chown(path, WORKER_UID, WORKER_UID)
    assert find_or_create_directory().parent != shared_temp_directory


@requires_root
def test_root_uses_the_workers_store_and_creates_no_root_owned_file(
    shared_temp_directory, monkeypatch
):
    directory = create_worker_store_directory()
    monkeypatch.delattr(os, "seteuid")  # the store must not switch users
    with open_store_context() as root_store:
        assert peek_remaining(root_store, REQUEST) == 2
        root_store.set_values({"rules.gz": b"1"})
        (directory / "data.mdb").unlink()
        root_store.run_housekeeping()  # recreates the files
    assert {path.stat().st_uid for path in shared_temp_directory.rglob("*")} == {WORKER_UID}


@requires_root
@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize("file_name", ["data.mdb", "lock.mdb"])
def test_root_does_not_write_through_a_link_in_the_workers_directory(
    shared_temp_directory, create_link, file_name
):
    directory = create_worker_store_directory()
    root_owned_file = shared_temp_directory / "secret"
    root_owned_file.write_bytes(b"secret")
    (directory / file_name).unlink()
    create_link(root_owned_file, directory / file_name)
    with open_store_context() as root_store, pytest.raises(OSError, match=file_name):
        consume_one(root_store, REQUEST)
    assert root_owned_file.read_bytes() == b"secret"
    assert root_owned_file.stat().st_uid == 0
