"""Model files are data from anywhere: what they may ask for, and how damage is reported."""

import math
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from distrt.errors import DistrtError, ModelFileError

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
"""What Python raises when data lacks the structure that the code expects."""


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Report anything that is wrong with the file under its name."""
    try:
        yield
    except DistrtError as error:
        raise ModelFileError(f"{path}: {error}") from None
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror or error}") from None
    except RecursionError:
        raise ModelFileError(f"{path}: expected {expected}, but it is nested too deeply") from None
    except MALFORMED as error:
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise ModelFileError(
            f"{path}: expected {expected}, but it is damaged or cut short ({cause})"
        ) from error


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
