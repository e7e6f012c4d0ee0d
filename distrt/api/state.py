"""A layer's parameters on their way into its store, and out to files."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distrt.deferred import Deferred, FileSource
from distrt.driver.state.sources import (
    ModelFile,
    Source,
    Spool,
    as_array,
    is_worth_a_file,
)
from distrt.driver.state.store import Kind, Store
from distrt.errors import ArgumentError, ModelFileError
from distrt.files import drafted
from distrt.importers.model import Model
from distrt.ir.types import Array, TensorType, is_float
from distrt.mapped import is_mapped, place_of
from distrt.tracing.tensor import Tensor

_MOST_LISTED = 5


class IncompatibleKeys(NamedTuple):
    """What `set_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def store_of(model: Model) -> Store:
    is_large = is_worth_a_file(sum(one.nbytes for one in model.parameters.values()))
    store, opened = Store(uses_files=is_large), functools.cache(ModelFile)
    # Apart, since only the frozen stay in use.
    spools = {Kind.FROZEN: Spool(is_large), Kind.TRAINED: Spool(is_large)}
    for name, array in model.parameters.items():
        kind = Kind.FROZEN if name in model.frozen or not is_float(array.dtype) else Kind.TRAINED
        source: Source
        if isinstance(array, Deferred):
            source = array
        elif place := place_of(array):  # not through the mapping, which would hide a change
            source = FileSource.at(opened(place.file), place.offset, TensorType.of(array))
        elif model.is_borrowed or is_mapped(array):
            source = spools[kind].keep(array)
        else:
            source = np.asarray(array)
        store.add(name, source, kind, is_optional=name in model.optional)
    return store


def match_keys(
    model: Model, parameters: Iterable[str], keys: Collection[str], use_structured_name: bool
) -> tuple[dict[str, str], IncompatibleKeys]:
    """The parameter that each key stands for. One of a tied weight's names is enough."""
    own = {name: name for name in parameters}
    others = model.structured_names if use_structured_name else model.generated_names
    known = {**own, **model.aliases, **others}
    matched = {key: known[key] for key in keys if key in known}
    given = {*matched.values(), *model.unsaved, *model.optional}
    missing = [name for name in own if name not in given]
    return matched, IncompatibleKeys(missing, [key for key in keys if key not in known])


def require_all(keys: IncompatibleKeys, advice: str) -> None:
    missing, unexpected = keys
    faults = [f"no value is given for {_listed(missing)}"] if missing else []
    if unexpected:
        faults.append(f"the layer has no parameter {_listed(unexpected)}")
    if faults:
        raise ArgumentError(f"the state does not fit the layer: {'; '.join(faults)}.\n{advice}")


def kept_values(
    arrays: Mapping[str, ArrayLike],
    names: Mapping[str, str],
    parameters: Mapping[str, Tensor],
    spool: Spool,
) -> dict[str, Source]:
    """A copy for each parameter, in its own type. `names` gives the parameter of each key."""
    values: dict[str, Source] = {}
    for key, name in names.items():
        value = parameters[name]._conformed(arrays[key], "value")
        if name in values and as_array(values[name]).tobytes() != value.tobytes():
            raise ArgumentError(f"{key!r} is tied to {name!r}, but their values differ")
        values[name] = spool.keep(value)
    return values


def write_weights(path: Path, arrays: Mapping[str, Array]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        with drafted(path) as (draft,):
            save_file(dict(arrays), draft)
    except SafetensorError as error:
        raise ModelFileError(f"cannot write {path}: {error}") from error


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more
