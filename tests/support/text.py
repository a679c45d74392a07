"""What the tests of ONNX text share."""

import onnx.parser

from modelkit.protos.walk import copy_of
from modelkit.text import parse_model, to_text
from tests.support.same_model import differences

UPSTREAM_IS_CURRENT = tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 24)
"""Older parsers refuse subnormal numbers, and leave a stray `i` in `alpha: float = 1`."""

ANNOTATIONS = {
    "doc_string",
    "metadata_props",
    "denotation",
    "quantization_annotation",
    "configuration",
    "device_configurations",
}


def assert_comes_back(model, **options):
    """The model survives text, and printing it again gives the same text, which is returned."""
    text = to_text(model, **options)
    back = parse_model(text)
    assert differences(model, back) == []
    assert to_text(back, **options) == text
    return text


def upstream_reading(text):
    """What onnx's parser makes of a text, or None if it refuses."""
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, IndexError, ValueError):  # Older ones let C++ errors out.
        return None


def computation(model):
    """A copy without the fields that do not change what it computes."""
    model = copy_of(model)
    model.DiscardUnknownFields()
    pending = [model]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            if field.name in ANNOTATIONS:
                message.ClearField(field.name)
            elif field.message_type:
                if field.name in ("g", "t"):  # Nothing refers to these by name.
                    value.ClearField("name")
                pending += value if field.is_repeated else [value]
    return model


def assert_upstream_is_not_misled(model, text):
    """Whether upstream read the text. If it did, it must have the same computation."""
    read = upstream_reading(text)
    if read is not None:
        assert differences(computation(model), computation(read)) == []
    return read is not None
