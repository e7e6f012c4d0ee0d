"""Find the files of a saved model, given a prefix, a folder or any one of them."""

import glob
from dataclasses import dataclass
from pathlib import Path

from distrt.errors import ModelFileError

PROGRAM_SUFFIXES = (".json", ".pdmodel")
_SUFFIXES = (*PROGRAM_SUFFIXES, ".pdiparams.info", ".pdiparams", ".meta")
LOOSE = "__model__"  # the program's name when each parameter has a file of its own


@dataclass(frozen=True)
class ModelFiles:
    """`prefix + suffix` is the forward function, and `prefix.<name> + suffix` any other."""

    prefix: Path
    suffix: str

    def file(self, suffix: str, function: str = "forward") -> Path:
        middle = "" if function == "forward" else f".{function}"
        return self.prefix.with_name(f"{self.prefix.name}{middle}{suffix}")

    def functions(self) -> list[str]:
        names = ["forward"] if self.file(self.suffix).is_file() else []
        pattern = f"{glob.escape(self.prefix.name)}.*{self.suffix}"
        for path in sorted(self.prefix.parent.glob(pattern)) if self.suffix else ():
            name = path.name[len(self.prefix.name) + 1 : -len(self.suffix)]
            if name.isidentifier() and _is_program(path):
                names.append(name)
        return names


def strip_suffix(path: Path) -> Path:
    suffix = next((one for one in _SUFFIXES if path.name.endswith(one)), "")
    return path.with_name(path.name.removesuffix(suffix) or path.name)


def at_prefix(prefix: Path, suffixes: tuple[str, ...] = PROGRAM_SUFFIXES) -> ModelFiles | None:
    suffixes = (*suffixes, "") if prefix.name == LOOSE else suffixes
    candidates = (ModelFiles(prefix, suffix) for suffix in suffixes)
    return next((files for files in candidates if files.functions()), None)


def locate(path: Path) -> ModelFiles:
    """Where both formats lie side by side, the `.json` is taken unless the other is named."""
    path = path.absolute() if path.name in ("", "..") else path
    if path.is_file():
        named = (path.suffix,) if path.suffix in PROGRAM_SUFFIXES else PROGRAM_SUFFIXES
        found = at_prefix(strip_suffix(path), named) or at_prefix(path.with_name(LOOSE))
        if found is None:
            raise ModelFileError(f"{path}: expected a .json or .pdmodel program beside it")
        return found
    if path.name and (found := at_prefix(path)):
        return found
    if path.is_dir():
        return _in_folder(path)
    raise ModelFileError(f"{path}: no such file or folder, and no model has this prefix")


def _in_folder(folder: Path) -> ModelFiles:
    prefixes = {strip_suffix(path).name for path in folder.iterdir() if _is_program(path)}
    models = sorted(name for name in prefixes if name.rpartition(".")[0] not in prefixes)
    if len(models) > 1:
        raise ModelFileError(
            f"{folder}: expected one model, but it holds {', '.join(models)}; add one to the path"
        )
    if not models or (found := at_prefix(folder / models[0])) is None:
        raise ModelFileError(f"{folder}: expected a folder with a .json or .pdmodel program")
    return found


def _is_program(path: Path) -> bool:
    """Exports often come with other JSON files, such as a tokenizer's."""
    if not path.is_file():
        return False
    if path.suffix != ".json":
        return path.suffix == ".pdmodel" or path.name == LOOSE
    with path.open("rb") as file:
        return b'"base_code"' in file.read(256) or path.with_suffix(".pdiparams").exists()
