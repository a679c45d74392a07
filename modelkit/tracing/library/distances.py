"""`cdist` and `pdist` of `scipy.spatial.distance`."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError

_POWERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


@implements("scipy.spatial.distance.cdist", traced=True)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    a, b = _points(XA), _points(XB)
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns")
    if metric in ("cosine", "correlation") and not options:
        a, b = (x - x.mean(1, keepdims=True) if metric == "correlation" else x for x in (a, b))
        lengths = np.linalg.norm(a, axis=1)[:, None] * np.linalg.norm(b, axis=1)
        return 1 - (a @ b.T / lengths).clip(-1, 1)
    power = options.pop("p", 2) if metric == "minkowski" else _POWERS.get(metric)
    if options or (power is None and metric not in ("sqeuclidean", "hamming")):
        asked = f"{next(iter(options))}=" if options else f"metric={metric!r}"
        raise UnsupportedError(f"{asked} is not supported; write it with a[:, None] - b")
    if metric == "hamming":
        return (a[:, None] != b).mean(-1)
    # A product of the matrices would take less memory, but cancel for points that are close.
    gaps = a[:, None] - b
    if power is None:
        return (gaps * gaps).sum(-1)
    if power <= 0:
        raise ValueError("p must be greater than 0")
    return np.linalg.norm(gaps, power, -1)


@implements("scipy.spatial.distance.pdist", traced=True)
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    rows = np.arange(len(X))
    return cdist(X, X, metric, **options)[rows[:, None] < rows].reshape(len(X) * (len(X) - 1) // 2)


def _points(x: Any) -> Any:
    if np.iscomplexobj(x):
        raise UnsupportedError("complex points are not supported; stack their .real and .imag")
    if np.ndim(x) != 2:
        raise ValueError("the points must be a 2-dimensional array")
    return np.asarray(x, np.float64)
