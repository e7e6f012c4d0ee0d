"""Choose the files that travel with a job, and lay them out as links for Ray to upload.

Ray itself would apply the user's `excludes` to distrt too, ship a virtual environment under any
unusual name, and read all of a huge folder before it found it too large.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from distrt.api.arguments import require
from distrt.driver.cluster import bootstrap, ray_internals
from distrt.errors import ArgumentError, format_bytes

_IGNORE_FILES = (".gitignore", ".rayignore")  # which have had their effect, and must have no more
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_ENTRY_BYTES = 76  # of a zip file for each member, besides twice its name


def staged(
    runtime_env: Mapping[str, Any], folder: Path, script: Path, stage: Path
) -> dict[str, Any]:
    """`runtime_env` with the links in `stage` as its folders. `script` is relative to `folder`."""
    environment = dict(runtime_env)
    excludes, modules = environment.pop("excludes", None) or [], environment.get("py_modules") or []
    require("excludes", excludes, list | tuple, "a list of patterns")
    require("py_modules", modules, list | tuple, "a list")
    # Python looks beside the script first, and would take another distrt from there.
    rivals = [folder / place / "distrt" for place in (script.parent, "")]
    packages = [one for one in rivals if (one / "__init__.py").is_file()]
    files = _chosen(folder, excludes, packages) | {script: folder / script}
    environment["working_dir"] = _linked(files, stage / "working_dir")
    ours = {Path(name): path for name, path in bootstrap.package_files().items()}
    environment["py_modules"] = [os.path.join(_linked(ours, stage / "ours"), "distrt")]
    for number, module in enumerate(modules):
        if package := _folder_of(module):
            module = _linked(_chosen(package, excludes), stage / str(number) / package.name)
        environment["py_modules"].append(module)
    return environment


def _folder_of(module: object) -> Path | None:
    if isinstance(module, ModuleType) and len(places := list(getattr(module, "__path__", []))) == 1:
        module = places[0]
    is_folder = isinstance(module, str | Path) and os.path.isdir(module)
    return Path(os.path.abspath(str(module))) if is_folder else None


def _chosen(folder: Path, excludes: Sequence[str], others: Sequence[Path] = ()) -> dict[Path, Path]:
    """Its files and folders by their relative paths, without the `others`."""
    files: dict[Path, Path] = {}
    sizes, total = Counter[str](), 0

    def is_left_out(path: Path) -> bool:
        if path == folder:
            return False
        if not os.path.isdir(path):
            return path.name in _IGNORE_FILES or not os.path.isfile(path)
        is_loop = path.is_symlink() and any(map(path.samefile, path.parents))
        is_environment = any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS)
        return is_loop or is_environment or path in others

    def take(path: Path) -> None:
        nonlocal total
        if path == folder:
            return
        files[name := path.relative_to(folder)] = path
        size = _ENTRY_BYTES + 2 * len(bytes(name)) + (0 if path.is_dir() else path.stat().st_size)
        sizes[name.parts[0]] += size
        if (total := total + size) > ray_internals.MOST_UPLOAD_BYTES:
            raise _too_large(folder, sizes)

    ray_internals.walk_as_uploaded(folder, excludes, is_left_out, take)
    return files


def _too_large(folder: Path, sizes: Counter[str]) -> ArgumentError:
    largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3))
    return ArgumentError(
        f"{folder} is too large to ship: Ray takes {format_bytes(ray_internals.MOST_UPLOAD_BYTES)}"
        f", and the largest parts so far are {largest}. Name what the job does not need in a "
        ".rayignore file there, and keep data and models where the cluster can read them"
    )


def _linked(files: Mapping[Path, Path], top: Path) -> str:
    top.mkdir(parents=True)
    for name, path in files.items():
        (top / name if path.is_dir() else (top / name).parent).mkdir(parents=True, exist_ok=True)
        if not path.is_dir():
            (top / name).symlink_to(path.absolute())
    return str(top)
