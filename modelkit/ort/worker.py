"""The program that runs onnxruntime in a process of its own, for `process.py`.

It is run by its path and imports neither modelkit nor onnx, so that it starts quickly. Requests
and replies are pickles. A tensor of a type that NumPy lacks travels as a tuple.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import threading
from queue import SimpleQueue
from typing import Any

_CONTAINERS = ("seq(", "map(", "optional(seq(")


class Sessions:
    """The loaded models. Each public method is a request."""

    def __init__(self, foreign: dict[str, int]) -> None:
        import onnxruntime

        self._ort = onnxruntime
        self._foreign = foreign
        """The bits in an element of each tensor type that NumPy lacks."""
        self._loaded: dict[int, Any] = {}

    def load(self, key: int, source: bytes | str, providers: Any, options: dict[str, Any]) -> None:
        settings = self._ort.SessionOptions()
        for name, value in options.items():
            if "." in name:
                settings.add_session_config_entry(name, value)
            else:
                setattr(settings, name, value)
        self._loaded[key] = self._ort.InferenceSession(
            source, settings, providers, enable_fallback=0
        )

    def run(self, key: int, feeds: dict[str, Any]) -> dict[str, Any]:
        session, options = self._loaded[key], self._ort.RunOptions()
        options.log_severity_level = 4
        types = {output.name: output.type for output in session.get_outputs()}
        results: dict[str, Any] = {}
        if foreign := next((name for name in types if types[name] in self._foreign), None):
            # Only a run on OrtValues gives these, and Python makes and reads those only as tensors.
            for name, value in feeds.items():
                if isinstance(value, list | dict) or getattr(value, "dtype", None) == "O":
                    raise TypeError(
                        f"its Python API gives '{foreign}', a {types[foreign]}, only if every "
                        f"input is a tensor of numbers, which '{name}' is not"
                    )
            names = [name for name in types if not types[name].startswith(_CONTAINERS)]
            fed = {name: self._given(value, as_ort_value=True) for name, value in feeds.items()}
            values = session.run_with_ort_values(names, fed, options)
            results.update(zip(names, map(self._taken, values), strict=True))
        if names := [name for name in types if name not in results]:
            fed = {name: self._given(value) for name, value in feeds.items()}
            results.update(zip(names, session.run(names, fed, options), strict=True))
        return {name: results[name] for name in types}

    def drop(self, key: int) -> None:
        self._loaded.pop(key, None)

    def _given(self, value: Any, as_ort_value: bool = False) -> Any:
        if isinstance(value, list):
            return list(map(self._given, value))
        if isinstance(value, tuple):
            return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(*value)
        return self._ort.OrtValue.ortvalue_from_numpy(value) if as_ort_value else value

    def _taken(self, value: Any) -> Any:
        if not value.has_value():
            return None
        if value.data_type() not in self._foreign:
            return value.numpy()
        bits = self._foreign[value.data_type()]
        for size in value.shape():
            bits *= size
        data = ctypes.string_at(value.data_ptr(), -(-bits // 8)) if bits else b""
        return value.element_type(), value.shape(), data


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    sys.path[:], foreign = pickle.load(sys.stdin.buffer)
    sessions = Sessions(foreign)
    requests: SimpleQueue[tuple[str, tuple[Any, ...]]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:  # The parent has gone, so even a run that hangs must end.
            os._exit(0)

    def answer(method: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = getattr(sessions, method)(*arguments), ""
        except Exception as error:
            reply = None, f"{type(error).__name__}: {str(error).strip()}"
        if method != "drop":
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answer(*requests.get())


if __name__ == "__main__":
    main()
