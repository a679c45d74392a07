"""The attribute parameters of a function, as its Python body sees them.

A reference is the value given to this call, and also knows the parameter's name. Handed straight
to an operator, it is written as a reference, so one definition serves every value. Anything that
Python computes from it is a plain value, which is written into a definition of its own.
"""

from __future__ import annotations

from typing import Any

from onnx import AttributeProto

from modelkit.protos.attributes import attribute_value


class Reference:
    attribute: AttributeProto
    owner: object

    def written_as(self, name: str) -> bytes:
        """A serialized attribute called `name` that refers to the parameter."""
        source = self.attribute
        proto = AttributeProto(name=name, type=source.type, ref_attr_name=source.name)
        return proto.SerializeToString()


class _Int(Reference, int): ...


class _Float(Reference, float): ...


class _Str(Reference, str): ...


class _List(Reference, list[Any]): ...


class _Tuple(Reference, tuple[Any, ...]): ...


_CLASSES: dict[type, Any] = {int: _Int, float: _Float, str: _Str, list: _List}


def refer(value: Any, attribute: AttributeProto, owner: object) -> Any:
    """`value` as a reference to `attribute`, or as it is if Python cannot subclass it."""
    cls = _CLASSES.get(type(attribute_value(attribute)))
    if cls is None or isinstance(value, bool | bytes):
        return value
    reference = (_Tuple if isinstance(value, tuple) else cls)(value)
    reference.attribute, reference.owner = attribute, owner
    return reference


def is_reference(value: Any, owner: object, kind: int | None = None) -> bool:
    """Whether `value` can be written as a reference in the function `owner`, for this kind."""
    return (
        isinstance(value, Reference)
        and value.owner is owner
        and kind in (None, value.attribute.type)
    )
