"""Seeded damage to valid models and to files, for the law that no raw exception escapes."""

import onnx
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import Message

INTEGERS = [0, 1, -1, 2, 3, -2, 7, 8, 16, 22, 65, 99, 2**31 - 1, -(2**31), 2**62, -(2**63)]
FLOATS = [0.0, -1.0, 1e38, 1e-45, float("inf"), float("nan")]
WORDS = ["", "?", "N", "1/0", "a b", "\0", "é/é", "local", "ai.onnx.ml", "#held-0", "location"]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def mutate_bytes(data, chance):
    """The bytes with a few changed, dropped or repeated."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, kind = chance.randrange(len(data) or 1), chance.random()
        if kind < 0.5 and data:
            data[at] ^= 1 << chance.randrange(8)
        elif kind < 0.9:
            data[at : at + 1] = chance.choice([b"\0", b"\xff", b"9", b"-", chance.randbytes(1)])
        else:
            data[at : at + chance.randrange(9)] = data[chance.randrange(at + 1) : at][:8]
    return bytes(data)


def mutate_fields(proto, chance):
    """A copy of a proto with a few fields cleared, repeated, added or given extreme values."""
    proto = type(proto).FromString(proto.SerializeToString())
    for _ in range(chance.choice([1, 1, 2, 3])):
        messages = list(_messages(proto))
        # Choosing the kind of message first gives the rare kinds their share.
        kind = chance.choice([type(chance.choice(messages)), *dict.fromkeys(map(type, messages))])
        kind = chance.choice([kind, kind, onnx.NodeProto])
        message = chance.choice([m for m in messages if isinstance(m, kind)] or messages)
        present = [field for field, _ in message.ListFields()]
        is_new = not present or chance.random() < 0.2
        field = chance.choice(list(message.DESCRIPTOR.fields) if is_new else present)
        _mutate(message, field, messages, chance)
    return proto


def with_latin1_notes(proto):
    """The bytes of a model in which every doc string, and every node's and graph's name, is so."""
    proto = type(proto).FromString(proto.SerializeToString())
    for number, message in enumerate(_messages(proto)):
        if hasattr(message, "doc_string"):
            message.doc_string = "caf~~"
        if isinstance(message, onnx.NodeProto | onnx.GraphProto):
            message.name = f"caf~~{number}"
    proto.metadata_props.add(key="caf~~", value="caf~~")
    proto.producer_name = "caf~~"
    return proto.SerializeToString().replace(b"caf~~", b"caf\xe9s")


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _messages(inner)


def _mutate(message, field, messages, chance):
    value, roll = getattr(message, field.name), chance.random()
    is_list = not isinstance(value, Message | str | bytes | int | float)
    if roll < 0.15:
        message.ClearField(field.name)
    elif is_list and value and roll < 0.35:
        del value[chance.randrange(len(value))]
    elif field.message_type:
        alike = [other for other in messages if other.DESCRIPTOR is field.message_type]
        data = chance.choice(alike).SerializeToString() if alike else b""
        (value.add() if is_list else value).ParseFromString(data)
    elif field.type == Field.TYPE_STRING and roll < 0.45:  # Only a parser can put these in.
        tag = field.number << 3 | 2
        message.MergeFromString(bytes([tag] if tag < 128 else [tag | 128, 1]) + b"\2a\xe9")
    elif not is_list:
        setattr(message, field.name, _scalar(field, messages, chance))
    elif value and roll < 0.8:
        value[chance.randrange(len(value))] = _scalar(field, messages, chance)
    else:
        value.append(_scalar(field, messages, chance))


def _scalar(field, messages, chance):
    if field.enum_type:
        return chance.choice(field.enum_type.values).number
    if field.name == "op_type":
        return chance.choice(OPERATORS)
    if field.type == Field.TYPE_STRING:
        names = [m.name for m in messages if isinstance(getattr(m, "name", None), str)]
        return chance.choice(chance.choice([WORDS, names or WORDS]))
    if field.type == Field.TYPE_BYTES:
        number = chance.choice(INTEGERS).to_bytes(8, "little", signed=True)
        return chance.choice([b"", b"\xff", b"abc", number, number * 2, number * 3])
    if field.type in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        return chance.choice(FLOATS)
    low, high = {Field.TYPE_INT32: (-(2**31), 2**31), Field.TYPE_UINT64: (0, 2**64)}.get(
        field.type, (-(2**63), 2**63)
    )
    return chance.choice([number for number in INTEGERS if low <= number < high])
