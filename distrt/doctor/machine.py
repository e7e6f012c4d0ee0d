"""What a machine has. Like `bootstrap`, this is sent by value to nodes that may lack distrt.

It opens no GPU, which would take memory from whoever is using the card.
"""

import contextlib
import ctypes
import platform
import re
import subprocess
from importlib.metadata import distributions
from typing import TypedDict

import psutil  # Ray brings its own

from distrt.driver.cluster.bootstrap import versions

_LISTED = re.compile(r"ray|torch|nvmath-python|(cupy|nvidia-nccl|nvidia-cudnn)(-cu(da)?\d+x?)?")
_SMI_SECONDS = 20  # it hangs on a card that has fallen off the bus


class Card(TypedDict):
    name: str
    memory: int  # these two are 0 where the driver does not say
    used: int


class Machine(TypedDict):
    python: str
    libraries: dict[str, str | None]  # that workers need
    packages: dict[str, str]  # others of interest, where they are installed
    cuda: str | None  # the latest that the NVIDIA driver supports
    cards: list[Card]
    driver: str | None
    driver_fault: str | None
    memory: int
    available: int


def survey() -> Machine:
    cards, driver, fault = _ask_nvidia_smi()
    memory = psutil.virtual_memory()
    return {
        "python": platform.python_version(),
        "libraries": versions(),
        "packages": _packages(),
        "cuda": _cuda_of_driver(),
        "cards": cards,
        "driver": driver,
        "driver_fault": fault,
        "memory": memory.total,
        "available": memory.available,
    }


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for package in distributions():  # in the order of the path, so the first is the one in use
        name = (package.name or "").lower().replace("_", "-")
        if _LISTED.fullmatch(name):
            found.setdefault(name, package.version)
    return dict(sorted(found.items()))


def _cuda_of_driver() -> str | None:
    number = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None


def _ask_nvidia_smi() -> tuple[list[Card], str | None, str | None]:
    """The cards, the driver's version, and what went wrong."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,memory.used,driver_version"]
    command.append("--format=csv,noheader,nounits")
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=_SMI_SECONDS)
    except FileNotFoundError:
        return [], None, None
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], None, str(error)
    if run.returncode:
        return [], None, (run.stdout + run.stderr).strip().partition("\n")[0] or "it gave no reason"
    rows = [row for line in run.stdout.splitlines() if len(row := line.rsplit(", ", 3)) == 4]
    cards: list[Card] = [
        {"name": name, "memory": _bytes(memory), "used": _bytes(used)}
        for name, memory, used, _ in rows
    ]
    return cards, rows[0][3] if rows else None, None


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0
