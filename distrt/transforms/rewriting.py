"""Write the operations that stand in for one."""

from distrt.ir.builder import Builder
from distrt.ir.op import Op
from distrt.ir.program import Operation, Value


class Replacement:
    """New values are named after the old result and `tag`, which each pass has for itself."""

    def __init__(self, old: Operation, tag: str) -> None:
        self._builder, self._origin = Builder(f"{old.results[0].name}@{tag}"), old.origin
        self.operations = self._builder.operations

    def emit(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        return self._builder.emit(op, operands, self._origin)

    def give(self, op: Op, operand: Value, result: Value) -> None:
        """Make a value that the rest of the program already reads."""
        self.operations.append(Operation(op, (operand,), (result,), self._origin))
