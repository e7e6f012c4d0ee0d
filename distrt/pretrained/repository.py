"""The files of a model or an adapter, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from distrt import progress
from distrt.api.weight_files import open_safetensors, open_weights, read_index
from distrt.deferred import Deferred
from distrt.errors import ModelFileError
from distrt.pretrained.pickled import open_pickled

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

# What tokenizers and processors save. Nothing else in a user's folder may travel with a model.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.*.json", "tekken.json", "*vocab.json", "vocab*.txt"),
    *("tokenizer.model*", "s*piece*.model", "spm*.model", "*.spm", "*.tiktoken"),
)
TOKENIZER_SETTINGS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("normalizer.json", "bpe.codes", "chat_template.*", "additional_chat_templates/*"),
)
_COMPANIONS = (*VOCABULARIES, *TOKENIZER_SETTINGS, "*processor_config.json")
_CODE = "*.py"
_FORMATS = {"model{}.safetensors": open_safetensors, "pytorch_model{}.bin": open_pickled}


@dataclass(frozen=True)
class Repository:
    """`hub` has the arguments that download from one commit, if it is not a user's folder."""

    name: str
    folder: Path
    patterns: Sequence[str]  # of the files that go with the model when it is saved
    subfolder: str = ""
    hub: Mapping[str, Any] | None = None

    @staticmethod
    def find(name: str, subfolder: str = "", trusts: bool = False, **hub: Any) -> Repository:
        """Fetches its small files, and if the user `trusts` it, its code."""
        companions = (*_COMPANIONS, _CODE) if trusts else _COMPANIONS
        if os.path.isdir(name):
            return Repository(os.path.abspath(name), Path(name, subfolder).absolute(), companions)
        if os.path.exists(name) or name.startswith((".", "/", "~")):
            raise ModelFileError(f"{name}: expected a folder that holds a {CONFIG}")
        small = [CONFIG, ADAPTER_CONFIG, "generation_config.json", "*.index*.json", *companions]
        snapshot = _download(name, subfolder, small, hub)
        pinned = hub | {"revision": snapshot.name}
        return Repository(name, snapshot / subfolder, companions, subfolder, pinned)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, names: Sequence[str]) -> None:
        if self.hub is not None and (
            self.hub.get("force_download") or not all(map(self.has, names))
        ):
            _download(self.name, self.subfolder, list(map(glob.escape, names)), self.hub)

    def weights(self, variant: str | None) -> dict[str, Deferred]:
        """From the files that transformers would choose."""
        tag = f".{variant}" if variant else ""
        for pattern, open_file in _FORMATS.items():
            whole, index = pattern.format(tag), f"{pattern.format('')}.index{tag}.json"
            self.fetch([whole, index])
            if self.has(whole):
                return open_weights(self.folder / whole, open_file)
            if self.has(index):
                self.fetch(sorted(set(read_index(self.folder / index).values())))
                return open_weights(self.folder / index, open_file)
        raise ModelFileError(
            f"{self.name} has no weights: expected model{tag}.safetensors or its index"
        )

    def companions(self) -> dict[str, bytes]:
        """Read now, since the folder may be gone when the model is saved."""
        paths = {path for pattern in self.patterns for path in self.folder.glob(pattern)}
        names = (str(path.relative_to(self.folder)) for path in paths if path.is_file())
        return {name: (self.folder / name).read_bytes() for name in names}


def write_companions(files: Mapping[str, bytes], folder: Path) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(contents)


def _download(name: str, subfolder: str, patterns: Sequence[str], hub: Mapping[str, Any]) -> Path:
    prefix = f"{glob.escape(subfolder)}/" if subfolder else ""
    try:
        with progress.task(f"Downloading {name}", unit="B") as task:
            return Path(
                huggingface_hub.snapshot_download(
                    name,
                    allow_patterns=[prefix + pattern for pattern in patterns],
                    tqdm_class=task.tqdm_class(),
                    **hub,
                )
            )
    except hub_errors.GatedRepoError:
        raise ModelFileError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or pass token="
        ) from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise ModelFileError(
            f"{name} is neither a folder nor a model on the hub. If it is private, run "
            "`hf auth login` or pass token="
        ) from None
    except Exception as error:  # the hub's client has errors of several libraries
        raise ModelFileError(
            f"{name} is not a folder, and cannot be downloaded: {error}"
        ) from error
