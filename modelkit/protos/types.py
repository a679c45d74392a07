"""Immutable, hashable types for ONNX values."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto, TensorShapeProto, TypeProto, helper

from modelkit.errors import BuildTypeError, BuildValueError, printable, require_utf8
from modelkit.protos.elements import DTYPES, element_code, element_name, kind_of

Size = int | str | None
"""A fixed, named or unknown dimension."""

Shape = tuple[Size, ...]

NO_NAMES = frozenset({"", " ", "?", "??", "???", "*", "-", "...", "-1", "None"})
"""What exporters write as the name of any size that they do not know, so that it names none."""


class Type:
    """The type of an ONNX value. Types are immutable and hashable.

    `str(type)` is its spelling in ONNX text. Each kind of type is a subclass, to be told apart
    with `isinstance` or `match`. A plain `Type` means that nothing is known.

    Example:
        >>> isinstance(mk.float32[2], mk.Type), str(mk.float32[2])
        (True, 'float[2]')
    """

    __slots__ = ()

    @property
    def proto(self) -> TypeProto:
        """A new `TypeProto` for this type."""
        return TypeProto()

    def __repr__(self) -> str:
        return "?"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_proto, (self.proto,)


UNKNOWN = Type()
"""The type of a value about which nothing is known."""


@dataclass(frozen=True, slots=True, weakref_slot=True, init=False, eq=False, repr=False)
class TensorType(Type):
    """The type of a tensor. Index an element type to give it a shape, or by `...` for any rank.

    Attributes:
        element: The element type, as a `TensorProto` constant. `dtype` is NumPy's form of it.
        shape: For each axis an int, a name, or None if it is unknown. None for an unknown rank.

    Example:
        >>> images = mk.float32["N", 3, None]
        >>> images, images.shape, images.dtype
        (float[N,3,?], ('N', 3, None), dtype('float32'))
    """

    element: int
    shape: Shape | None

    def __new__(cls, element: int, shape: Shape | None = ()) -> TensorType:
        return interned(element, shape)

    def __getitem__(self, sizes: Any) -> TensorType:
        if sizes is Ellipsis:
            return TensorType(self.element, None)
        listed = sizes if isinstance(sizes, tuple | list) else (sizes,)
        return TensorType(self.element, tuple(as_size(size) for size in listed))

    __iter__ = None  # Python would otherwise iterate for ever through `__getitem__`.

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the elements."""
        if self.element not in DTYPES:
            raise BuildTypeError(f"the element type of {self} is not known")
        return DTYPES[self.element]

    @property
    def proto(self) -> TypeProto:
        return TypeProto.FromString(_serialized(self))

    def __repr__(self) -> str:
        if self.shape == ():
            return element_name(self.element)
        return f"{element_name(self.element)}[{','.join(map(_format, self.shape or ()))}]"


_IN_USE: WeakValueDictionary[tuple[int, Shape | None], TensorType] = WeakValueDictionary()
_INTERNING = Lock()


@lru_cache(maxsize=4096)
def interned(element: int, shape: Shape | None) -> TensorType:
    """The one object for a tensor type, so that types are hashed and compared by identity."""
    if shape and not _PLAIN_SIZES.issuperset(map(type, shape)):
        shape = tuple(map(_plain_size, shape))
    new = object.__new__(TensorType)
    object.__setattr__(new, "element", int(element))
    object.__setattr__(new, "shape", shape)
    with _INTERNING:
        return _IN_USE.setdefault((element, shape), new)


@lru_cache(maxsize=1024)
def _serialized(type: TensorType) -> bytes:
    return helper.make_tensor_type_proto(type.element, type.shape).SerializeToString()


_PLAIN_SIZES = frozenset({int, str, type(None)})


def _plain_size(size: Any) -> Any:
    """An interned type serves whoever asks next, so it holds no subclass of `int` or `str`."""
    if isinstance(size, str):
        return str(size)
    return operator.index(size) if isinstance(size, int | np.integer) else size


@dataclass(frozen=True, slots=True, repr=False)
class SparseType(Type):
    """The type of a sparse tensor, as `mk.sparse_of` makes it.

    Attributes:
        dense: The type of the tensor that it describes.

    Example:
        >>> mk.sparse_of(mk.int64[2]).dense
        int64[2]
    """

    dense: TensorType

    @property
    def proto(self) -> TypeProto:
        return helper.make_sparse_tensor_type_proto(self.dense.element, self.dense.shape)

    def __repr__(self) -> str:
        return f"sparse_tensor({self.dense})"


@dataclass(frozen=True, slots=True, repr=False)
class SequenceType(Type):
    """The type of a sequence, as `mk.sequence_of` makes it.

    Attributes:
        item: The type of each item.

    Example:
        >>> mk.sequence_of(mk.int64[2]).item
        int64[2]
    """

    item: Type

    @property
    def proto(self) -> TypeProto:
        return helper.make_sequence_type_proto(self.item.proto)

    def __repr__(self) -> str:
        return f"seq({self.item})"


@dataclass(frozen=True, slots=True, repr=False)
class OptionalType(Type):
    """The type of a value that may be absent, as `mk.optional_of` makes it.

    Attributes:
        item: The type of the value when it is there.

    Example:
        >>> mk.optional_of(mk.int64[2]).item
        int64[2]
    """

    item: Type

    @property
    def proto(self) -> TypeProto:
        return helper.make_optional_type_proto(self.item.proto)

    def __repr__(self) -> str:
        return f"optional({self.item})"


@dataclass(frozen=True, slots=True, repr=False)
class MapType(Type):
    """The type of a map, as `mk.map_of` makes it.

    Attributes:
        key: The element type of the keys, as a `TensorProto` constant.
        item: The type of each value.

    Example:
        >>> mk.map_of(mk.int64, mk.float32).item
        float
    """

    key: int
    item: Type

    @property
    def proto(self) -> TypeProto:
        return helper.make_map_type_proto(self.key, self.item.proto)

    def __repr__(self) -> str:
        return f"map({element_name(self.key)}, {self.item})"


@dataclass(frozen=True, slots=True, repr=False)
class OpaqueType(Type):
    """The type of a value that only a custom operator understands.

    Attributes:
        domain: The domain that defines it.
        name: Its name in that domain.

    Example:
        >>> mk.OpaqueType("my", "Table").name
        'Table'
    """

    domain: str
    name: str

    @property
    def proto(self) -> TypeProto:
        return TypeProto(opaque_type=TypeProto.Opaque(domain=self.domain, name=self.name))

    def __repr__(self) -> str:
        domain, name = (
            _format(part)
            if part and any(_format(word) != word for word in part.split("."))
            else part
            for part in (self.domain, self.name)
        )
        return f"opaque({domain},{name})" if domain else f"opaque({name})"


SCALAR_TYPES: dict[str, TensorType] = {
    {"bool": "bool_", "object": "string"}.get(dtype.name, dtype.name): TensorType(code)
    for code, dtype in DTYPES.items()
}
"""Each element type under its public name."""


def sequence_of(item: Type | TypeProto) -> SequenceType:
    """The type of a sequence of `item`. At run time it is a list.

    Args:
        item: The type of each item.

    Example:
        >>> mk.sequence_of(mk.float32[None, 2])
        seq(float[?,2])
    """
    return SequenceType(as_type(item))


def optional_of(item: Type | TypeProto) -> OptionalType:
    """The type of an `item` that may be absent. At run time an absent one is None.

    Args:
        item: The type of the value when it is there.

    Example:
        >>> mk.optional_of(mk.int64)
        optional(int64)
    """
    return OptionalType(as_type(item))


def sparse_of(dense: Type | TypeProto) -> SparseType:
    """The type of a sparse tensor that describes a `dense` one.

    Args:
        dense: The type of a tensor.

    Raises:
        BuildError: `dense` is not the type of a tensor.

    Example:
        >>> mk.sparse_of(mk.float32[2, 3])
        sparse_tensor(float[2,3])
    """
    tensor = as_type(dense)
    if not isinstance(tensor, TensorType):
        raise BuildTypeError(f"only a tensor can be sparse, not {tensor}")
    return SparseType(tensor)


def map_of(key: Any, item: Type | TypeProto) -> MapType:
    """The type of a map. At run time it is a dict.

    Args:
        key: `mk.string` or an integer element type.
        item: The type of each value.

    Raises:
        BuildError: The keys are of another type.

    Example:
        >>> mk.map_of(mk.string, mk.float32)
        map(string, float)
    """
    code = element_code(key)
    if code != TensorProto.STRING and DTYPES[code].kind not in "iu":
        raise BuildTypeError(f"a map's keys are integers or strings, not {element_name(code)}")
    return MapType(code, as_type(item))


def as_type(spec: Any) -> Type:
    """The type that a user means by a `Type`, a `TypeProto`, or an element type (a scalar)."""
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, TypeProto):
        return from_proto(spec)
    if isinstance(spec, np.dtype | type | int):
        return TensorType(element_code(spec))
    raise BuildTypeError(f'expected a type such as mk.float32["N", 3], not {spec!r}')


def as_size(size: Any) -> Size:
    """The dimension that a user means. A builder's symbol offers its own as `as_size`."""
    if size is None or (isinstance(size, str) and size):
        require_utf8(size)
        return None if size in NO_NAMES else size
    if hasattr(size, "as_size"):
        return as_size(size.as_size())
    if isinstance(size, bool) or not isinstance(size, int | np.integer):
        raise BuildTypeError(f"a dimension is an int, a name or None, not {size!r}")
    if not 0 <= size < 2**63:
        raise BuildValueError(f"a dimension cannot be {size}; use None or a name when not known")
    return operator.index(size)


def from_proto(proto: TypeProto) -> Type:
    """The type that a proto describes. Denotations are not part of a type."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return _tensor_from_proto(proto.tensor_type)
        case "sparse_tensor_type":
            return SparseType(_tensor_from_proto(proto.sparse_tensor_type))
        case "sequence_type":
            return SequenceType(from_proto(proto.sequence_type.elem_type))
        case "optional_type":
            return OptionalType(from_proto(proto.optional_type.elem_type))
        case "map_type":
            return MapType(proto.map_type.key_type, from_proto(proto.map_type.value_type))
        case "opaque_type":
            return OpaqueType(proto.opaque_type.domain, proto.opaque_type.name)
    return UNKNOWN


def type_of(value: Any) -> Type:
    """The type of a run-time value: an array, a list, a dict, or None for an empty optional."""
    if isinstance(value, np.ndarray | np.generic):
        return TensorType(element_code(value.dtype), value.shape)
    if isinstance(value, list):
        return SequenceType(_common([type_of(item) for item in value]))
    if isinstance(value, dict):
        keys_are_text = any(isinstance(key, str) for key in value)
        key = TensorProto.STRING if keys_are_text else TensorProto.INT64
        return MapType(key, _common([type_of(item) for item in value.values()]))
    return OptionalType(UNKNOWN) if value is None else UNKNOWN


def common_type(a: Type, b: Type) -> Type:
    """The most exact type that describes values of both types: UNKNOWN if they are unlike."""
    if a == b:
        return a
    if isinstance(a, TensorType) and isinstance(b, TensorType) and a.element == b.element:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return TensorType(a.element, None)
        sizes = zip(a.shape, b.shape, strict=True)
        return TensorType(a.element, tuple(m if m == n else None for m, n in sizes))
    if isinstance(a, SequenceType | OptionalType) and isinstance(b, type(a)):
        return type(a)(common_type(a.item, b.item))
    if isinstance(a, MapType) and isinstance(b, MapType) and a.key == b.key:
        return MapType(a.key, common_type(a.item, b.item))
    return UNKNOWN


def has_kind(type: Type, kinds: str) -> bool:
    """Whether this is a tensor whose elements are of one of NumPy's `kinds`."""
    return isinstance(type, TensorType) and type.element in DTYPES and kind_of(type.dtype) in kinds


def _common(types: list[Type]) -> Type:
    result = types[0] if types else UNKNOWN
    for other in types[1:]:
        result = common_type(result, other)
    return result


def _tensor_from_proto(proto: TypeProto.Tensor | TypeProto.SparseTensor) -> TensorType:
    if not proto.HasField("shape"):
        return TensorType(proto.elem_type, None)
    return interned(proto.elem_type, tuple(map(_size_from_proto, proto.shape.dim[:])))


def _size_from_proto(dim: TensorShapeProto.Dimension) -> Size:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None  # Some exporters write -1.
    return None if dim.dim_param in NO_NAMES else dim.dim_param


def _format(size: Size) -> str:
    if size is None:
        return "?"
    if not isinstance(size, str) or (size.isascii() and size.isidentifier()):
        return str(size)
    return '"' + printable(size.replace("\\", "\\\\").replace('"', '\\"')) + '"'
