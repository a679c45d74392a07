"""What the tests of ONNX text share."""

import itertools
import re
from pathlib import Path

import onnx.parser

from modelkit.protos.walk import copy_of
from modelkit.text import parse_model, to_text
from modelkit.text.scanner import END, Document, Scanner
from tests.support.same_model import differences, is_repeated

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
                pending += value if is_repeated(field) else [value]
    return model


def assert_upstream_is_not_misled(model, text):
    """Whether upstream read the text. If it did, it must have the same computation."""
    read = upstream_reading(text)
    if read is not None:
        assert differences(computation(model), computation(read)) == []
    return read is not None


STORED = Path(__file__).parent.parent / "text" / "stored"

# Spellings that the printer never uses.
ODD_TEXT = r"""
<>g=>(y,)<>{[]a,,=Op<>(,x,)<k=1,>=.Op:o<a=1>(x)y=(x)["n/1"]z=a."b c".Op<f=@"r",s=b"\n">()
m=Op()<t=map(int64,),o=opaque(a.b,),p=opaque(,c),q=seq(TypeProto{tensor_type{elem_type:1}}),
l=list[float[2,],?],n=list[int64 n={1,}],g=list[h()=>(){}],e=float[1]=["location":"a"],two="a
b",u=int4[2]unpacked{+1,-2},AttributeProto{name:"a" f:1.}>}
<domain:"d">map<>(float[N]a,b)=>(c)<float t>{c=seq(a)}
training_info{algorithm:s=>(){},update_binding:["a":"b"]}
"""


def sample_texts():
    """Texts that hold every form of the grammar between them."""
    return [*(path.read_text("utf-8") for path in sorted(STORED.glob("*.onnxtxt"))), ODD_TEXT]


def token_spans(text):
    scanner = Scanner(Document(text))
    while scanner.kind != END:
        yield scanner.start, scanner.end
        scanner.advance()


def with_comments(text, generator, chance):
    """The text with numbered comments and odd spacing between tokens, and how many it got."""
    pieces, last, numbers = [], 0, itertools.count()
    for start, end in [*token_spans(text), (len(text), len(text))]:
        gap = text[last:start]
        if generator.random() < chance:
            forms = [" #~{}\n", "\n#~{}\n", "\n\n\n #~{} \n\n", " #~{}\n#~{}\n", "\n", "\n\n"]
            gap += re.sub("{}", lambda _: f"{next(numbers)}~", generator.choice(forms))
        pieces += [gap, text[start:end]]
        last = end
    return "".join(pieces), next(numbers)


def comment_numbers(text):
    return [int(number) for number in re.findall(r"#~(\d+)~", text)]
