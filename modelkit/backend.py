"""The engine behind the `onnx.backend` interface, as `onnx.backend.test.BackendTest` expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto
from onnx.backend.base import BackendRep, namedtupledict

from modelkit.engine import session as engine
from modelkit.engine.feeds import checked_feeds
from modelkit.errors import RunError
from modelkit.model import ModelLike, as_model
from modelkit.protos.schemas import NEWEST_OPSETS, canonical_domain
from modelkit.protos.types import UNKNOWN
from modelkit.protos.walk import initializers

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A model that is ready to run."""

    def __init__(self, model: ModelLike, **options: Any) -> None:
        bundle = as_model(model).bundle
        self._session = engine.Session(bundle, **options)
        graph = bundle.proto.graph
        defaults = initializers(graph)
        self._inputs = [value.name for value in graph.input]
        self._required = [name for name in self._inputs if name not in defaults]
        self._outputs = namedtupledict("Outputs", [value.name for value in graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a dict of inputs, a list of them or one array."""
        if not isinstance(inputs, Mapping):
            values = _listed(inputs)
            names = self._inputs if len(values) == len(self._inputs) else self._required
            inputs = _by_name(names, values)
        return self._outputs(*self._session.run(None, inputs))


def supports_device(device: str) -> bool:
    """The engine runs on the CPU only."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: ModelLike, device: str = "CPU", **kwargs: Any) -> bool:
    """Any model is. One that cannot be run fails in `prepare`, which says why."""
    return supports_device(device)


def prepare(model: ModelLike, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Load a model. `kernels` and `max_trips` are as for `Session`; other options are ignored."""
    _check_device(device)
    return PreparedModel(model, **_options(kwargs))


def run_model(model: ModelLike, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, at `opset_version` or else at the newest opset of its domain.

    `kernels` and `max_trips` are as for `Session`.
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
