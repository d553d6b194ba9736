"""Validation of an answer file against its descriptor in `meta.json`."""

from leviath_persistence.codec.load import ANSWER_FILE
from leviath_persistence.errors import AnswerMissing, Fault, InvalidDocument
from leviath_persistence.models.generated import RunMeta


def build_answer_missing_error(meta: RunMeta) -> AnswerMissing:
    return AnswerMissing(f"run {meta.run_id!r} describes an answer, but has no {ANSWER_FILE} file")


def format_size_mismatch(size: int, expected_size: object) -> str:
    return f"the answer has {size} bytes, but meta.json describes {expected_size}"


def check_answer_size(meta: RunMeta, size: int | None) -> None:
    """Raise unless `size`, which is None for no answer, matches the descriptor in `meta`."""
    expected_size = meta.final_output and meta.final_output.bytes
    if size == expected_size:
        return
    if size is None:
        raise build_answer_missing_error(meta)
    expectation = "no answer" if expected_size is None else f"{expected_size} bytes"
    raise InvalidDocument(ANSWER_FILE, Fault("", format_size_mismatch(size, expectation)))


def decode_answer(data: bytes, path: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        cause = f"is not UTF-8 at byte {error.start}; expected UTF-8"
    raise InvalidDocument(path, Fault("", cause))
