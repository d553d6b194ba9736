"""The fork handler, which keeps a child process from retaining its parent's locks."""

import os
import sys
import threading
from contextlib import AbstractContextManager
from functools import cache
from typing import Protocol
from weakref import WeakSet


class LockOwner(Protocol):
    def close_inherited(self) -> None:
        """Close the descriptors that hold locks. Called in a forked child."""


_owners = WeakSet[LockOwner]()
# Safe to create before gevent's monkey patch, because no greenlet yields while holding it.
_fork_lock = threading.RLock()


def register_for_fork(owner: LockOwner) -> AbstractContextManager[object]:
    """Register `owner`. Return a lock that delays forks while it opens and records a descriptor."""
    _register_fork_handler()
    with _fork_lock:
        _owners.add(owner)
    return _fork_lock


def _close_inherited_descriptors() -> None:
    for owner in _owners:
        owner.close_inherited()
    _fork_lock.release()


@cache
def _register_fork_handler() -> None:
    if sys.platform != "win32":
        os.register_at_fork(
            before=_fork_lock.acquire,
            after_in_parent=_fork_lock.release,
            after_in_child=_close_inherited_descriptors,
        )
