"""The array library that plain op definitions are written against."""

import importlib
from typing import Any

import numpy as np

from distrt.ir.types import Array


class ArrayModule:
    """NumPy's functions, or a device's versions of them, and the few that NumPy lacks.

    Ops may use only what CuPy also offers. A device overrides the methods below.
    """

    module: Any = np
    special_module = "scipy.special"

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def activate(self) -> None:
        """Direct this thread's array operations to this device."""

    def special(self, name: str, *operands: Any) -> Array:
        """A function of `scipy.special`, in the dtype of its last operand."""
        # That is slow to import, and most programs never need it.
        function = getattr(importlib.import_module(self.special_module), name)
        return function(*operands).astype(operands[-1].dtype, copy=False)

    def scatter_add(self, target: Array, index: Any, values: Array) -> None:
        """`target[index] += values`, counting every repeat of an index."""
        np.add.at(target, index, values)

    def distinct(self, indices: Array, size: int) -> tuple[Array, Array]:
        """Positions below `size` that include all `indices`, and where each index is among them."""
        return np.unique(indices, return_inverse=True)

    def require(self, condition: Array, error: Exception) -> None:
        """Fail the step with `error` unless `condition` holds everywhere.

        A device may put the check off until the step ends, so callers must stay in bounds anyway.
        """
        if not np.all(condition):
            raise error


HOST = ArrayModule()
