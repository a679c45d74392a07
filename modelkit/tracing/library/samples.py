"""Functions of samples, in NumPy, `scipy.spatial` and scikit-learn's estimators."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError
from modelkit.tracing.library.scalars import stands_for

_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


@stands_for(np.nanmedian)
def nanmedian(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    ordered, last = _ranked(a, axis, keepdims)
    low, high = _at(ordered, last // 2), _at(ordered, (last + 1) // 2)
    return np.where(last % 2, (low + high) / 2, low)


@stands_for(np.nanpercentile)
def nanpercentile(
    a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False
) -> Any:
    shares = np.divide(q, 100) if isinstance(q, list | tuple | range) else q / 100
    return nanquantile(a, shares, axis, method=method, keepdims=keepdims)


@stands_for(np.nanquantile)
def nanquantile(
    a: Any, q: Any, axis: Any = None, *, method: Any = "linear", keepdims: Any = False
) -> Any:
    if np.asarray(a).dtype.kind != "f":
        return np.quantile(a, q, axis, method=method, keepdims=keepdims)
    shares = np.asarray(q)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("quantiles lie between 0 and 1, and percentiles between 0 and 100")
    ordered, last = _ranked(a, axis, keepdims)
    place = np.multiply.outer(shares, last)
    if method in _ROUNDINGS:
        return _at(ordered, _ROUNDINGS[method](place))
    if method not in ("linear", "midpoint"):
        raise UnsupportedError(f"method={method!r} is not supported; use 'linear'")
    below, above = np.floor(place), np.ceil(place)
    weight = place - below if method == "linear" else (above - below) / 2
    weight = weight.astype(np.result_type(ordered, q if np.isscalar(q) else shares))
    low, high = _at(ordered, below), _at(ordered, above)
    return np.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))


def _ranked(a: Any, axis: Any, keepdims: bool) -> tuple[Any, Any]:
    """Each sample sorted along a first axis, and the position of its last number."""
    a = np.asarray(a)
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i not in axes]
    count = math.prod([a.shape[i] for i in axes])
    rows = np.moveaxis(a, axes, range(len(axes))).reshape(count, *kept)
    blank = np.full((1, *kept), np.nan, np.result_type(a, 1.0))  # It serves an empty sample.
    ordered = np.sort(np.concatenate([rows, blank]), axis=0)
    return ordered, np.maximum((~np.isnan(rows)).sum(axis=0) - 1, 0)


def _at(ordered: Any, place: Any) -> Any:
    return ordered[(place.astype(np.intp), *np.indices(ordered.shape[1:], sparse=True))]


@stands_for(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """NumPy's own source serves, unless it would ask whether coordinates are evenly spaced."""
    own, f = vars(np.gradient)["__wrapped__"], np.asarray(f)
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(spacings) != len(axes) or edge_order > 2:
        return own(f, *spacings, axis=axis, edge_order=edge_order)
    results = [
        _slopes(f, np.asarray(spacing), along, edge_order)
        if np.ndim(spacing) == 1
        else own(f, spacing, axis=along, edge_order=edge_order)
        for along, spacing in zip(axes, spacings, strict=True)
    ]
    return tuple(results) if results[1:] else results[0]


def _slopes(f: Any, coordinates: Any, axis: int, edge_order: int) -> Any:
    """The slope at each point of the parabola through it and its neighbours."""
    heights = np.moveaxis(f, axis, -1).astype(np.result_type(f, 1.0))
    if len(coordinates) != heights.shape[-1] or len(coordinates) <= edge_order:
        raise ValueError("each point needs a coordinate, and there must be edge_order + 1 or more")
    steps = np.diff(coordinates.astype(np.result_type(coordinates, 1.0)))
    chords, spans = np.diff(heights) / steps, steps[:-1] + steps[1:]
    bends = np.diff(chords) / spans
    across = (heights[..., 2:] - heights[..., :-2]) / spans  # It does not read a NaN in the middle.
    inner = np.where((steps == steps[0]).all(), across, chords[..., :-1] + bends * steps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    slopes = np.concatenate([first, inner, last], axis=-1)
    return np.moveaxis(slopes.astype(heights.dtype), -1, axis)


# `cdist` and `pdist` of `scipy.spatial.distance`.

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


# What scikit-learn's estimators need beside their own source.


@implements("sklearn.utils.validation._assert_all_finite", traced=True)
def assert_all_finite(X: Any, allow_nan: bool = False, *_: Any, **__: Any) -> None:
    if sys.modules["sklearn"].get_config()["assume_finite"] or X.dtype.kind != "f":
        return
    if allow_nan and np.isinf(X).any():
        raise ValueError("the input contains infinity")
    if not allow_nan and not np.isfinite(X).all():
        raise ValueError("the input contains NaN or infinity")


def advice(cause: str, frames: Sequence[FrameType]) -> str | None:
    """A refusal met in an estimator's code, with its name and the other way to convert it."""
    base = getattr(sys.modules.get("sklearn.base"), "BaseEstimator", ())
    owners = [owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), base)]
    if not owners:
        return None
    # The first that is no pipeline is the one that the user chose, such as a whole forest.
    named = next((x for x in owners if not hasattr(x, "_iter")), owners[-1])
    return (
        f"{type(named).__name__} cannot be traced, since {cause}; convert it with "
        "skl2onnx.to_onnx(estimator, example), and call mk.inline(converted, x)"
    )


# A sparse matrix that is made only to be made dense, as a one-hot encoder does.


class _Rows:
    _is_followed = True

    def __init__(self, dense: Any) -> None:
        self._dense = dense

    def toarray(self) -> Any:
        return self._dense.copy()

    def __getattr__(self, name: str) -> Any:
        raise _not_dense()


def _not_dense() -> UnsupportedError:
    return UnsupportedError("a model has no sparse matrices; use dense arrays")


@implements("scipy.sparse.csr_array", "scipy.sparse.csr_matrix", traced=True)
def compressed_rows(arg1: Any, shape: Any = None, dtype: Any = None) -> _Rows:
    if not isinstance(arg1, tuple) or len(arg1) != 3 or shape is None:
        raise _not_dense()
    data, columns, starts = arg1
    dense = np.zeros(shape, data.dtype if dtype is None else dtype)
    rows = np.searchsorted(starts, np.arange(len(data)), side="right") - 1
    np.add.at(dense, (rows, columns), data.astype(dense.dtype))
    return _Rows(dense)
