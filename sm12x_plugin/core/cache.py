"""Writes to the cache folder, which users and containers that run as root may share.

A file that is replaced keeps its owner and mode. A new file or folder takes those of the folder
that it is in, so that root leaves nothing in a user's cache that the user cannot change.
"""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def make_folder(folder: Path) -> None:
    """Create a folder and any parents that are missing."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        inherit(folder)


def inherit(path: Path) -> None:
    """Give a new file or folder the owner and the mode of the folder that it is in."""
    _copy_owner(path.parent, path, 0o2775 if path.is_dir() else 0o664)


def write(path: Path, text: str) -> None:
    """Replace a file's content in one step, so that a reader never sees a part of it."""
    path = path.resolve()
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with (draft := Path(scratch, path.name)).open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_owner(path, draft, 0o777)
        else:
            _copy_owner(path.parent, draft, 0o664)
        draft.replace(path)


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    """Hold a lock file against other processes. Raises OSError if it cannot be written."""
    from filelock import FileLock

    make_folder(path.parent)
    with FileLock(path):
        inherit(path)
        yield


def _copy_owner(source: Path, target: Path, mode_mask: int) -> None:
    """Copy the owner, group and mode, as far as this user may and the file system has them."""
    wanted = source.stat()
    for owner in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(target, *owner, follow_symlinks=False)
    with contextlib.suppress(OSError):
        target.chmod(stat.S_IMODE(wanted.st_mode) & mode_mask)
