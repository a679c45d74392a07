"""Lay a model's large tensors out in a data file, and stream them."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from typing import TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from modelkit.errors import printable
from modelkit.protos.elements import DTYPES, Array, bit_width
from modelkit.protos.tensors import from_array, little_endian, to_array
from modelkit.protos.walk import Body, bodies, copy_of
from modelkit.protos.weights import HOLD_ABOVE, Bundle, data_size, held_key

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
                self._move(tensor, bundle.weights[key] if key else _as_held(tensor))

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
    """The tensors for which `onnx.load` looks for external data. That leaves out training."""
    for body in bodies(model.graph):
        assert isinstance(body, GraphProto)
        yield from body.initializer
    roots: list[Body] = [model.graph, *model.functions]
    for root in roots:
        for node in (node for body in bodies(root) for node in body.node):
            if node.op_type == "Constant":
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _is_worth_moving(tensor: TensorProto) -> bool:
    is_packed = tensor.data_type in DTYPES and tensor.data_type != TensorProto.STRING
    return is_packed and data_size(tensor) > HOLD_ABOVE and not tensor.HasField("segment")


def _as_held(tensor: TensorProto) -> Array:
    """The data of a tensor that is inside its proto, in the form of a held one."""
    array = to_array(tensor)
    if bit_width(tensor.data_type) < 8:
        return np.frombuffer(from_array(array).raw_data, np.uint8)
    return array
