"""Blocking calls from asyncio on dedicated threads, as the default executor may be saturated."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


async def run_in_thread(operation: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but cancellation waits until `operation` has finished.

    Otherwise the caller could not know whether a lock was acquired or a save was committed.
    """
    import asyncio  # Imported lazily: it is slow to import, and already loaded here.

    completion: Future[None] = Future()
    result: Future[T] = Future()

    def run_operation() -> None:
        try:
            result.set_result(operation())
        except BaseException as error:
            result.set_exception(error)
        completion.set_result(None)

    threading.Thread(target=copy_context().run, args=[run_operation], name="run-holder").start()
    has_ended = asyncio.wrap_future(completion)
    cancellation = None
    while not has_ended.done():
        try:
            await asyncio.wait([has_ended])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is None:
        return result.result()
    if result.exception():
        cancellation.add_note(f"meanwhile: {result.exception()!r}")
    raise cancellation
