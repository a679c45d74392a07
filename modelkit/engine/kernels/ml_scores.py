"""What the predictors of ai.onnx.ml share: rows of features, class labels and post transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from modelkit.engine.kernels.activations import sigmoid, softmax
from modelkit.protos.elements import Array

_LIST_TYPES: dict[type, Any] = {float: np.float32, int: np.int64, str: object}


def as_rows(x: Array, features: int | None = None) -> Array:
    """A matrix with one example in each row. A vector is one example."""
    if x.ndim not in (1, 2):
        raise ValueError(f"the input must have rank 1 or 2, not {x.ndim}")
    if features not in (None, x.shape[-1]):
        raise ValueError(f"the input must have {features} columns, not {x.shape[-1]}")
    return np.atleast_2d(x)


def one_of(name: str, *forms: Any) -> Array:
    """The value of an attribute that has a form for each element type."""
    given = [form for form in forms if isinstance(form, np.ndarray) or form]
    if len(given) != 1:
        raise ValueError(f"exactly one attribute must give the {name}, not {len(given)}")
    form = given[0]
    return form if isinstance(form, np.ndarray) else np.array(form, _LIST_TYPES[type(form[0])])


def two_columns(scores: Array, *, are_probabilities: bool) -> Array:
    """A model of two classes may score only the second. This adds the first's column."""
    return np.hstack([1 - scores if are_probabilities else -scores, scores])


def _softmax_of_nonzero(scores: Array) -> Array:
    is_zero = scores == 0
    return np.where(is_zero, 0, softmax(np.where(is_zero, -np.inf, scores), axis=1))


def _probit(scores: Array) -> Array:
    from scipy import special

    return np.asarray(special.ndtri(scores))


POST_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, axis=1),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""In the order of TreeEnsemble's numbers for them."""
