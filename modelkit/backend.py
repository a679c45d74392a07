"""The engine behind the `onnx.backend` interface, as `onnx.backend.test.BackendTest` expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto
from onnx.backend.base import BackendRep, namedtupledict

from modelkit.engine import session as engine
from modelkit.engine.values import checked_feeds
from modelkit.errors import RunError
from modelkit.model import ModelLike, as_model
from modelkit.protos.types import UNKNOWN
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain
from modelkit.protos.walk import initializers

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A model that is ready to run, as `prepare` gives it.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        **options: `kernels` and `max_trips`, as for `Session`.

    Example:
        >>> from modelkit import backend
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
        >>> backend.PreparedModel(model).run([[1, 2]])["y"]
        array([-1., -2.], dtype=float32)
    """

    def __init__(self, model: ModelLike, **options: Any) -> None:
        bundle = as_model(model).bundle
        self._session = engine.Session(bundle, **options)
        graph = bundle.proto.graph
        defaults = initializers(graph)
        self._inputs = [value.name for value in graph.input]
        self._required = [name for name in self._inputs if name not in defaults]
        self._outputs = namedtupledict("Outputs", [value.name for value in graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model.

        Args:
            inputs: A dict of inputs by name, a list of them in order, or one array.
            **kwargs: Ignored.

        Returns:
            The outputs, as a tuple that also takes their names as indices.

        Raises:
            RunError: The inputs do not fit the model, or a node fails.

        Example:
            >>> from modelkit import backend
            >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
            >>> backend.prepare(model).run({"x": [1]})[0]
            array([-1.], dtype=float32)
        """
        if not isinstance(inputs, Mapping):
            values = _listed(inputs)
            names = self._inputs if len(values) == len(self._inputs) else self._required
            inputs = _by_name(names, values)
        return self._outputs(*self._session.run(None, inputs))


def supports_device(device: str) -> bool:
    """Whether the engine runs on a device.

    Args:
        device: A name such as `"CPU"` or `"CUDA:0"`.

    Returns:
        True for the CPU only.

    Example:
        >>> from modelkit import backend
        >>> backend.supports_device("CUDA")
        False
    """
    return device.partition(":")[0] == "CPU"


def is_compatible(model: ModelLike, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether to try a model. One that cannot be run fails in `prepare`, which says why.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        device: The device to run it on.
        **kwargs: Ignored.

    Returns:
        True for any model on the CPU.

    Example:
        >>> from modelkit import backend
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
        >>> backend.is_compatible(model)
        True
    """
    return supports_device(device)


def prepare(model: ModelLike, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Load a model for many runs.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        device: It must be `"CPU"`.
        **kwargs: `kernels` and `max_trips`, as for `Session`. Others are ignored.

    Returns:
        The model, ready to run.

    Raises:
        RunError: The engine cannot run the model, or the device is not the CPU.

    Example:
        >>> from modelkit import backend
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
        >>> backend.prepare(model).run(np.ones(1, np.float32))["y"]
        array([-1.], dtype=float32)
    """
    _check_device(device)
    return PreparedModel(model, **_options(kwargs))


def run_model(model: ModelLike, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Load a model and run it once.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        inputs: A dict of inputs by name, a list of them in order, or one array.
        device: It must be `"CPU"`.
        **kwargs: `kernels` and `max_trips`, as for `Session`. Others are ignored.

    Returns:
        The outputs, by position or by name.

    Raises:
        RunError: The engine cannot run the model, or the inputs do not fit it.

    Example:
        >>> from modelkit import backend
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
        >>> backend.run_model(model, {"x": [1]})["y"]
        array([-1.], dtype=float32)
    """
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node.

    Args:
        node: The node.
        inputs: A dict of its inputs by name, a list of them in order, or one array.
        device: It must be `"CPU"`.
        outputs_info: Ignored.
        **kwargs: `opset_version`, by default the newest of the node's domain; and `kernels` and
            `max_trips`, as for `Session`.

    Returns:
        The outputs that have names, by position or by name.

    Raises:
        RunError: The engine cannot run the node, or the inputs do not fit it.

    Example:
        >>> from modelkit import backend
        >>> from onnx.helper import make_node
        >>> backend.run_node(make_node("Neg", ["x"], ["y"]), np.array([1, 2]))["y"]
        array([-1, -2])
    """
    _check_device(device)
    domain = canonical_domain(node.domain)
    opsets = {**NEWEST_OPSETS, domain: kwargs.get("opset_version", NEWEST_OPSETS.get(domain, 1))}
    if not isinstance(inputs, Mapping):
        values = _listed(inputs)
        given = [name for name in node.input if name]
        inputs = _by_name(node.input if len(values) == len(node.input) else given, values)
    for name in node.input:
        if name and name not in inputs:
            raise RunError(f"missing input {name!r}")
    feeds = checked_feeds(inputs, dict.fromkeys(inputs, UNKNOWN))
    values = [feeds[name] if name else None for name in node.input]
    results = engine.run_node(node, values, opsets, **_options(kwargs))
    named = {name: value for name, value in zip(node.output, results, strict=True) if name}
    return namedtupledict("Outputs", list(named))(*named.values())


def _options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: kwargs.get(name) for name in ("kernels", "max_trips")}


def _check_device(device: str) -> None:
    if not supports_device(device):
        raise RunError(f"the engine runs on the CPU, not on {device}")


def _listed(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)


def _by_name(names: Sequence[str], values: list[Any]) -> dict[str, Any]:
    if len(values) != len(names):
        raise RunError(f"expected {len(names)} inputs, {list(names)}, but got {len(values)}")
    return dict(zip(names, values, strict=True))
