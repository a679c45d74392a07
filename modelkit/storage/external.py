"""Lay a model's large tensors out in a data file, and stream them."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from modelkit.errors import BuildValueError, printable
from modelkit.protos.elements import DTYPES, Array, bit_width
from modelkit.protos.functions import callee_key, function_key
from modelkit.protos.memory import require_unchanged
from modelkit.protos.tensors import from_array, little_endian, to_array
from modelkit.protos.walk import Body, all_nodes, bodies, copy_of
from modelkit.protos.weights import HOLD_ABOVE, Bundle, data_size, held_array, held_key

CHUNK_BYTES = 2**24
PROGRESS_ABOVE = 2**28

# A runtime can map a tensor that starts on a page. Small ones are not worth the padding.
_PAGE, _CACHE_LINE = 4096, 64
_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")

_Chunk = TypeVar("_Chunk", bytes, memoryview)


class Layout:
    """A model whose large tensors have each been given a place in one data file."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = Bundle(copy_of(bundle.proto), bundle.weights)
        self._arrays: dict[Hashable, tuple[int, Array]] = {}
        self._moved: list[TensorProto] = []
        self.size = 0
        for tensor in _movable_tensors(self._bundle.proto):
            if _is_worth_moving(tensor):
                key = held_key(tensor)
                with suppress(BuildValueError):  # Malformed data stays in the model, as it is.
                    self._move(tensor, held_array(key, bundle.weights) if key else _as_held(tensor))

    def bundle(self, location: str) -> Bundle:
        """The rest of the model, which refers to the data file by this name."""
        for tensor in self._moved:
            tensor.external_data[0].value = location
        return self._bundle

    def chunks(self) -> Iterator[memoryview]:
        """The bytes of the data file. No more than a chunk is copied at a time."""
        end = 0
        for offset, array in self._arrays.values():
            yield memoryview(bytes(offset - end))
            step = max(1, CHUNK_BYTES // array.itemsize)
            items = array.reshape(-1) if array.flags.c_contiguous else array.flat
            for start in range(0, array.size, step):
                chunk = items[start : start + step]
                yield little_endian(chunk).view(np.uint8).data
            end = offset + array.nbytes
        require_unchanged(array for _, array in self._arrays.values())

    def _move(self, tensor: TensorProto, array: Array) -> None:
        identity = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if identity not in self._arrays:  # Tensors that share their memory share their place.
            alignment = _PAGE if array.nbytes >= 16 * _PAGE else _CACHE_LINE
            offset = self.size + -self.size % alignment
            self._arrays[identity] = offset, array
            self.size = offset + array.nbytes
        for field in ("raw_data", "external_data", *_TYPED_FIELDS):
            tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location")
        tensor.external_data.add(key="offset", value=str(self._arrays[identity][0]))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._moved.append(tensor)


def with_progress(chunks: Iterator[_Chunk], size: int, name: str) -> Iterator[_Chunk]:
    """The same chunks, with a bar on standard error if it is a terminal and they are many."""
    if size <= PROGRESS_ABOVE or not (sys.stderr and sys.stderr.isatty()):
        yield from chunks
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(f"Saving {printable(name)}", total=size)
        for chunk in chunks:
            yield chunk
            bar.advance(task, len(chunk))


def _movable_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The tensors for which `onnx.load` looks for external data, which leaves out training.

    onnx's inference cannot read external data, so the integers that it needs are left out too.
    """
    needed = _read_by_inference(model)

    def may_move(tensor: TensorProto, names: Iterable[str]) -> bool:
        is_integer = tensor.data_type in (TensorProto.INT32, TensorProto.INT64)
        return not is_integer or needed.isdisjoint(names)

    for body in bodies(model.graph):
        assert isinstance(body, GraphProto)
        yield from (tensor for tensor in body.initializer if may_move(tensor, [tensor.name]))
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        for node in all_nodes(root):
            if node.op_type == "Constant":
                values = (attribute.t for attribute in node.attribute if attribute.HasField("t"))
                yield from (tensor for tensor in values if may_move(tensor, node.output))


def _read_by_inference(model: ModelProto) -> set[str]:
    """The names of the values that may be long, and whose data decides a shape or is checked."""
    nodes = list(all_nodes(model))
    places = {"Split": slice(1, 2), "SplitToSequence": slice(1, 2), "OneHot": slice(1)}
    needed = {name for n in nodes if n.op_type in places for name in n.input[places[n.op_type]]}
    functions = {function_key(function): function for function in model.functions}
    # A call or an Identity passes the need on to its own inputs.
    passes = [
        pair
        for node in nodes
        if (callee := functions.get(callee_key(node))) or node.op_type == "Identity"
        for pair in zip(callee.input if callee else node.output, node.input, strict=False)
    ]
    while more := {outer for inner, outer in passes if inner in needed} - needed:
        needed |= more
    return needed


def _is_worth_moving(tensor: TensorProto) -> bool:
    is_packed = tensor.data_type in DTYPES and tensor.data_type != TensorProto.STRING
    return is_packed and data_size(tensor) > HOLD_ABOVE and not tensor.HasField("segment")


def _as_held(tensor: TensorProto) -> Array:
    """The data of a tensor that is inside its proto, in the form of a held one."""
    array = to_array(tensor)
    if bit_width(tensor.data_type) < 8:
        return np.frombuffer(from_array(array).raw_data, np.uint8)
    return array
