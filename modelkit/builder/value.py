"""`Value`: a tensor, sequence, optional or map in a graph under construction."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from onnx import TensorProto, TypeProto

from modelkit.builder import memory
from modelkit.builder.array_functions import (
    IMPLEMENTATIONS,
    Registration,
    by_keyword,
    call_function,
    registration,
)
from modelkit.builder.calls.arguments import TypeLike, declaration, read_type
from modelkit.builder.calls.dispatch import call_operator
from modelkit.builder.handles import Form, Handle, Layout, slot_of
from modelkit.builder.memory import Flags
from modelkit.builder.methods import Chained
from modelkit.errors import (
    BuildAttributeError,
    BuildTypeError,
    BuildValueError,
    DataDependenceError,
    ModelkitError,
    ScalarError,
    UnsupportedError,
    printable,
)
from modelkit.graph.draft import Draft
from modelkit.graph.edit import note_value, with_notes
from modelkit.graph.evaluate import constant_data
from modelkit.graph.journal import users_frames
from modelkit.graph.nodes import Node, Slot, owners
from modelkit.infer.facts import merge
from modelkit.protos.elements import Array
from modelkit.protos.metadata import Metadata
from modelkit.protos.types import SequenceType, TensorType, Type
from modelkit.protos.weights import detached

if TYPE_CHECKING:
    from modelkit.builder.graph import Graph
    from modelkit.builder.node_view import NodeView

COMPARISONS: dict[Any, str] = {np.equal: "==", np.not_equal: "!=", np.less: "<", np.greater: ">"}
COMPARISONS |= {np.less_equal: "<=", np.greater_equal: ">="}

_KEYWORDS = {"where", "dtype", "casting"}
"""Those that every ufunc takes, beside `out`."""

_NUMBER_OR_ARRAY = (
    "may be a number or an array of rank 0, and += or its like changes only an array in place; "
    "write a = a + b"
)

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@dataclass(frozen=True)
class Device:
    """Where a value is, as the array API asks: in a graph. New arrays on it join that graph."""

    draft: Draft

    def __repr__(self) -> str:
        return f"<graph {self.draft.root.name!r}>"


class _NotTensorError(BuildTypeError, AttributeError):
    """An `AttributeError` too, so that `hasattr(sequence, "shape")` is False."""


def _unary(function: Any) -> Callable[[Value], Value]:
    return lambda self: self._numpy(function, self)


_FLOAT32, _FLOAT = np.dtype(np.float32), TensorProto.FLOAT
_CONTIGUOUS, _SCALAR = Layout.CONTIGUOUS, Form.SCALAR


def _binary(function: Any) -> Callable[[Value, Any], Value]:
    return lambda self, other: self._numpy(function, self, other)


def _arithmetic(function: Any, op_type: str) -> Callable[[Value, Any], Value]:
    """On two float32 tensors, which is most of a network, NumPy's function is just the operator."""

    def method(self: Value, other: Any) -> Any:
        if type(other) is np.ndarray:
            rank = other.ndim if other.dtype == _FLOAT32 else None
        else:
            rank = _float32_rank(other)
        if rank is not None and (own := _float32_rank(self)) is not None:
            # A product with a vector needs care on onnxruntime, and so does an unknown layout.
            is_plain = (
                own > 1 and rank > 1 if is_product else self._layout and memory.layout_of(other)
            )
            if is_plain:
                return call_operator(self._home.draft, Value, "", op_type, (self, other), {})
        return self._numpy(function, self, other)

    is_product = op_type == "MatMul"
    return method


def _float32_rank(operand: Any) -> int | None:
    if isinstance(operand, Value) and not operand._is_weak and not operand._has_parts:
        tensor = operand._slot.fact.type
        if type(tensor) is TensorType and tensor.element == _FLOAT and tensor.shape is not None:
            return len(tensor.shape)
    return None


def _reflected(function: Any) -> Callable[[Value, Any], Value]:
    return lambda self, other: self._numpy(function, other, self)


def _in_place(function: Any) -> Callable[[Value, Any], Value]:
    return lambda self, other: self._update(self._numpy(function, self, other))


def _method(function: Any) -> Callable[..., Value]:
    def method(self: Value, /, *args: Any, **kwargs: Any) -> Value:
        return self._numpy(function, self, *args, **kwargs)  # type: ignore[no-any-return]

    method.__name__ = function.__name__
    method.__doc__ = (
        f"As `numpy.{function.__name__}`, with this value as its first argument.\n\n"
        "Returns:\n    A new value, of the type and shape that NumPy would give."
    )
    return method


class Value(Handle, Chained):
    """A value in a graph. CamelCase methods are ONNX's operators; the rest is as in NumPy.

    Slices, transposes and reshapes are views, and `a[0] = 2` or `a += 1` writes in place, as on an
    array. In the model each write makes a new tensor.

    Values come from `Graph.input`, from `mk.trace`, and from calls on other values.

    Example:
        >>> x = mk.Graph("g").input("x", mk.float32["N", 4])
        >>> print((x[:, :2] * 2).Relu().sum(axis=1).type)
        float[N]
    """

    __slots__ = ()

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._home = slot.block.draft.block
        self._layout, self._form, self._sharing = _CONTIGUOUS, _SCALAR, None

    @property
    def name(self) -> str:
        """The name that the value has in the built model. `named` sets it."""
        return self._slot.name

    @property
    def type(self) -> Type:
        """The inferred type: a `mk.TensorType`, or that of a sequence, an optional or a map."""
        return self._fact.type

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type of a tensor, as NumPy's. That of strings is `object`."""
        return self._tensor_type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """An `int` for each known dimension, and a symbol that does arithmetic for the others.

        Raises:
            BuildError: The value is no tensor, or its rank is not known.

        Example:
            >>> rows, columns = mk.Graph("g").input("x", mk.float32["N", 4]).shape
            >>> rows * columns
            4*N
        """
        if self._has_parts or getattr(self._fact.type, "shape", None) is None:
            return self._numpy(np.shape, self)  # type: ignore[no-any-return]
        return IMPLEMENTATIONS[np.shape].implementation(self)  # type: ignore[no-any-return]

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise UnsupportedError("a value's shape cannot be assigned; write x = x.reshape(...)")

    @property
    def ndim(self) -> int:
        """The number of axes.

        Raises:
            BuildError: The value is no tensor, or its rank is not known.
        """
        shape = self._tensor_type.shape
        if shape is None:
            raise BuildAttributeError(
                f"the rank of {self._described} is not known; give its input a shape, or reshape it"
            )
        return len(shape)

    @property
    def size(self) -> Any:
        """The number of elements: an `int` or a symbol."""
        return self._numpy(np.size, self)

    @property
    def flags(self) -> Flags:
        """As `numpy.ndarray.flags`, for the layout that NumPy would give the value."""
        return Flags(self)

    @property
    def flat(self) -> Any:
        """As `numpy.ndarray.flat`: the elements in C order, to index, assign to or go over."""
        return self._numpy(np.flatiter, self)

    @flat.setter
    def flat(self, elements: Any) -> None:
        self.flat[:] = elements

    @property
    def itemsize(self) -> int:
        """The number of bytes in an element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        """The number of bytes in all the elements: an `int` or a symbol."""
        return self.size * self.itemsize

    @property
    def T(self) -> Value:
        """The value with its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Value:
        """The value with its last two axes swapped."""
        return self._numpy(np.matrix_transpose, self)  # type: ignore[no-any-return]

    @property
    def real(self) -> Value:
        """The real part."""
        return self._numpy(np.real, self)  # type: ignore[no-any-return]

    @property
    def imag(self) -> Value:
        """The imaginary part, which is zero unless the value is complex."""
        return self._numpy(np.imag, self)  # type: ignore[no-any-return]

    @property
    def device(self) -> Device:
        """The value's graph, in the form that `device=` takes in `mk.xp`.

        Example:
            >>> x = mk.Graph("g").input("x", mk.float32["N"])
            >>> print(mk.xp.zeros(x.shape, device=x.device).type)
            double[N]
        """
        return Device(self._draft)

    def to_device(self, device: Device, /, *, stream: None = None) -> Value:
        """The value itself, for code that is written to the array API.

        Args:
            device: The value's own `device`.
            stream: Not used.

        Raises:
            BuildError: It is another device. A value cannot leave its graph.
        """
        if device not in (self.device, "cpu"):
            raise BuildValueError(f"{self._described} cannot move from {self.device} to {device!r}")
        return self

    @property
    def graph(self) -> Graph:
        """The graph that the value belongs to."""
        return cast("Graph", self._draft.tracing.owner)

    @property
    def producer(self) -> NodeView | None:
        """The node that computes the value: None for an input or an initializer."""
        return self.graph._view(self._slot.node) if self._slot.node else None

    @property
    def consumers(self) -> list[NodeView]:
        """The nodes that read the value, directly or from inside their bodies."""
        slot = self._slot
        holders = (node for use in slot.uses for node in (use, *owners(use)))
        nodes = {n for n in holders if isinstance(n, Node) and n.block is slot.block}
        return [self.graph._view(node) for node in sorted(nodes, key=lambda node: node.serial)]

    @property
    def const_value(self) -> Array | None:
        """A read-only array if the value is a constant or is computed from constants alone.

        It is None for any other value. An input with a default is not a constant, nor is a random
        result. Where there is an array, `np.asarray`, `item`, `int`, `float` and `bool` work too.

        Example:
            >>> g = mk.Graph("g")
            >>> (g.constant([1, 2]) * 2).const_value.tolist()
            [2, 4]
            >>> g.input("x", mk.int64).const_value is None
            True
        """
        data = constant_data(self._slot)
        return detached(data) if isinstance(data, np.ndarray) else data

    def named(self, name: str, *, doc: str = "", metadata: Metadata | None = None) -> Value:
        """Set the value's name, and return the value.

        Args:
            name: A name that no other value of the graph has.
            doc: A doc string, which the model records with the value's type.
            metadata: Metadata entries, likewise.

        Raises:
            BuildError: The name is taken.

        Example:
            >>> mk.Graph("g").input("x", mk.float32).Relu().named("hidden")
            <Value hidden: float>
        """
        draft = self._draft
        slot = slot_of(draft, self)
        if slot.tensor is not None and draft.pooled.get(id(slot.tensor)) is slot:
            # Equal constants are one slot, and the first to be named keeps its name.
            slot = slot if slot.is_generated else draft.stored(slot.tensor, slot.fact)
        with draft.journal.attempting():
            draft.names.assign(slot, name)
            note_value(slot, doc, metadata)
        self._slot = slot
        return self

    def typed(self, type: TypeLike) -> Value:
        """Declare what inference cannot find of the value's type, and return the value.

        The model records it, and later calls rely on it. A guard fails the run where a tensor has
        another shape.

        Args:
            type: It adds to the inferred type, and must agree with it.

        Raises:
            BuildError: It contradicts the inferred type.

        Example:
            >>> g = mk.Graph("g")
            >>> x, keep = g.input("x", mk.float32["N", 3]), g.input("keep", mk.bool_["N"])
            >>> rows = x.Compress(keep, axis=0)
            >>> print(rows.type, rows.typed(mk.float32["kept", None]).type)
            float[?,3] float[kept,3]
        """
        declared, draft = read_type(type), self._draft
        merged = merge(self.type, declared)
        if merged is None:
            raise BuildTypeError(f"{self._described} cannot be declared as {declared}")
        if merged != self.type:
            if (
                draft.tracing.has_guards
                and isinstance(merged, TensorType)
                and merged.shape is not None
            ):
                self._slot = self._numpy(Value.typed, self, merged.shape)._slot
            slot = slot_of(draft, self)
            if slot.node is None and slot.block.parent:  # An input of a body.
                draft.journal.set(slot, "info", declaration(merged))
            elif slot.node is None:  # Other inputs keep the type that they were given.
                self._slot = slot = self.Identity()._slot
            draft.declare(slot, merged)
        if isinstance(type, TypeProto) and (slot := slot_of(draft, self)).node:
            draft.declare(slot, merged)
            draft.journal.set(slot, "info", with_notes(declaration(type), slot))  # For denotations.
        return self

    def reshape(self, *shape: Any, **keywords: Any) -> Value:
        """As `numpy.ndarray.reshape`. Sizes may be symbols or values.

        Args:
            *shape: The sizes, one by one or together. One may be -1, and 0 means zero.
            **keywords: NumPy's, at their defaults.

        Raises:
            BuildError: The number of elements would change.

        Example:
            >>> x = mk.Graph("g").input("x", mk.float32["N", 6])
            >>> print(x.reshape(x.shape[0], 2, 3).type)
            float[N,2,3]
        """
        sizes = shape[0] if len(shape) == 1 else shape or None
        return self._numpy(np.reshape, self, sizes, **keywords)  # type: ignore[no-any-return]

    def transpose(self, *axes: Any) -> Value:
        """As `numpy.ndarray.transpose`.

        Args:
            *axes: The new order of the axes, one by one or together. None reverses them.
        """
        return self._numpy(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[no-any-return]

    def clip(self, min: Any = None, max: Any = None, **keywords: Any) -> Value:
        """As `numpy.ndarray.clip`.

        Args:
            min: The lower limit, or None. It is broadcast.
            max: The upper limit, likewise.
            **keywords: NumPy's, at their defaults.
        """
        return self._numpy(np.clip, self, min, max, **keywords)  # type: ignore[no-any-return]

    def sort(self, axis: int = -1, **keywords: Any) -> None:
        """As `numpy.ndarray.sort`, which sorts in place.

        Args:
            axis: The axis to sort along.
            **keywords: `kind` or `stable`. The sort is stable whatever they say.
        """
        self[...] = self._numpy(np.sort, self, axis, **keywords)

    def fill(self, value: Any) -> None:
        """As `numpy.ndarray.fill`.

        Args:
            value: The number that each element becomes.
        """
        self[...] = value

    def copy(self, order: str = "C") -> Value:
        """The same elements in memory of their own, to be written apart from this value's.

        Args:
            order: NumPy's layout for the copy, which decides only whether a later `reshape` of it
                is a view.

        Example:
            >>> x = mk.Graph("g").input("x", mk.float32[3])
            >>> y = x.copy()
            >>> y[0] = 1
            >>> x.name, y.producer.op_type
            ('x', 'ScatterND')
        """
        copy = Value(slot := self._slot)
        if not slot.block.is_open:
            copy._home = self._home
        copy._form = self._form
        if order != "C":
            copy._layout = _layout_in(order, copy, self)
        return copy

    astype = _method(np.astype)
    ravel = _method(np.ravel)
    squeeze, swapaxes = _method(np.squeeze), _method(np.swapaxes)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    var, std = _method(np.var), _method(np.std)
    max, min = _method(np.max), _method(np.min)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)
    cumsum, cumprod = _method(np.cumsum), _method(np.cumprod)
    argsort, round, dot = _method(np.argsort), _method(np.round), _method(np.dot)
    take, repeat = _method(np.take), _method(np.repeat)
    diagonal, trace = _method(np.diagonal), _method(np.trace)
    searchsorted, argpartition = _method(np.searchsorted), _method(np.argpartition)
    choose, put = _method(np.choose), _method(np.put)

    def conjugate(self) -> Value:
        """As `numpy.ndarray.conjugate`, which gives a real array back as it is."""
        return self._numpy(np.conjugate, self) if self.dtype.kind == "c" else self

    conj = conjugate

    def flatten(self, /, *args: Any, **kwargs: Any) -> Value:
        """As `numpy.ndarray.flatten`."""
        return self.ravel(*args, **kwargs).copy()

    def nonzero(self) -> tuple[Value, ...]:
        """As `numpy.nonzero`: for each axis, the positions of the elements that are not zero."""
        return self._numpy(np.nonzero, self)  # type: ignore[no-any-return]

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __add__, __radd__ = _arithmetic(np.add, "Add"), _reflected(np.add)
    __sub__, __rsub__ = _arithmetic(np.subtract, "Sub"), _reflected(np.subtract)
    __mul__, __rmul__ = _arithmetic(np.multiply, "Mul"), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _arithmetic(np.divide, "Div"), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _arithmetic(np.matmul, "MatMul"), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = _in_place(np.divide), _in_place(np.floor_divide)
    __imod__, __ipow__, __imatmul__ = map(_in_place, (np.remainder, np.power, np.matmul))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __getitem__ = _binary(operator.getitem)

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self._numpy(np.equal, self, other)

    def __ne__(self, other: Any) -> Value:  # type: ignore[override]
        return NotImplemented if other is None else self._numpy(np.not_equal, self, other)

    def __hash__(self) -> int:
        if memory.WATCHER.get():
            raise no_data(
                f"{self._described} has no data until the model runs, so it cannot be a key of a "
                "dict or a member of a set",
                "index an array, or use np.unique or np.isin",
            )
        return self._hash()

    def _hash(self) -> int:
        return object.__hash__(self)

    def __setitem__(self, index: Any, update: Any) -> None:
        # Python ends `x[i] += 1` by assigning the view to the place that it has just written.
        if not (isinstance(update, Value) and update._is_part(self, index)):
            self._write(self._numpy(operator.setitem, self, index, update)._slot)

    @property
    def _is_writeable(self) -> bool:
        return True

    def _is_part(self, whole: Value, index: Any) -> bool:
        """Whether it is the view `whole[index]`."""
        return False

    def _write(self, slot: Slot) -> None:
        """Give it new elements, in place."""
        memory.overwrite(self, slot)

    def _update(self, result: Value) -> Value:
        """What `+=` leaves in a variable: an array is changed, and a number is replaced."""
        if not memory.is_mutable(self):
            return result
        if self._form is Form.EITHER and getattr(self.type, "shape", None) == ():
            memory.invalidate_others(self)
            memory.invalidate(self, _NUMBER_OR_ARRAY)
            return result
        self._numpy(Value._update, self, result)
        return self

    def __len__(self) -> int:
        if self.ndim == 0:
            raise ScalarError(f"{self._described} is a scalar, and has no length")
        if not isinstance(length := self.shape[0], int):
            raise no_data(f"the length of {self._described} is not known until the model runs")
        return length

    def __iter__(self) -> Iterator[Value]:
        if self.ndim == 0:
            raise ScalarError(f"{self._described} is a scalar, and has no items")
        # The length is asked for late, since `np.iterable` drops the iterator unread.
        return (self[i] for length in map(len, [self]) for i in range(length))

    def __contains__(self, item: Any) -> NoReturn:
        raise DataDependenceError(
            f"Python cannot search {self._described}, which has no data until the model runs; "
            "use np.isin or (x == item).any()"
        )

    def __bool__(self) -> bool:
        if (data := self.const_value) is None:
            raise no_data(
                f"Python cannot branch on {self._described}, which has no data until the model runs"
            )
        return bool(data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._data(), dtype, copy=copy)

    def __index__(self) -> int:
        return operator.index(self._data())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def item(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.item`, for a value that has a `const_value`."""
        return self._data().item(*args, **kwargs)

    def tolist(self, *args: Any, **kwargs: Any) -> Any:
        """As `numpy.ndarray.tolist`, for a value that has a `const_value`."""
        return self._data().tolist(*args, **kwargs)

    def _data(self) -> Array:
        if (data := self.const_value) is not None:
            return data
        if not self._is_weak and self._slot.tensor is not None:
            raise DataDependenceError(
                f"{self._described} is an input, so a run may replace its default; "
                "g.drop_input makes it a constant"
            )
        raise no_data(
            f"{self._described} has no data until the model runs, so it cannot become a Python "
            "number or a NumPy array"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc in COMPARISONS and type(first := args[0]) is np.ndarray and not first.ndim:
            args = (first[()], *args[1:])  # NumPy wraps the scalar of `np.float64(2) < x`.
        return self._numpy(ufunc if method == "__call__" else (ufunc, method), *args, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._numpy(func, *args, **kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise BuildValueError(
                f"mk.xp follows the array API up to {API_VERSIONS[-1]}, not {api_version!r}"
            )
        return importlib.import_module("modelkit.xp")

    def __copy__(self) -> Value:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Value:
        return self.copy("K")

    def __repr__(self) -> str:
        return f"<Value {printable(self.name)}: {self.type}>"

    @property
    def _tensor_type(self) -> TensorType:
        if not isinstance(type := self._fact.type, TensorType):
            hint = "; see SequenceLength and SequenceAt" if isinstance(type, SequenceType) else ""
            raise _NotTensorError(f"{self._described} is not known to be a tensor{hint}")
        return type

    def _operate(
        self, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return call_operator(self._home.draft, Value, domain, name, (self, *args), keywords)

    def _numpy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_numpy(self._draft, function, args, kwargs)
        except ModelkitError as error:
            error.__traceback__ = users_frames(error.__traceback__)
            raise


def no_data(message: str, remedy: str = "") -> DataDependenceError:
    """The error for Python that asks for data. Under the tracer, that knows the remedy best."""
    fallback = "" if memory.WATCHER.get() else "decorate this function with @mk.script"
    return DataDependenceError(message, hint=remedy or fallback)


def call_numpy(draft: Draft, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Add one of NumPy's functions to a graph."""
    how = registration(function, (*args, *kwargs.values()))
    is_as_given = how.traced and not isinstance(function, np.ufunc)
    args, named = (args, dict(kwargs)) if is_as_given else by_keyword(function, how, args, kwargs)
    order = how.order
    if named and not is_as_given:
        if "out" in named or (isinstance(function, np.ufunc) and not _KEYWORDS.isdisjoint(named)):
            return call_numpy(draft, np.ufunc, (function, args, named), {})
        if order and not how.view:
            order = named.pop("order", order)
    if (
        how.view
        and not how.traced
        and not draft.tracing.is_lowering
        and type(args[0] if args else None) is np.ndarray
    ):
        watcher = memory.WATCHER.get()
        args = (watcher.mirror(draft, args[0]) if watcher else args[0], *args[1:])
    result = call_function(draft, function, how, args, named)
    if how.view:
        return result
    if type(result) in (tuple, list):
        return type(result)(_as_new(part, how, order, args) for part in result)
    return _as_new(result, how, order, args)


def with_shape_of(slot: Slot, before: Slot) -> Slot:
    """A write never changes a shape, though inference may lose it."""
    merged = merge(slot.fact.type, before.fact.type)
    if merged is not None and merged != slot.fact.type and slot.node:
        slot.block.draft.declare(slot, merged)
    return slot


def _as_new(result: Any, how: Registration, order: str | None, operands: Sequence[Any]) -> Any:
    """A new handle, so that a write to a result never reaches an operand."""
    if not isinstance(result, Value) or result._is_weak:
        return result
    new = result.copy() if result._has_parts else Value(result._slot)
    layout = _layout_in(order, new, operands)
    for part in (new.real, new.imag, new) if new._has_parts else (new,):
        part._layout, part._form = layout, Form.ARRAY if how.zero_d else _SCALAR
    return new


def _layout_in(order: str | None, new: Value, operands: Any) -> Layout:
    """The layout of a new array that NumPy makes in this order."""
    if order == "C" or len(getattr(new._fact.type, "shape", None) or ()) < 2:
        return _CONTIGUOUS
    is_kept = order in ("K", "A") and memory.layout_of(operands)
    return _CONTIGUOUS if is_kept else Layout.UNKNOWN
