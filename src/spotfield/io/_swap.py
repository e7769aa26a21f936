"""Replacing a folder in one step."""

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import locket

_FLUSHES_AT_ONCE = 8  # each mostly waits for the disk
_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """Lock `target`, and give a free path for its next state, which is cleared afterwards.

    That lies beside `target`, so that relative links lead to the same places from both.
    """
    lock = _beside(target, "lock")
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            # The file is never removed: a process that had opened it before would lock a file that no other sees.
            stack.enter_context(locket.lock_file(str(lock), timeout=0))
        except locket.LockError:
            raise RuntimeError(f"Another process is saving to {target}. Wait until it has finished.") from None
        except OSError as error:
            # Some cluster file systems have no locks.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
        with suppress(OSError):  # it may be another user's
            lock.chmod(target.parent.stat().st_mode & 0o666)  # for all who may write beside the store
        _clear(target)  # whatever an interrupted save left
        stack.callback(_clear, target)
        yield _beside(target, "new")


def _beside(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name}.{ending}")


def _clear(target: Path) -> None:
    if (previous := _beside(target, "saving") / "previous").exists() and not target.exists():
        previous.rename(target)
    for ending in "new", "saving":
        shutil.rmtree(_beside(target, ending), ignore_errors=True)


def swap_in(new: Path, target: Path) -> None:
    """Put `new`, the path from `workspace`, in the place of `target`."""
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        # Between these two the store is whole but under another name, from which `workspace` brings it back.
        (aside := _beside(target, "saving")).mkdir()
        target.rename(aside / "previous")
        new.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Let two paths trade places atomically, if the system and the file system can."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), _EXCHANGE)
    else:
        return False
    if failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def link(source: Path, copy: Path, *, shared: bool = False) -> None:
    """Give a file or folder a second name at no cost in space; where there are no hard links, copy it.

    What is `shared` with other stores gets a symbolic link.
    """
    if not source.exists():
        raise ValueError(f"The link {source} leads nowhere, so a save would drop it. Restore its target, or remove it.")
    if shared or source.is_symlink():
        copy.symlink_to(os.path.relpath(source.resolve(), copy.parent) if shared else source.readlink())
    elif source.is_dir():
        shutil.copytree(source, copy, symlinks=True, copy_function=_link_file)
    else:
        _link_file(source, copy)


def _link_file(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


def flush(folder: Path) -> None:
    """Have the newly written files reach the disk, so that a power cut after the swap leaves none empty."""
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(_flush_if_new, folder.rglob("*")))


def _flush_if_new(file: Path) -> None:
    status = file.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        with suppress(PermissionError), file.open("rb+") as stream:
            os.fsync(stream)
