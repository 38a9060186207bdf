"""What a snapshot does with its copies of the kernel's file descriptors.

Invariant: before the cell starts, the snapshot has let go of every file, pipe and socket of the
user's, so that closing one has its usual effect. Each number stays taken by a descriptor on which
every operation fails, so a stale object can never write into a file that is opened later.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbcancel._util.files import file_in_memory

_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_NAMELESS = ("anon_inode:", "socket:")


@dataclass(slots=True)
class Descriptor:
    """One that was cut off, with all that it takes to open it again."""

    number: int
    target: str
    flags: int
    status: os.stat_result
    offset: int
    inheritable: bool

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def appends(self) -> bool:
        return self.is_file and bool(self.flags & os.O_APPEND)

    @property
    def is_marked(self) -> bool:
        return self.target.startswith(_NAMELESS) and bool(self.flags & os.O_APPEND)

    @property
    def may_go_on(self) -> bool:
        """Whether using it after the abandoned cell can overwrite nothing."""
        on_disk = self.is_file or stat.S_ISDIR(self.status.st_mode)
        reads = on_disk and self.flags & os.O_ACCMODE == os.O_RDONLY
        return reads or self.appends or self.target in _HARMLESS_DEVICES

    def size_now(self) -> int | None:
        """The size of its file, or None if the name no longer leads to that."""
        with contextlib.suppress(OSError):
            if os.path.samestat(now := os.stat(self.target), self.status):
                return now.st_size
        return None


def open_now() -> dict[int, str]:
    """Each open descriptor, and what it refers to."""
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets


@contextlib.contextmanager
def marking_new() -> Iterator[None]:
    """Have the next rollback close what the block opens, as its owner will never touch it again.

    A list of numbers would not do: one may be closed and given to the user, and all eventfds and
    epolls look alike. A flag goes with the descriptor, and O_APPEND means nothing to these kinds.
    """
    before = open_now()
    yield
    for number, target in open_now().items() - before.items():
        if target.startswith(_NAMELESS):
            with contextlib.suppress(OSError):
                fcntl.fcntl(number, fcntl.F_SETFL, fcntl.fcntl(number, fcntl.F_GETFL) | os.O_APPEND)


def any_is_written(ignored: set[int], ignored_path: str) -> bool:
    """Whether some file is open for writing."""
    for number, target in open_now().items():
        if number not in ignored and target.startswith("/") and target != ignored_path:
            with contextlib.suppress(OSError):
                writes = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
                status = os.fstat(number)
                if writes and stat.S_ISREG(status.st_mode) and status.st_nlink:
                    return True
    return False


def any_is_urgent(kept: set[int], kept_path: str, is_ours: Callable[[int, str], bool]) -> bool:
    """Whether the cell could notice a copy that the snapshot lets go of a moment late.

    A file has an offset and locks, and a socket a port. A pipe's end is merely seen later.
    """
    return any(
        number > 2
        and not target.startswith(("pipe:", "anon_inode:"))
        and not (number in kept or target == kept_path or is_ours(number, target))
        for number, target in open_now().items()
    )


def cut_off(kept: set[int], kept_path: str) -> list[Descriptor]:
    """Let go of all other descriptors, and return what they were."""
    cut, targets = [], open_now()
    dead = os.open(os.devnull, os.O_PATH)
    for number, target in targets.items():
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        is_kept = number <= 2 or number in kept or target == kept_path
        if is_kept or flags & os.O_PATH:
            continue
        status = os.fstat(number)
        offset = os.lseek(number, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
        descriptor = Descriptor(number, target, flags, status, offset, os.get_inheritable(number))
        if descriptor.may_go_on and not status.st_nlink:
            # It has no name to be found by later. A new opening shares no lock and no offset.
            with contextlib.suppress(OSError):
                _put_in_place(descriptor, f"/proc/self/fd/{number}")
                continue
        os.dup2(dead, number, inheritable=False)
        cut.append(descriptor)
    os.close(dead)
    return cut


def reopen(descriptor: Descriptor) -> bool:
    """Bring a file back, if its name still leads to it."""
    if descriptor.size_now() is not None:
        with contextlib.suppress(OSError):
            _put_in_place(descriptor, descriptor.target)
            return True
    return False


def point_at_scratch(number: int) -> None:
    with file_in_memory() as scratch:
        os.dup2(scratch.fileno(), number, inheritable=False)


def _put_in_place(descriptor: Descriptor, path: str) -> None:
    fresh = os.open(path, descriptor.flags & ~(os.O_NOFOLLOW | os.O_TMPFILE))
    if descriptor.is_file:
        os.lseek(fresh, descriptor.offset, os.SEEK_SET)
    os.dup2(fresh, descriptor.number, inheritable=descriptor.inheritable)
    os.close(fresh)
