"""The only module in `core` that makes system calls."""

import os
import time


def get_process_id() -> int:
    return os.getpid()


def generate_random_id() -> str:
    return os.urandom(8).hex()


def resolve_timestamp(now_secs: int | None) -> int:
    return int(time.time()) if now_secs is None else now_secs


def get_time_ns() -> int:
    return time.time_ns()
