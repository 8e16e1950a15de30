"""Checks what the user passes, and puts it in the wire's terms."""

import contextlib
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from arenad.client._errors import InvalidArgument
from arenad.v1 import arenad_pb2 as pb

Extents = SupportsIndex | Sequence[SupportsIndex]

_KINDS = {
    "i": pb.NumberType.KIND_SIGNED,
    "u": pb.NumberType.KIND_UNSIGNED,
    "b": pb.NumberType.KIND_UNSIGNED,
    "f": pb.NumberType.KIND_FLOAT,
}


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns NumPy's and protobuf's complaints about a value into ours."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise InvalidArgument(f"{what} is not valid: {error}") from None


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    with refusing("the dtype"):
        result = np.dtype(dtype)
    if result.hasobject or not result.itemsize or result.subdtype:
        raise InvalidArgument(f"a device cannot hold elements of dtype {result}. Use numbers, or a struct of them.")
    return result if result.isnative else result.newbyteorder("=")


def as_array(value: object) -> NDArray[Any]:
    if not hasattr(value, "__array__"):
        raise InvalidArgument(f"the dtype of a {type(value).__name__} would be a guess. Pass a NumPy array.")
    with refusing("the array"):
        return np.asarray(value)


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def as_count(what: str, value: SupportsIndex) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (count := operator.index(value)) < 1 << 63:
            return count
    raise InvalidArgument(f"{what} has {value!r}, which is not a whole number from 0 to 2**63. Divide with //, not /.")


def as_extents(what: str, value: Extents | None) -> tuple[int, ...]:
    if value is None:
        return ()
    several = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return tuple(as_count(what, extent) for extent in (value if several else [value]))  # type: ignore[union-attr, arg-type]


def as_seconds(what: str, value: float | None) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise InvalidArgument(f"{what} is {value!r}. Pass a number of seconds.")
    return None if value is None else float(value)


def as_text(what: str, value: str | bytes) -> str:
    if not isinstance(value, str | bytes):
        raise InvalidArgument(f"{what} is a {type(value).__name__}. Pass its text, such as path.read_text().")
    with refusing(what):
        if isinstance(value, str):
            return value
        return value.decode("utf-16" if value[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")


def as_macro(name: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if value is None or isinstance(value, str | numbers.Real):
        return "" if value is None else str(value)
    raise InvalidArgument(f"the define {name!r} is a {type(value).__name__}. Pass a number or a string.")


def number_type(dtype: np.dtype[Any]) -> pb.NumberType:
    # ml_dtypes calls some of its own types floats, and they are not C's.
    plain = dtype.isbuiltin != 2 and dtype.itemsize <= 8
    return pb.NumberType(kind=_KINDS.get(dtype.kind if plain else "", pb.NumberType.KIND_OPAQUE), size=dtype.itemsize)
