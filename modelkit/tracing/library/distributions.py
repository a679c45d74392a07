"""The draws of NumPy's and Python's random generators, from ONNX's two random operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.errors import UnsupportedError
from modelkit.tracing.calls import random_tensor


def _shape(size: Any, *parameters: Any) -> Any:
    if size is None:
        return np.broadcast_arrays(*parameters)[0].shape
    return size if isinstance(size, tuple | list) else (size,)


def _as_drawn(numbers: Any, size: Any) -> Any:
    """One number is a Python number, unless a size was asked for."""
    return numbers.item() if size is None and numbers.ndim == 0 else numbers


def _standard(op_type: str, size: Any, dtype: Any) -> Any:
    return _as_drawn(random_tensor(op_type, _shape(size, 0), dtype), size)


def random(size: Any = None, dtype: Any = np.float64) -> Any:
    return _standard("RandomUniformLike", size, dtype)


def standard_normal(size: Any = None, dtype: Any = np.float64) -> Any:
    return _standard("RandomNormalLike", size, dtype)


def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _as_drawn(low + np.subtract(high, low) * random(_shape(size, low, high)), size)


def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    if np.any(np.less(scale, 0)):
        raise ValueError("scale < 0")
    return _as_drawn(loc + scale * standard_normal(_shape(size, loc, scale)), size)


def exponential(scale: Any = 1.0, size: Any = None) -> Any:
    return _as_drawn(-np.log1p(-random(_shape(size, scale))) * scale, size)


def gumbel(loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    return _as_drawn(loc - scale * np.log(exponential(1.0, _shape(size, loc, scale))), size)


def integers(
    low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
) -> Any:
    if high is None:
        low, high = 0, low
    span = np.subtract(high, low) + endpoint
    if np.any(span <= 0):
        raise ValueError("low >= high")
    if np.any(span > 2**53):
        raise OverflowError("a model draws from at most 2**53 integers")
    return (low + (random(_shape(size, low, high)) * span).astype(np.int64)).astype(dtype)[()]


def permutation(x: Any) -> Any:
    is_count = np.ndim(x) == 0
    order = np.argsort(random(x if is_count else len(x)))
    return order if is_count else np.asarray(x)[order]


def shuffle(x: Any) -> None:
    x[...] = permutation(x)


def choice(a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
    count = a if np.ndim(a) == 0 else len(a)
    if p is not None:
        p = np.asarray(p)
        slack = np.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
        if len(p) != count or np.any(p < 0) or not abs(p.sum(dtype=float) - 1) <= slack:
            raise ValueError("p must be a probability for each item, and sum to 1")
    if not replace:
        wanted = np.prod(_shape(size, 0), dtype=np.int64)
        if wanted > (count if p is None else np.count_nonzero(p)):
            raise ValueError("more items are asked for than can be drawn without replacement")
        waits = exponential(1.0, count) / (1.0 if p is None else p)
        chosen = np.argsort(waits)[:wanted].reshape(_shape(size, 0))[()]
    elif p is None:
        chosen = integers(count, None, size)
    else:
        totals = np.cumsum(p, dtype=float)
        chosen = np.searchsorted(totals / totals[-1], random(size), side="right")
    return chosen if np.ndim(a) == 0 else np.asarray(a)[chosen]


def _randrange(start: Any, stop: Any = None, step: Any = 1) -> Any:
    if step != 1:
        raise UnsupportedError("randrange with a step has no random node; multiply the result")
    return int(integers(start, stop))


NUMPYS: dict[str, Any] = {
    function.__name__: function
    for function in (random, standard_normal, uniform, normal, exponential, gumbel, integers)
}
NUMPYS |= {"permutation": permutation, "shuffle": shuffle, "choice": choice}
NUMPYS |= {"random_sample": random, "randint": integers}
NUMPYS["rand"] = lambda *shape: random(shape or None)
NUMPYS["randn"] = lambda *shape: standard_normal(shape or None)

PYTHONS: dict[str, Any] = {"random": random, "uniform": uniform, "randrange": _randrange}
PYTHONS["gauss"] = PYTHONS["normalvariate"] = lambda mu=0.0, sigma=1.0: normal(mu, sigma)
PYTHONS["randint"] = lambda a, b: _randrange(a, b + 1)
PYTHONS["choice"] = lambda seq: seq[_randrange(len(seq))]
