"""One call of an operator, as the rules of inference see it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeGuard, TypeVar

import numpy as np
from onnx import AttributeProto, TensorProto

from modelkit.engine import binding
from modelkit.engine.registry import find_kernel
from modelkit.errors import BAD_AXIS, BuildError, ModelkitError, plural, printable
from modelkit.infer.facts import (
    MAX_KNOWN,
    BadIndex,
    Conflict,
    Fact,
    broadcast_size,
    clash,
    is_complete,
)
from modelkit.ops.schemas import Operator
from modelkit.ops.signature import bind_types, check_inputs, check_outputs
from modelkit.protos.elements import element_name
from modelkit.protos.nodes import attribute_value
from modelkit.protos.tensors import tensor_type
from modelkit.protos.types import UNKNOWN, Shape, Size, TensorType, Type, has_kind, interned

_ALL = slice(None)

Protos = Mapping[str, AttributeProto]


class Call:
    """A call whose counts, attribute kinds and element types fit the schema."""

    __slots__ = ("_decoded", "attributes", "inputs", "operator", "results", "subject")

    def __init__(
        self,
        operator: Operator,
        inputs: tuple[Fact | None, ...],
        attributes: Protos,
        results: tuple[Type, ...],
        decoded: dict[str, Any] | None = None,
    ) -> None:
        self._decoded = {} if decoded is None else decoded
        """The values of attributes, which calls with the same attributes share."""
        self.operator = operator
        self.subject = ""
        """The name for messages, where one operator borrows the rule of another."""
        self.inputs = inputs
        self.attributes = attributes
        self.results = results
        """The output types as far as the schema gives them, without shapes."""

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def type(self, position: int) -> Type:
        fact = self.inputs[position]
        assert fact is not None
        return fact.type

    def shape(self, position: int) -> Shape | None:
        """The shape of an input, or None if it is omitted or of unknown rank."""
        fact = self.inputs[position] if position < len(self.inputs) else None
        return fact.type.shape if fact and isinstance(fact.type, TensorType) else None

    def values(self, position: int) -> tuple[Any, ...] | None:
        fact = self.inputs[position] if position < len(self.inputs) else None
        return fact.values if fact else None

    def number(self, position: int) -> Any:
        """The value of an input of one element, as far as it is known."""
        values = self.values(position)
        return values[0] if values and len(values) == 1 else None

    def elements(self, position: int) -> tuple[Any, ...] | None:
        """The values of a small input, with None for each that is not known."""
        values = self.values(position)
        count = small_count(self.shape(position))
        return (None,) * count if values is None and count is not None else values

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value, else the schema's default, else `default`. Do not change it."""
        if name not in self._decoded:
            spec = self.operator.attributes.get(name)
            proto = self.attributes.get(name) or (spec.default if spec else None)
            self._decoded[name] = None if proto is None else attribute_value(proto)
        value = self._decoded[name]
        return default if value is None else value

    def argument(self, name: str, default: Any = None) -> tuple[Any, ...] | None:
        """A list that is an attribute at some opsets and an input at others.

        It is `default` when absent, and None when even its length is unknown.
        """
        if name in self.attributes:
            value = self.attribute(name)
            return tuple(value) if isinstance(value, list) else (value,)
        for position, parameter in enumerate(self.operator.inputs):
            if parameter.name == name and self.has(position):
                return self.elements(position)
        return default  # type: ignore[no-any-return]

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        if not -rank <= axis < rank:
            valid = f"the axes are {-rank} to {rank - 1}" if rank else "a scalar has no axes"
            self.fail(f"cannot use axis {axis} with {self.type(0)}: {valid}", code=BAD_AXIS)
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        counted = [self.axis(axis, rank) for axis in axes]
        if len(set(counted)) < len(counted):
            self.fail(
                f"cannot use the axes {format_sizes(axes)} with {self.type(0)}: one is repeated"
            )
        return counted

    def need_rank(self, position: int, *ranks: int) -> None:
        shape = self.shape(position)
        if shape is not None and len(shape) not in ranks:
            self._refuse(position, f"have rank {' or '.join(map(str, ranks))}")

    def need_axes(self, position: int, least: int) -> None:
        shape = self.shape(position)
        if shape is not None and len(shape) < least:
            self._refuse(position, f"have rank {least} or more")

    def sizes(self, position: int, rank: int) -> Shape:
        """The shape of an input that must have this rank."""
        self.need_rank(position, rank)
        return self.shape(position) or (None,) * rank

    def need_shape(self, position: int, wanted: Sequence[Size], meaning: str = "") -> None:
        """Refuse an input that cannot have a shape. `meaning` says where the shape comes from."""
        if not may_match(self.shape(position), wanted):
            self._refuse(position, f"have the shape {format_sizes(wanted)}", meaning)

    def need_alike(self, position: int, other: int) -> None:
        if (wanted := self.shape(other)) is not None:
            self.need_shape(position, wanted, f"that of {self.operator.input_at(other).name}")

    def need_values(self, position: int, least: Any, most: Any = None, meaning: str = "") -> None:
        """Refuse known elements that are out of range. A bound that is no number is ignored."""
        name = self.operator.input_at(position).name if self.has(position) else ""
        for value in self.values(position) or ():
            self._need_between(name, value, least, most, meaning)

    def bounded(self, name: str, least: int, most: int | None = None) -> Any:
        """An attribute that must lie in a range, if it has a value."""
        value = self.attribute(name)
        self._need_between(name, value, least, most)
        return value

    def need_multiple(self, count: Size, of: Size, noun: str, parts: str) -> None:
        if isinstance(count, int) and isinstance(of, int) and (of < 1 or count % of):
            self.fail(f"cannot share {plural(count, noun)} among {of} {parts}")

    def need_float_type(self, name: str) -> None:
        """Refuse an attribute that names an element type which is no float."""
        code = self.attribute(name)
        if code is not None and not has_kind(TensorType(code, None), "f"):
            self.fail(f"needs {name} to be a float type, not {element_name(code)}")

    def need_scalar(self, *positions: int) -> None:
        """Refuse an input of several elements, or none. Runtimes take [1] for a scalar."""
        for position in positions:
            if any(clash(size, 1) for size in self.shape(position) or ()):
                self._refuse(position, "hold one element")
            self.need_rank(position, 0, 1)

    def need_broadcast(self, position: int, target: Shape | None) -> None:
        """Refuse an input that cannot be stretched to a shape without changing that shape."""
        shape = self.shape(position)
        if shape is None or target is None:
            return
        pairs = zip(reversed(shape), reversed(target), strict=False)
        if len(shape) > len(target) or any(clash(m, n) and m != 1 for m, n in pairs):
            name = self.operator.input_at(position).name
            self.fail(
                f"cannot broadcast its {name}, {self.type(position)}, to {format_sizes(target)}"
            )

    def need_indices(self, position: int, axis: int, size: Size, part: slice = _ALL) -> None:
        """Refuse known indices, or a `part` of them, outside an axis of the first input."""
        if size == 0 and small_count(self.shape(position)) and self.values(position) is None:
            self.fail(f"cannot use any index with {self.type(0)}: axis {axis} is empty", BadIndex)
        for index in (self.values(position) or ())[part]:
            if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
                reason = f"axis {axis} has {plural(size, 'element')}"
                self.fail(f"cannot use index {index} with {self.type(0)}: {reason}", BadIndex)

    def broadcast(self, a: Shape | None, b: Shape | None) -> Shape | None:
        if a is None or b is None:
            return None
        if not b or a == b:
            return a
        if len(a) < len(b):
            a = (1,) * (len(b) - len(a)) + a
        extra = len(a) - len(b)
        if a[extra:] == b:
            return a
        for m, n in zip(a[extra:], b, strict=True):
            if clash(m, n) and 1 not in (m, n):
                operands = " with ".join(str(fact.type) for fact in self.inputs if fact)
                self.fail(f"cannot broadcast {operands}: {m} is not {n}, and neither is 1")
        return a[:extra] + tuple(map(broadcast_size, a[extra:], b))

    def result(
        self,
        shape: Sequence[Size] | None,
        values: Sequence[Any] | None = None,
        *,
        output: int = 0,
        element: int = 0,
    ) -> Fact:
        """A tensor output. Its element type is the schema's, unless one is given."""
        if not element and isinstance(implied := self.results[output], TensorType):
            element = implied.element
        if shape is None:
            return Fact(interned(element, None))
        for size in shape:
            if type(size) is int and not 0 <= size < 2**63:
                shape = [None if type(n) is int and not 0 <= n < 2**63 else n for n in shape]
                break
        made = interned(element, tuple(shape))
        if values is None or len(values) != small_count(made.shape):
            return Fact(made)
        if None in values and (values.count(None) == len(values) or not has_kind(made, "biu")):
            return Fact(made)
        return Fact(made, tuple(values))

    def fail(
        self, message: str, kind: builtins.type[Conflict] = Conflict, code: str = ""
    ) -> NoReturn:
        raise kind(f"{self.subject or self.operator.name} {message}", code=code)

    def _refuse(self, position: int, need: str, meaning: str = "") -> NoReturn:
        name, why = self.operator.input_at(position).name, meaning and f" ({meaning})"
        self.fail(f"needs {name} to {need}{why}, but it is {self.type(position)}")

    def _need_between(self, name: str, value: Any, least: Any, most: Any, why: str = "") -> None:
        has_most = isinstance(most, int | float)
        if not isinstance(value, int | float) or not isinstance(least, int | float):
            return
        if not least <= value <= (most if has_most else value):
            span = f"from {least} to {most}" if has_most else f"at least {least}"
            self.fail(f"needs {name} to be {span}{why and f' ({why})'}, not {value}")


def bind_facts(
    operator: Operator, inputs: Sequence[Fact | None], outputs: int
) -> tuple[tuple[Fact | None, ...], tuple[Type, ...]]:
    """Check a call's counts and element types.

    Returns the inputs, with unknown types filled in as far as the schema tells, and the output
    types without shapes.
    """
    try:
        check_inputs(operator, inputs)
        check_outputs(operator, outputs)
        implied, results = bind_types(operator, [fact and fact.type for fact in inputs], outputs)
    except BuildError as error:
        raise error.as_kind(Conflict) from None
    return tuple(map(_filled, inputs, implied)), results


def _filled(fact: Fact | None, implied: Type) -> Fact | None:
    if fact is None or implied is UNKNOWN or is_complete(fact.type):
        return fact
    if isinstance(fact.type, TensorType) and isinstance(implied, TensorType):
        return Fact(TensorType(implied.element, fact.type.shape))
    return Fact(implied)


Rule = Callable[[Call], Fact | list[Fact]]
_R = TypeVar("_R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}
"""Our own rules, by domain and operator. One rule serves every version."""


def rule(names: str, domain: str = "") -> Callable[[_R], _R]:
    """Make a function the rule for the operators that `names` lists."""

    def register(function: _R) -> _R:
        RULES.update({(domain, name): function for name in names.split()})
        return function

    return register


def small_count(shape: Shape | None) -> int | None:
    """The number of elements, if it is known and small enough for values to be followed."""
    if shape is None or len(shape) > 8:
        return None
    count = 1
    for size in shape:
        if not isinstance(size, int) or not 0 <= size <= MAX_KNOWN:
            return None
        count *= size
    return count if count <= MAX_KNOWN else None


def may_match(a: Sequence[Size] | None, b: Sequence[Size] | None) -> bool:
    return a is None or b is None or (len(a) == len(b) and not any(map(clash, a, b)))


def all_numbers(values: Sequence[Any] | None) -> TypeGuard[Sequence[Any]]:
    return values is not None and not any(v is None or isinstance(v, str) for v in values)


def unknown_sizes(shape: Sequence[Any] | None) -> Shape | None:
    """A shape of which only the rank is kept."""
    return None if shape is None else (None,) * len(shape)


def format_sizes(sizes: Sequence[Any]) -> str:
    return printable(f"[{','.join('?' if size is None else str(size) for size in sizes)}]")


# Attributes that make up a small program, such as trees or a pattern, read by their kernel.
# The kernel must check all of that before it can run, so the rules do not state it again.


def rehearse(call: Call, features: Size = None) -> None:
    """Prepare a call's kernel and, if the number of `features` is known, run it on no samples."""
    operator = call.operator
    given = {name: proto for name, proto in call.attributes.items() if name in operator.attributes}
    kernel = find_kernel(operator.domain, operator.name, operator.since)
    if kernel is None:
        return
    try:
        attributes = {name: _read(proto) for name, proto in given.items()}
        run = binding.bind_kernel(
            kernel, operator, attributes, len(call.results), operator.since, [None]
        )
        if isinstance(features, int):
            run(np.zeros((0, features), np.float32))
    except (ValueError, LookupError, ArithmeticError, MemoryError, ModelkitError) as error:
        call.fail(f"cannot take {call.type(0)} with these attributes: {printable(str(error))}")


def is_external(attribute: AttributeProto) -> bool:
    """Whether an attribute is a large tensor, whose data inference does not see."""
    return attribute.t.data_location == TensorProto.EXTERNAL


def _read(attribute: AttributeProto) -> Any:
    if is_external(attribute):
        return np.zeros(attribute.t.dims, tensor_type(attribute.t).dtype)
    return binding.decode(attribute, {})
