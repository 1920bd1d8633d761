"""The site's private directory on a host, which holds the embedded store and the spool.

A command that runs as root may use the directory of workers that run as another user. It gives
that user the files that it creates, and follows no symbolic link that the user may have planted.
"""

import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ra_django.conf import compute_signatures
from ra_django.log import log_failure
from ra_django.stores.file_lock import FileLock
from ra_django.stores.site_identity import SiteIdentity

# Tried in order. A container with a read-only root file system still has /dev/shm.
FALLBACK_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")  # noqa: S108
# In seconds. The lock is held only while a worker opens the store.
DIRECTORY_LOCK_TIMEOUT = 1

_NAME_PREFIX = "ra_django-"
_FREE_SPACE_MARGIN = 1.1


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.owner_uid = path.lstat().st_uid

    @contextmanager
    def open_descriptor(self) -> Iterator[int]:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid != self.owner_uid:
                raise PermissionError(f"{self.path} is no longer owned by uid {self.owner_uid}")
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        with self.open_descriptor() as descriptor:
            lock = FileLock(descriptor, DIRECTORY_LOCK_TIMEOUT)
            lock.acquire_lock()
            try:
                yield
            finally:  # gevent defers closing a descriptor
                lock.release_lock()

    def open_file(self, name: str, flags: int) -> int:
        """Return a file descriptor. With O_EXCL, the new file goes to the directory's owner."""
        with self.open_descriptor() as directory:
            safe_flags = flags | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(name, safe_flags, 0o600, dir_fd=directory)
        if flags & os.O_EXCL:
            os.fchown(descriptor, self.owner_uid, -1)
        elif os.fstat(descriptor).st_uid != self.owner_uid:
            os.close(descriptor)
            raise PermissionError(f"{self.path / name} is not owned by uid {self.owner_uid}")
        if sys.platform == "linux" and flags & (os.O_RDWR | os.O_WRONLY):
            # systemd-tmpfiles skips a sticky file. Writes to a mapped file do not renew its age.
            os.fchmod(descriptor, stat.S_ISVTX | 0o600)
        return descriptor

    def read_file(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), open(name, "rb", opener=self.open_file) as file:
            return file.read()
        return None

    def write_file(self, name: str, content: bytes) -> None:
        """Replace the file atomically."""
        temporary_name = f"{name}.{secrets.token_hex(4)}.draft"
        try:
            with open(temporary_name, "xb", opener=self.open_file) as file:
                file.write(content)
            with self.open_descriptor() as directory:
                os.replace(temporary_name, name, src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            self.remove_file(temporary_name)

    def remove_file(self, name: str) -> None:
        with suppress(FileNotFoundError), self.open_descriptor() as directory:
            os.unlink(name, dir_fd=directory)


def find_site_directory(
    identity: SiteIdentity, namespace: str, preferred_parent: str, required_bytes: int
) -> StateDirectory:
    """Return the directory of the site's partition. The first site gets the namespace's own."""
    root = find_or_create_state_directory(namespace, preferred_parent, required_bytes)
    with root.lock_exclusively():
        stored_values = {key: root.read_file(key) for key in identity.lookup_keys}
        partition = identity.select_partition(
            list(stored_values.values()), should_claim=lambda: True
        )
        for key, value in identity.get_lookup_values(partition).items():
            if value != stored_values[key]:
                root.write_file(key, value)
    identity.host_site_id = partition.site_id
    if partition.is_unprefixed:
        return root
    site_namespace = f"{namespace}\n{partition.site_id}"
    return find_or_create_state_directory(site_namespace, preferred_parent, required_bytes)


def find_or_create_state_directory(
    namespace: str, preferred_parent: str, required_bytes: int
) -> StateDirectory:
    """Use `preferred_parent` if it is given and writable, and otherwise a temporary directory."""
    directory_id = f"{namespace}\n{preferred_parent}"
    parents = _list_parents(preferred_parent)
    candidates = [
        parent / name
        for name in _get_directory_names(directory_id, os.geteuid())
        for parent in parents
    ]
    if os.geteuid() == 0:  # root prefers the directory of workers that run as another user
        existing = (path for parent in parents for path in parent.glob(f"{_NAME_PREFIX}*"))
        candidates = [*(path for path in existing if path not in candidates), *candidates]
    for path in candidates:
        if _is_usable(path, directory_id):
            return StateDirectory(path)
    for parent in parents:
        try:
            return StateDirectory(_create_directory(parent, directory_id, required_bytes))
        except OSError as error:
            log_failure("folder", f"Cannot create the embedded store in {parent}", error)
    raise OSError(f"None of these directories is writable: {', '.join(map(str, parents))}")


def _list_parents(preferred_parent: str) -> list[Path]:
    paths = [preferred_parent] if preferred_parent else []
    with suppress(FileNotFoundError):  # raised if no temporary directory is writable
        paths.append(tempfile.gettempdir())
    paths.extend(filter(os.path.isdir, FALLBACK_PARENTS))
    return [Path(path) for path in dict.fromkeys(paths)]


def _get_directory_names(directory_id: str, uid: int) -> list[str]:
    """Return the name under SECRET_KEY, and then those under SECRET_KEY_FALLBACKS.

    The name signs the owner's uid, so root can tell the workers' directory from a planted one.
    """
    signatures = compute_signatures("ra_django.folder", f"{directory_id}\n{uid}")
    return [_NAME_PREFIX + signature.hex()[:20] for signature in signatures]


def _is_usable(path: Path, directory_id: str) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return (
        stat.S_ISDIR(status.st_mode)
        and not status.st_mode & 0o077
        and os.geteuid() in (0, status.st_uid)
        and path.name in _get_directory_names(directory_id, status.st_uid)
        and os.access(path, os.W_OK)
    )


def _create_directory(parent: Path, directory_id: str, required_bytes: int) -> Path:
    existing_ancestor = next(path for path in (parent, *parent.parents) if path.exists())
    if shutil.disk_usage(existing_ancestor).free < required_bytes * _FREE_SPACE_MARGIN:
        raise OSError(f"{parent} is too full for {required_bytes} bytes")
    uid = os.geteuid() or existing_ancestor.stat().st_uid  # root creates it for the parent's owner
    path = parent / _get_directory_names(directory_id, uid)[0]
    for missing_path in reversed([path, *path.parents]):
        if existing_ancestor in missing_path.parents:
            with suppress(FileExistsError):
                missing_path.mkdir(mode=0o700)
                with StateDirectory(missing_path).open_descriptor() as descriptor:
                    os.fchown(descriptor, uid, -1)
    if not _is_usable(path, directory_id):
        raise OSError(f"{path} is read-only, or accessible to another user")
    return path
