"""A graph being generated. Each recipe states the types that it makes, so nothing is inferred."""

import functools
import math
import random
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")
ANY = (FLOAT, INT, BOOL)


class Unfit(Exception):
    """The recipe has no value to work on, or its operator is not in this opset."""


@dataclass(frozen=True, eq=False)
class Free:
    """A size that is not fixed. It equals only itself."""

    least: int
    name: str | None = None
    varies: bool = False
    """Whether it differs between the items of a sequence."""


def least(size):
    return size if isinstance(size, int) else size.least


def derived(function, *sizes):
    """The size that a function, which must never decrease, makes of other sizes."""
    lowest = function(*map(least, sizes))
    return lowest if all(isinstance(size, int) for size in sizes) else Free(lowest)


def product(sizes):
    return derived(lambda *each: math.prod(each), *sizes)


@dataclass(frozen=True)
class Value:
    dtype: np.dtype
    shape: tuple
    items: int | None = None
    """For a sequence, the least number of its items."""
    rounded: bool = False
    """Whether two right implementations may differ in its last bits."""
    name: str = ""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_filled(self):
        return all(map(least, self.shape))

    @property
    def is_fixed(self):
        return all(isinstance(size, int) for size in self.shape)

    def but(self, **changes):
        return replace(self, **changes)

    def sized(self, axis, *sizes):
        """This type with `sizes`, of which there may be none, in place of one axis."""
        axis %= self.rank
        return self.but(shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def declared(self, vague=False):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        sizes = [None if vague else getattr(size, "name", size) for size in self.shape]
        type = helper.make_tensor_type_proto(element, sizes)
        is_tensor = self.items is None
        return helper.make_value_info(
            self.name, type if is_tensor else helper.make_sequence_type_proto(type)
        )


@dataclass
class Shared:
    """What all the graphs of one model share."""

    chance: random.Random
    opset: int
    features: frozenset
    recipes: list
    functions: list = field(default_factory=list)
    read: set = field(default_factory=set)


@functools.cache
def _schema(op_type, opset):
    try:
        schema = onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
    inputs = {formal.name: formal.types for formal in schema.inputs}
    return None if schema.deprecated else (inputs, set(schema.attributes))


def _spelled(value):
    element = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(value.dtype)).lower()
    return f"tensor({element})" if value.items is None else f"seq(tensor({element}))"


class Scope:
    """The main graph, a body or a function. Names go by depth, so that siblings reuse them."""

    def __init__(self, shared, outer=None, *, is_function=False):
        self.shared, self.chance, self.opset = shared, shared.chance, shared.opset
        self.depth = outer.depth + 1 if outer and not is_function else 0
        self.nesting = outer.nesting + 1 if outer else 0
        self.is_function = is_function
        self.visible = list(outer.visible) if self.depth else []
        self.inputs, self.made, self.nodes, self.initializers = [], [], [], []
        self._count = 0

    def grow(self, steps):
        """Follow `steps` recipes. One that does not fit leaves nothing behind."""
        while steps:
            lists = (self.visible, self.made, self.nodes, self.initializers, self.shared.functions)
            lengths, read = list(map(len, lists)), set(self.shared.read)
            try:
                self.chance.choice(self.shared.recipes)(self)
                steps -= 1
            except Unfit:
                self.shared.read = read
                for items, length in zip(lists, lengths, strict=True):
                    del items[length:]

    def graph(self, name, outputs):
        """The graph. Some outputs of the main one declare no more than their rank."""
        inputs = [value.declared() for value in self.inputs]
        results = [value.declared(not self.depth and self.maybe(0.3)) for value in outputs]
        return helper.make_graph(self.nodes, name, inputs, results, self.initializers)

    # Choosing

    def maybe(self, probability=0.5):
        return self.chance.random() < probability

    def one_of(self, *choices):
        return self.chance.choice(choices)

    def need(self, condition):
        if not condition:
            raise Unfit

    def pick(self, *dtypes, rank=0, where=lambda value: True, sequence=False):
        """A value of at least this rank, and more often a recent one. Floats by default."""
        fitting = [
            value
            for value in self.visible
            if value.dtype in (dtypes or (FLOAT,))
            and (value.items is not None) == sequence
            and value.rank >= rank
            and where(value)
        ]
        self.need(fitting)
        return fitting[-1] if self.maybe(0.4) else self.chance.choice(fitting)

    def axis(self, value, where=lambda size: True):
        """An axis whose size suits. From opset 11, it may count from the end."""
        axes = [axis for axis, size in enumerate(value.shape) if where(size)]
        self.need(axes)
        return self.chance.choice(axes) - (value.rank if self.opset >= 11 and self.maybe() else 0)

    def data(self, dtype, shape):
        """Small numbers. Floats are quarters, so that their sums and products are exact."""
        numbers = np.array(self.chance.choices(range(-8, 9), k=math.prod(shape)))
        numbers = numbers / 4 if dtype == FLOAT else numbers > 0 if dtype == BOOL else numbers
        return numbers.astype(dtype).reshape(shape)

    # Adding

    def input(self, type):
        value = self._named(type)
        self.inputs.append(value)
        self.visible.append(value)
        return value

    def constant(self, data, dtype=None):
        """An initializer or a Constant node. Python's floats become float32."""
        array = np.asarray(data, dtype)
        array = array.astype(FLOAT) if dtype is None and array.dtype == np.float64 else array
        value = self._named(Value(array.dtype, array.shape))
        if self.is_function or self.maybe(0.3):
            tensor = numpy_helper.from_array(array)
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            self.initializers.append(numpy_helper.from_array(array, value.name))
        return value

    def weight(self, *shape, dtype=FLOAT):
        return self.constant(self.data(dtype, shape))

    def node(self, op_type, inputs, gives, *, domain="", hidden=False, **arguments):
        """Add a node that `gives` a type or a list of types, and return the same of values.

        A keyword is an attribute or a constant input, whichever this opset has; None omits it.
        Other recipes cannot pick a `hidden` result.
        """
        inputs = list(inputs)
        attributes = {key: value for key, value in arguments.items() if value is not None}
        if not domain:
            self.need(_schema(op_type, self.opset))
            formals, known = _schema(op_type, self.opset)
            for key in [key for key in attributes if key not in known]:
                self.need(key in formals)
                position = list(formals).index(key)
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = self.constant(attributes.pop(key))
            for value, allowed in zip(inputs, formals.values(), strict=False):
                self.need(value is None or _spelled(value) in allowed)
        rounded = any(value and value.rounded for value in inputs)
        results = [
            self._named(type.but(rounded=type.dtype.kind == "f" and (rounded or type.rounded)))
            for type in (gives if isinstance(gives, list) else [gives])
        ]
        names = [[value.name if value else "" for value in side] for side in (inputs, results)]
        self.nodes.append(helper.make_node(op_type, *names, domain=domain or None, **attributes))
        self.shared.read.update(names[0])
        if not hidden:
            self.made += results
            self.visible += results
        return results if isinstance(gives, list) else results[0]

    def cast(self, value, dtype, hidden=False):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.node("Cast", [value], value.but(dtype=np.dtype(dtype)), to=to, hidden=hidden)

    def total(self, value):
        """The sum of a tensor's elements, as a float."""
        value = value if value.dtype == FLOAT else self.cast(value, FLOAT)
        return self.node("ReduceSum", [value], value.but(shape=()), keepdims=0)

    def _named(self, type):
        self._count += 1
        return type.but(name=f"{'vabcdef'[self.depth]}{self._count}")
