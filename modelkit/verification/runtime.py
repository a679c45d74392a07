"""Running a model on onnxruntime."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.export.extras import import_extra
from modelkit.model import Model, from_bundle
from modelkit.protos.elements import (
    DTYPES,
    ELEMENT_NAMES,
    bit_width,
    byte_count,
    element_code,
    is_numpy_own,
)
from modelkit.protos.tensors import from_array, to_array
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import all_nodes, copy_of
from modelkit.protos.weights import Bundle
from modelkit.verification.inputs import Feeds

LARGE_ABOVE = 2**28
"""More bytes of weights than this reach a peer outside the proto, which is limited to 2 GB."""

# onnxruntime passes only NumPy's own types as arrays.
_FOREIGN = {code for code, dtype in DTYPES.items() if not is_numpy_own(dtype)}
_FOREIGN_TENSORS = {f"tensor({ELEMENT_NAMES[code]})" for code in _FOREIGN}


def require() -> Any:
    return import_extra("onnxruntime", "comparing with onnxruntime")


def is_large(model: Model) -> bool:
    return sum(array.nbytes for array in model.bundle.weights.values()) > LARGE_ABOVE


class Loaded:
    """A model that onnxruntime has loaded. Call it with feeds."""

    def __init__(self, model: Model, *, optimized: bool) -> None:
        self._ort = ort = require()
        self._options = ort.SessionOptions()
        self._options.log_severity_level = 4  # Its errors reach us as exceptions.
        self._options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimized:
            self._options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.note = ""
        try:
            self._session = self._open(model)
        except Exception as error:
            if "Unsupported model IR version" not in str(error):
                raise
            # onnx stamps a model with its own IR version, whether or not the model needs it.
            proto = copy_of(model.bundle.proto)
            proto.ir_version = max(4, required_ir_version(proto)[0])
            self._session = self._open(from_bundle(Bundle(proto, model.bundle.weights)))
            self.note = (
                f"onnxruntime does not know IR version {model.ir_version}, so it was given "
                f"the model as version {proto.ir_version}, which is all that it needs"
            )
        self._may_loop = any(node.op_type == "Loop" for node in all_nodes(model.bundle.proto))

    def __call__(self, feeds: Feeds) -> dict[str, Any]:
        outputs = self._session.get_outputs()
        is_raw = any(output.type in _FOREIGN_TENSORS for output in outputs)
        fed = {k: self._given(value, is_raw) for k, value in feeds.items() if value is not None}
        if is_raw:
            results = list(map(_taken, self._stoppably(self._session.run_with_ort_values, fed)))
        else:
            results = self._stoppably(self._session.run, fed)
        return {output.name: result for output, result in zip(outputs, results, strict=True)}

    def _open(self, model: Model) -> Any:
        def session(source: bytes | Path) -> Any:
            providers = ["CPUExecutionProvider"]
            return self._ort.InferenceSession(source, self._options, providers, enable_fallback=0)

        if not is_large(model):
            return session(model.proto.SerializeToString())
        # The folder goes when this object does: onnxruntime may map the weights, not read them.
        self._folder = tempfile.TemporaryDirectory(prefix="modelkit-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "model.onnx")
        model.save(path, external_data=True)
        return session(path)

    def _stoppably(self, run: Callable[..., list[Any]], fed: Feeds) -> list[Any]:
        """Python sees Ctrl-C only between calls, so a run that may not end gets a thread."""
        options = self._ort.RunOptions()
        options.log_severity_level = 4
        if not self._may_loop:
            return run(None, fed, options)
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(run, None, fed, options).result()
            finally:
                options.terminate = True

    def _given(self, value: Any, as_ort_value: bool = False) -> Any:
        if isinstance(value, list):
            return list(map(self._given, value))
        if isinstance(value, dict):
            return {key: np.asarray(item).item() for key, item in value.items()}
        array, code = np.require(value, None, "C"), element_code(value.dtype)
        if code not in _FOREIGN:
            return self._ort.OrtValue.ortvalue_from_numpy(array) if as_ort_value else array
        if bit_width(code) < 8:  # It takes the shape from the array, but reads packed bytes.
            packed = np.frombuffer(from_array(array).raw_data, np.uint8)
            array = np.resize(packed, array.shape)
        return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)


def _taken(value: Any) -> Any:
    if not value.has_value():
        return None
    code, shape = value.element_type(), value.shape()
    if code not in _FOREIGN:
        return value.numpy()
    size = byte_count(code, int(np.prod(shape)))
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return to_array(TensorProto(data_type=code, dims=shape, raw_data=data))
