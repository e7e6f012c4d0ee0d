"""The types that a custom op may declare for its attributes."""

from collections.abc import Iterable, Mapping

from distrt.errors import CustomOpError

ACCEPTED: Mapping[str, tuple[type, ...]] = {  # the first is what the kernel gets
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "str": (str,),
}
_PADDLE = {"int64_t": "int", "double": "float", "std::string": "str"}


def parse_declarations(op: str, declarations: Iterable[str]) -> dict[str, str]:
    """The types by name, from "name" or "name: type". Paddle's C++ spellings are understood."""
    types = {}
    for declaration in declarations:
        name, _, written = (part.strip() for part in declaration.partition(":"))
        element = written.removeprefix("std::vector<").removesuffix(">").removesuffix("[]")
        kind = _PADDLE.get(element, element)
        if not name.isidentifier() or name in types or (written and kind not in ACCEPTED):
            raise CustomOpError(
                f"{op}: expected attributes with distinct names and a type of "
                f"{', '.join(ACCEPTED)} or a list such as int[], got {declaration!r}"
            )
        types[name] = kind if element == written else f"{kind}[]"
    return types
