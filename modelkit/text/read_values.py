"""Reading types, tensors and other long runs of numbers."""

from __future__ import annotations

import locale
import math
import re
from collections import defaultdict
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np
import onnx.parser
from onnx import AttributeProto, GraphProto, SparseTensorProto, TensorProto, TypeProto, helper

from modelkit.errors import FieldPath, ParseError, did_you_mean
from modelkit.protos.elements import (
    DTYPES,
    ELEMENT_NAMES,
    Array,
    bit_width,
    byte_count,
    element_name,
    kind_of,
)
from modelkit.protos.tensors import from_array, little_endian
from modelkit.protos.walk import copy_of
from modelkit.text import syntax
from modelkit.text.fields import merge_floats, read_literal
from modelkit.text.floats import FLOAT32, BadNumber, bits_of, read_float32, read_floats
from modelkit.text.read_lists import ListReader
from modelkit.text.scanner import NAME, Document, Scanner, brief, integer_of
from modelkit.text.syntax import CONTAINER_DEPTH, ELEMENT_CODES, TYPE_WORDS, is_unpacked, pattern

# Reading the values between a tensor's braces, and other long runs of numbers.

_PIECE = 1 << 18  # Characters that are converted at a time, to bound the memory used.
_SHORT = 100  # Fewer characters than this are quicker to read token by token.
_SEVERAL = 4  # So many tensors are quicker to convert one by one.

_INTEGER = r"-?[0-9]{1,18}+"
_FEW: dict[int, str] = {
    code: rf"\{{({number}(?:, ?{number}){{0,31}}+)\}}"
    for code, number in [(TensorProto.FLOAT, syntax.NUMBER), (TensorProto.INT64, _INTEGER)]
}
_RUN = r"{0}[ \t-\r]*+(?:,[ \t-\r]*+{0}[ \t-\r]*+)*+"
_INTEGER_RUN = _RUN.format(_INTEGER)
_NUMBER_RUN = _RUN.format(rf"(?:{syntax.NUMBER}|-?inf|-?nan)")
_DECIMAL_RUN = _RUN.format(rf"(?![+-]?[0-9]++(?![.eE]))(?:{syntax.NUMBER}|-?inf|-?nan)")


def read_data(scanner: Scanner, tensor: TensorProto, raw_above: float) -> None:
    """Read `{...}` into a tensor that has its type and shape.

    The values go in the typed field, as in onnx's parser, unless they take over `raw_above` bytes.
    """
    code, start = tensor.data_type, scanner.start
    if end := _read_few(scanner.text, start, tensor):
        scanner.jump(end)
        return
    if code in (TensorProto.STRING, TensorProto.UNDEFINED):
        strings = [scanner.data() for _ in scanner.items("{")]
        if strings and not code:
            raise scanner.error("a tensor of undefined type cannot have values", start)
        _check_count(scanner, start, tensor, len(strings))
        tensor.string_data.extend(strings)
        return
    numbers = _Numbers(scanner, code)
    items = numbers.read()
    is_packed = bit_width(code) in (2, 4) and not numbers.are_values
    _check_count(scanner, start, tensor, len(items), is_packed)
    is_large = len(items) * items.itemsize > raw_above
    if bit_width(code) < 8 and not is_packed and (is_large or bit_width(code) != 6):
        unpacked = items.astype(DTYPES[code]) if items.dtype.kind == "i" else items
        items = np.frombuffer(from_array(unpacked.view(DTYPES[code])).raw_data, np.uint8)
    # onnx would quieten a signalling NaN in a typed field.
    _store(tensor, items, is_large or numbers.has_payload)


def _store(tensor: TensorProto, items: Array, as_raw: bool) -> None:
    field = helper.tensor_dtype_to_field(tensor.data_type)
    if as_raw:
        tensor.raw_data = little_endian(items).tobytes()
    elif items.dtype.kind == "f" and len(items) > _SHORT:
        merge_floats(tensor, field, items)
    else:
        getattr(tensor, field).extend(items.tolist())


def _read_few(text: str, start: int, tensor: TensorProto) -> int | None:
    """Read a few plain floats or int64s without NumPy's fixed costs, and say where they end."""
    few = _FEW.get(code := tensor.data_type)
    match, dims = few and pattern(few).match(text, start), tensor.dims[:]
    if not match or len(dims) > 8 or len(words := match[1].split(",")) != math.prod(dims):
        return None
    try:
        if code == TensorProto.FLOAT:
            tensor.float_data.extend([read_float32(word.strip()) for word in words])
        else:
            tensor.int64_data.extend(list(map(int, words)))
    except BadNumber:
        return None
    return match.end()


def read_plain_list(scanner: Scanner, attribute: AttributeProto) -> bool:
    """Read an attribute's `[...]` at once, if it is nothing but plain numbers of the right kind."""
    text, stated = scanner.text, attribute.type
    match = pattern(rf"\[({_INTEGER_RUN})\]").match(text, scanner.start)
    if match and stated in (AttributeProto.UNDEFINED, AttributeProto.INTS):
        attribute.type = AttributeProto.INTS
        attribute.ints.extend(np.fromstring(match[1], np.int64, sep=",").tolist())
    elif stated == AttributeProto.FLOATS or not stated:
        match = pattern(rf"\[([-+.,e0-9 ]{{{_SHORT},}}+)\]").match(text, scanner.start)
        if not match or "." not in match[1] or (values := _convert_float32_run(match[1])) is None:
            return False
        attribute.type = AttributeProto.FLOATS
        merge_floats(attribute, "floats", values)
    else:
        return False
    scanner.jump(match.end())
    return True


def _check_count(
    scanner: Scanner, start: int, tensor: TensorProto, found: int, is_packed: bool = False
) -> None:
    count = 1
    for size in tensor.dims:
        count = min(count * size, 2**80)  # Thousands of huge sizes would be slow to multiply.
    code, unit, hint = tensor.data_type, "value", ""
    if is_packed:
        if found == count:
            is_float = kind_of(DTYPES[code]) == "f"
            hint = "; to give each value, write " + ("decimals" if is_float else "unpacked {...}")
        count, unit = byte_count(code, count), "packed byte"
    elif code in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        count, hint = 2 * count, "; each element is a real and an imaginary part"
    if found != count:
        shape = brief(str(tensor.dims).replace(" ", "")) if tensor.dims else ""
        needed = (
            f"{count} {unit}{'' if count == 1 else 's'}" if count < 2**70 else "far more values"
        )
        raise scanner.error(f"{element_name(code)}{shape} needs {needed}, not {found}{hint}", start)


class _Numbers:
    """A list of numbers. Long plain stretches are converted at once, and the rest by token."""

    def __init__(self, scanner: Scanner, code: int) -> None:
        self._scanner = scanner
        self._code = code
        self._kind = kind_of(DTYPES[code])
        self._is_small_float = self._kind == "f" and bit_width(code) <= 16
        self.has_payload = False
        self.are_values = bit_width(code) >= 8
        """Whether the literals are values, and not bit patterns or packed bytes."""

    def read(self) -> Array:
        """The numbers. Small floats come as their bit patterns, and complex numbers as pairs."""
        scanner, text = self._scanner, self._scanner.text
        if scanner.token == "unpacked":
            if not syntax.is_unpacked(self._code):
                raise scanner.error("'unpacked' is only for integers of fewer than 8 bits")
            scanner.advance()
            self.are_values = True
        scanner.open("{")
        if self._is_small_float:
            self.are_values = integer_of(scanner.token) is None
        parts = []
        while scanner.token != "}":
            start = scanner.start
            limit = min(start + _PIECE, scanner.stop)
            stop = text.find("}", start, limit)
            if stop < 0:
                stop = text.rfind(",", start, limit)
            part = self.convert_run(text[start:stop]) if stop > start else None
            if part is None:
                part = self._read_tokens(stop if stop > start else start + _PIECE)
            else:
                scanner.jump(stop)
            parts.append(part)
            if not scanner.accept(","):
                break
        scanner.close("','")
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [self._convert([])])

    @property
    def _are_floats(self) -> bool:
        return self._kind in "fc" and self.are_values

    def _read_tokens(self, stop: int) -> Array:
        scanner = self._scanner
        words, starts = [], []
        while True:
            if not scanner.at_number():
                hint = " (values go in one flat list)" if scanner.token in ("{", "[") else ""
                raise scanner.expected("a number" + hint)
            starts.append(scanner.start)
            words.append(scanner.advance())
            if scanner.token != "," or scanner.start >= stop:
                break
            scanner.advance()
            if scanner.token == "}":
                break
        try:
            if self._is_small_float:
                self._refuse_mixture(words)
            return self._convert(words)
        except BadNumber as bad:
            message = f"{brief(words[bad.index])} {bad.reason}"
            if bad.reason in ("is out of range", "is not a NaN"):
                message += f" for {element_name(self._code)}"
            raise scanner.error(message, starts[bad.index]) from None

    def _refuse_mixture(self, words: list[str]) -> None:
        for index, word in enumerate(words):
            if word in ("true", "false"):
                raise BadNumber(index, f"is not a {element_name(self._code)} value")
            if (integer_of(word) is None) != self.are_values:
                reason = (
                    f"makes this list ambiguous: in {element_name(self._code)}, an integer is a "
                    "bit pattern and a decimal is a value. Do not mix them; for the value 2, "
                    "write 2.0"
                )
                raise BadNumber(index, reason)

    def _convert(self, words: list[str]) -> Array:
        if self._are_floats:
            dtype = DTYPES[self._code]
            values = read_floats(words, np.finfo(dtype).dtype if self._kind == "c" else dtype)
            if self._is_small_float:
                return bits_of(values)
            self.has_payload |= "(" in "".join(words)
            return values
        storage, low, high, meaning = _integer_storage(self._code, self.are_values)
        integers = list(map(integer_of, words))
        for index, value in enumerate(integers):
            if value is None:
                raise BadNumber(index, f"is not an integer, which {meaning} must be")
            if not low <= value <= high:
                raise BadNumber(index, f"is out of range for {meaning} ({low} to {high})")
        return np.array(integers, storage)

    def convert_run(self, run: str) -> Array | None:
        """The numbers in a stretch of text, or None unless it is long, plain and right."""
        if len(run) <= _SHORT:
            return None
        if not self._are_floats:
            if not pattern(_INTEGER_RUN).fullmatch(run):
                return None
            storage, low, high, _ = _integer_storage(self._code, self.are_values)
            integers = np.fromstring(run, np.int64, sep=",")
            fits = low <= int(integers.min()) and int(integers.max()) <= high
            return integers.astype(storage) if fits else None
        if self._code in (TensorProto.FLOAT, TensorProto.COMPLEX64):
            values = _convert_float32_run(run)
            if values is not None:
                return values
        if not pattern(_DECIMAL_RUN if self._is_small_float else _NUMBER_RUN).fullmatch(run):
            return None
        try:
            return self._convert(run.replace(",", " ").split())
        except BadNumber:
            return None


@cache
def _integer_storage(code: int, are_values: bool) -> tuple[str, int, int, str]:
    """The dtype, range and meaning of the integer literals of an element type."""
    name, width = element_name(code), bit_width(code)
    if code == TensorProto.BOOL:
        return "u1", 0, 1, name
    if are_values:
        info = ml_dtypes.iinfo(DTYPES[code])
        return DTYPES[code].name if width >= 8 else "i1", int(info.min), int(info.max), name
    if width in (2, 4):
        return "u1", 0, 255, f"a packed byte of {name}"
    return "u2" if width == 16 else "u1", 0, 2**width - 1, f"a bit pattern of {name}"


def _convert_float32_run(run: str) -> Array | None:
    """Bare numbers, converted by onnx's compiled routine, which is the quickest at hand."""
    if not run.isascii() or run.encode().translate(None, b"0123456789+-.e, \t\r\n"):
        return None
    # Older versions read `1e` as 1, and take the decimal point from the locale.
    if re.search("e(?![+-]?[0-9])", run) or locale.localeconv()["decimal_point"] != ".":
        return None
    try:
        node = onnx.parser.parse_node(f"= Run <values = float {{{run}}}> ()")
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError):
        return None
    tensor = node.attribute[0].t
    count = len(tensor.float_data)
    tensor.ClearField("name")  # What is left ends with the packed floats.
    return np.frombuffer(tensor.SerializeToString()[-4 * count :], "<f4").astype(FLOAT32)


# Reading types and tensors.

_SHAPED_TYPE = r"[a-z0-9]++\[[\w,? ]*+\]"

# The start of an ordinary initializer, of which a graph may have as many as it has nodes.
_SIZES = r"[0-9]{1,9}+(?:,[0-9]{1,9}+){0,63}+"
_TENSOR_HEAD = rf"(\w++)(?:\[({_SIZES})\])? ({syntax.PLAIN_NAME}) = (?=\{{)"
_NEXT_TENSOR = rf",[ \t-\r]*+{_TENSOR_HEAD}"
_NUMBER_CODES = {
    ELEMENT_NAMES[code]: code
    for code, dtype in DTYPES.items()
    if kind_of(dtype) in "biuf" and bit_width(code) >= 8
}

_PlainTensor = tuple[re.Match[str], int, list[int], str]
"""A match of `_TENSOR_HEAD`, the element type, the sizes, and the text between the braces."""


@lru_cache(256)
def _dims(sizes: str | None) -> list[int]:
    return list(map(int, sizes.split(","))) if sizes else []


class ValueReader(ListReader):
    """Tensors of more than `raw_above` bytes are stored in `raw_data`."""

    def __init__(self, document: Document, raw_above: float = math.inf) -> None:
        super().__init__(document)
        self._raw_above = raw_above
        self._shaped_types: dict[str, TypeProto] = {}

    def type(self, proto: TypeProto) -> None:
        word = self.token
        if word in ELEMENT_CODES:
            self._remembered_tensor_type(proto)
            return
        if self.accept("?") or read_literal(self, proto):
            return
        if word not in TYPE_WORDS:
            raise self.unknown_type() if self.kind == NAME else self.expected("a type")
        self.descend(CONTAINER_DEPTH)
        self.advance()
        self.open("(", f"after {word}")
        if word == "sparse_tensor":
            self._tensor_type(proto.sparse_tensor_type)
        elif word == "opaque":
            self._opaque(proto.opaque_type)
        elif word == "map":
            proto.map_type.SetInParent()
            if code := self._element():
                proto.map_type.key_type = code
            self.expect(",", "after the type of the keys")
            if self.token != ")":
                self.type(proto.map_type.value_type)
        else:
            container = proto.sequence_type if word == "seq" else proto.optional_type
            container.SetInParent()
            if self.token != ")":
                self.type(container.elem_type)
        self.close()
        self.depth -= CONTAINER_DEPTH

    def plain_initializers(self, graph: GraphProto) -> bool:
        """Read the ordinary initializers that come next, if any. `tensor` is slower, but alike."""
        text, limit, found = self.text, self.start + _PIECE, []
        head = None if self.errors else pattern(_TENSOR_HEAD).match(text, self.start)
        match_next = pattern(_NEXT_TENSOR).match
        while head and (code := _NUMBER_CODES.get(head[1])):
            stop = text.find("}", start := head.end(), limit)
            if stop < 0 or "#" in (run := text[start + 1 : stop]):
                break
            found.append((head, code, _dims(head[2]), run))
            head = match_next(text, stop + 1)
        if not found:
            return False
        arrays = self._convert_together(found) if len(found) > _SEVERAL else {}
        add, raw_above, end = graph.initializer.add, self._raw_above, 0
        for head, code, dims, run in found:
            tensor = add(dims=dims or None, data_type=code, name=head[3].strip('"'))
            start = head.end()
            if (items := arrays.get(head)) is not None:
                _store(tensor, items, items.nbytes > raw_above)
            elif not (
                _read_few(text, start, tensor)
                or self.is_faultless(start, read_data, self, tensor, raw_above)
            ):
                del graph.initializer[-1]  # It is read again, slowly, to report its faults.
                break
            end = start + len(run) + 2
        self.jump(end or self.start)
        return bool(end)

    def _convert_together(self, tensors: list[_PlainTensor]) -> dict[re.Match[str], Array]:
        """The values of those that need no care, converted with one call for each type."""
        groups = defaultdict(list)
        for head, code, dims, run in tensors:
            # An `inf` or a `nan` would slow the conversion of all the rest.
            if "n" not in run and (count := run.count(",") + 1) == math.prod(dims):
                groups[code].append((head, run, count))
        arrays = {}
        for code, group in groups.items():
            heads, runs, counts = zip(*group, strict=True)
            if (items := _Numbers(self, code).convert_run(",".join(runs))) is not None:
                for head, count, stop in zip(heads, counts, accumulate(counts), strict=True):
                    arrays[head] = items[stop - count : stop]
        return arrays

    def unknown_type(self) -> ParseError:
        word = brief(self.token)
        other_names = {dtype.name: ELEMENT_NAMES[code] for code, dtype in DTYPES.items()}
        other_names |= {"int": "int64", "long": "int64", "half": "float16", "sequence": "seq"}
        hint = did_you_mean(other_names.get(word.lower(), word), TYPE_WORDS)
        return self.error(f"unknown type '{word}'{hint}")

    def _element(self) -> int:
        if self.token not in ELEMENT_CODES:
            is_unknown = self.kind == NAME and self.token not in TYPE_WORDS
            raise self.unknown_type() if is_unknown else self.expected("an element type")
        return ELEMENT_CODES[self.advance()]

    def _remembered_tensor_type(self, proto: TypeProto) -> None:
        """A model repeats a few types many times, and copying is quicker than reading."""
        match = pattern(_SHAPED_TYPE).match(self.text, self.start)
        if match and match[0] in self._shaped_types:
            proto.CopyFrom(self._shaped_types[match[0]])
            self.jump(match.end())
            return
        self._tensor_type(proto.tensor_type)
        if match:
            self._shaped_types[match[0]] = copy_of(proto)

    def _tensor_type(self, proto: TypeProto.Tensor | TypeProto.SparseTensor) -> None:
        if code := self._element():
            proto.elem_type = code
        else:
            proto.SetInParent()
        if self.token != "[":
            proto.shape.SetInParent()
            return
        add = proto.shape.dim.add
        for _ in self.items("["):
            if self.at_name():
                add().dim_param = self.name()
            elif self.accept("?"):
                add()
            else:
                add().dim_value = self.integer("a size, a name or '?'")

    def _opaque(self, proto: TypeProto.Opaque) -> None:
        proto.SetInParent()
        if self.token == ")":
            return
        first = "" if self.token == "," else self._dotted()
        if not self.accept(","):
            proto.name = first
            return
        proto.domain = first
        if self.token != ")":
            proto.name = self._dotted()

    def _dotted(self) -> str:
        parts = [self.name()]
        while self.accept("."):
            parts.append(self.name())
        return ".".join(parts)

    def pairs(self, entries: Any, path: FieldPath = ()) -> None:
        for _ in self.items("["):
            start, key = self.start, self.string("a key in double quotes")
            self.expect(":")
            entries.add(key=key, value=self.string("a value in double quotes"))
            if path:
                self.span((*path, len(entries) - 1), start)

    def tensor(self, proto: TensorProto, type: TypeProto, start: int) -> None:
        """Read the data of a tensor, whose type was read from `start`."""
        if not type.HasField("tensor_type"):
            raise self.error("only a tensor can have values; give a type such as float[2]", start)
        proto.data_type = type.tensor_type.elem_type
        proto.dims.extend(self._sizes(type.tensor_type, start))
        if self.token == "[" and self.peek()[:2].lstrip("b").startswith('"'):
            proto.data_location = TensorProto.EXTERNAL
            self.pairs(proto.external_data)
        elif self.token in ("{", "unpacked"):
            read_data(self, proto, self._raw_above)
        else:
            raise self.expected("values in braces, such as {1, 2}")

    def sparse_tensor(self, proto: SparseTensorProto, type: TypeProto, start: int) -> None:
        proto.dims.extend(self._sizes(type.sparse_tensor_type, start))
        self.open("{", "and the values and indices of the sparse tensor")
        for part in ("values", "indices"):
            self.expect(part)
            self.expect(":")
            part_start, part_type, tensor = self.start, TypeProto(), getattr(proto, part)
            self.type(part_type)
            if part == "indices" and (name := self.tensor_name(part_type)):
                tensor.name = name
            self.accept("=")
            self.tensor(tensor, part_type, part_start)
            self.accept(",")
        self.close()
        if proto.values.data_type != type.sparse_tensor_type.elem_type:
            raise self.error("the values of this sparse tensor are of another element type", start)

    def tensor_name(self, type: TypeProto) -> str:
        """The optional name between a tensor's type and its data."""
        if (
            self.token == "unpacked"
            and self.peek() == "{"
            and is_unpacked(type.tensor_type.elem_type)
        ):
            return ""
        return self.name() if self.at_name() else ""

    def _sizes(self, type: TypeProto.Tensor | TypeProto.SparseTensor, start: int) -> list[int]:
        dims = type.shape.dim[:]
        if type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
            sizes = [dim.dim_value for dim in dims]
            if min(sizes, default=0) >= 0:
                return sizes
        raise self.error("a tensor with values needs a fixed shape, such as float[2,3]", start)
