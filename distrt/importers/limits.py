"""Model files are data from anywhere: what they may ask for, and who is blamed for a failure."""

import json
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from distrt.errors import DistrtError, ImporterError, ModelFileError, UnsupportedOpError

MAX_PROGRAM_BYTES = 1 << 28
MAX_NESTING = 32  # of branches and loops
MAX_RANK = 32
MAX_ELEMENTS = 1 << 36  # in one tensor
MAX_TABLE_ELEMENTS = 1 << 27  # in a range or an index table, which are made while translating
MAX_PIECES = 1 << 16  # that one operator cuts a tensor into
MAX_UNROLLED_TURNS = 10_000  # over all loops whose conditions do not depend on data

MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
)
"""What Python raises when data lacks the structure that the code expects, as it does for a bug."""

# Only a decoder raises these, and only for its bytes.
_UNDECODABLE = (
    json.JSONDecodeError,
    pickle.UnpicklingError,
    struct.error,
    UnicodeDecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


class _DamageError(Exception):
    """Bytes that a decoder cannot read. `reading` gives it the file's name."""


@contextmanager
def reading(
    path: Path, expected: str, find_fault: Callable[[], str | None] = lambda: None
) -> Iterator[None]:
    """Report anything that is wrong with the file under its name.

    An error of Python's own is the file's only inside `decoding`, or if `find_fault` then says
    what is wrong with the file.
    """
    damaged = f"{path}: expected {expected}, but it is damaged or cut short"
    try:
        yield
    except (ImporterError, UnsupportedOpError) as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
    except DistrtError as error:
        raise ModelFileError(f"{path}: {error}") from None
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror or error}") from None
    except (_DamageError, *_UNDECODABLE) as error:
        raise ModelFileError(f"{damaged} ({error!s:.200})") from None
    except MALFORMED as error:
        if fault := find_fault():
            raise ModelFileError(f"{damaged} ({fault})") from None
        raise own_failure(f"read {path}", error) from error


@contextmanager
def decoding() -> Iterator[None]:
    """Inside `reading`, for a library that is given the file's own data, so fails only for that."""
    try:
        yield
    except DistrtError:
        raise
    except MALFORMED as error:
        raise _DamageError(f"{type(error).__name__}: {error}") from None


def own_failure(action: str, error: Exception) -> ImporterError:
    return ImporterError(
        f"distrt failed to {action} ({type(error).__name__}: {error!s:.200}). If the model runs "
        "in its own framework, this is a bug in distrt: please report it with the traceback."
    )


def read_program(path: Path) -> bytes:
    with reading(path, "a program"):
        if (size := path.stat().st_size) > MAX_PROGRAM_BYTES:
            raise ModelFileError(f"{size} bytes is past the limit of {MAX_PROGRAM_BYTES}")
        return path.read_bytes()


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelFileError(f"branches and loops are nested past the limit of {MAX_NESTING}")


def check_shape(shape: Sequence[int], limit: int = MAX_ELEMENTS) -> None:
    if len(shape) > MAX_RANK:
        raise ModelFileError(f"a tensor of {len(shape)} axes is past the limit of {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ModelFileError(f"expected no negative sizes, got the shape {list(shape)}")
    if math.prod(max(size, 1) for size in shape) > limit:
        raise ModelFileError(f"the shape {list(shape)} is past the limit of {limit} elements")
