"""Linear models, support vector machines, and the scores that all predictors share."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from modelkit.engine.kernels.elementwise import sigmoid, softmax
from modelkit.engine.registry import Run, kernel_factory
from modelkit.protos.elements import Array
from modelkit.protos.versions import ML

# What the predictors of ai.onnx.ml share: rows of features, class labels and post transforms.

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


# Linear models and support vector machines. They compute in float64, and round once.
# The specification says little about support vector machines. Their attributes are laid out as in
# LIBSVM, with the sign of `rho` reversed.

_Floats = list[float] | None
_Scorer = Callable[[Array], Array]


@kernel_factory("LinearRegressor", domain=ML)
def prepare_linear_regressor(
    *, coefficients: _Floats, intercepts: _Floats, post_transform: str, targets: int
) -> Run:
    score, transform = _linear(coefficients, intercepts, targets), POST_TRANSFORMS[post_transform]
    return lambda x: transform(score(x)).astype(np.float32)


@kernel_factory("LinearClassifier", domain=ML)
def prepare_linear_classifier(
    *,
    classlabels_ints: list[int] | None,
    classlabels_strings: list[str] | None,
    coefficients: _Floats,
    intercepts: _Floats,
    multi_class: int,
    post_transform: str,
) -> Run:
    """`multi_class` tells how the model was trained. Only `post_transform` bears on its scores."""
    labels = one_of("classlabels", classlabels_ints, classlabels_strings)
    has_one_score = len(labels) == 2 and len(intercepts or labels) == 1
    score = _linear(coefficients, intercepts, 1 if has_one_score else len(labels))
    transform = POST_TRANSFORMS[post_transform]

    def classify(x: Array) -> tuple[Array, Array]:
        scores = score(x)
        best = scores.argmax(1)
        if has_one_score:
            best = (scores[:, 0] > 0).astype(np.intp)
            scores = two_columns(scores, are_probabilities=post_transform in ("NONE", "PROBIT"))
        return labels[best], transform(scores).astype(np.float32)

    return classify


@kernel_factory("SVMRegressor", domain=ML)
def prepare_svm_regressor(
    *,
    coefficients: _Floats,
    kernel_params: _Floats,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    rho: _Floats,
    support_vectors: _Floats,
) -> Run:
    score, transform = _linear(coefficients, rho, 1), POST_TRANSFORMS[post_transform]
    compare = _similarity(support_vectors, n_supports, kernel_type, kernel_params)

    def regress(x: Array) -> Array:
        scores = score(compare(x))
        return transform(np.where(scores > 0, 1.0, -1.0) if one_class else scores).astype(
            np.float32
        )

    return regress


@kernel_factory("SVMClassifier", domain=ML)
def prepare_svm_classifier(
    *,
    classlabels_ints: list[int] | None,
    classlabels_strings: list[str] | None,
    coefficients: _Floats,
    kernel_params: _Floats,
    kernel_type: str,
    post_transform: str,
    prob_a: _Floats,
    prob_b: _Floats,
    rho: _Floats,
    support_vectors: _Floats,
    vectors_per_class: list[int] | None,
) -> Run:
    """Each pair of classes holds a duel, and the class with the most wins is chosen."""
    labels = one_of("classlabels", classlabels_ints, classlabels_strings)
    classes, counts = len(labels), vectors_per_class or []
    if not any(counts):  # A linear model, whose one `rho` may serve all classes.
        return prepare_linear_classifier(
            classlabels_ints=classlabels_ints,
            classlabels_strings=classlabels_strings,
            coefficients=coefficients,
            intercepts=rho * classes if rho and len(rho) == 1 else rho,
            multi_class=0,
            post_transform=post_transform,
        )
    if len(counts) != classes or min(counts) < 0:
        raise ValueError(f"vectors_per_class must have a count for each of the {classes} classes")
    first, second = np.triu_indices(classes, 1)
    compare = _similarity(support_vectors, sum(counts), kernel_type, kernel_params)
    weights = _table(coefficients, classes - 1, "coefficients", sum(counts))
    spans = [slice(*edges) for edges in pairwise(np.cumsum([0, *counts]))]
    offsets = _table(rho, 1, "rho", len(first))
    transform = POST_TRANSFORMS[post_transform]
    if prob_a or prob_b:
        slopes = _table(prob_a, 1, "prob_a", len(first))
        shifts = _table(prob_b, 1, "prob_b", len(first))

    def classify(x: Array) -> tuple[Array, Array]:
        similar = compare(x)
        # What the vectors of each class add to its duel with each of the others.
        parts = np.stack([similar[:, span] @ weights[:, span].T for span in spans], 1)
        scores = parts[:, first, second - 1] + parts[:, second, first] + offsets
        wins = np.zeros((len(scores), classes), np.intp)
        np.add.at(wins, (np.arange(len(scores))[:, None], np.where(scores > 0, first, second)), 1)
        if prob_a:
            scores = _coupled(sigmoid(-(scores * slopes + shifts)), classes)
        elif classes == 2:
            scores = two_columns(scores, are_probabilities=post_transform == "PROBIT")
        return labels[wins.argmax(1)], transform(scores).astype(np.float32)

    return classify


def _coupled(duels: Array, classes: int) -> Array:
    """The probabilities of classes, from those that the first of each pair wins.

    This is the second method of Wu, Lin and Weng (2004): minimise p Q p, one class at a time.
    It stops where LIBSVM does, since a model was validated with those digits.
    """
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(duels), classes, classes))
    beats[:, first, second] = duels.clip(1e-7, 1 - 1e-7)
    beats[:, second, first] = 1 - beats[:, first, second]
    forms = -beats * beats.mT + np.eye(classes) * (beats**2).sum(1, keepdims=True)
    p = np.full((len(duels), classes), 1 / classes)
    for _ in range(100):
        slopes = np.einsum("nij,nj->ni", forms, p)
        errors = np.abs(slopes - (p * slopes).sum(1, keepdims=True)).max(1)
        moving = errors >= 0.005 / classes
        if not moving.any():
            break
        for c in range(classes):
            slopes = np.einsum("nij,nj->ni", forms, p)
            p[:, c] += moving * ((p * slopes).sum(1) - slopes[:, c]) / forms[:, c, c]
            p /= p.sum(1, keepdims=True)
    return np.where(np.isnan(errors)[:, None], np.nan, p)


def _linear(coefficients: _Floats, intercepts: _Floats, count: int) -> _Scorer:
    weights = _table(coefficients, count, "coefficients")
    offsets = _table(intercepts or [0.0] * count, 1, "the intercepts", count)
    return lambda x: as_rows(x, weights.shape[1]) @ weights.T + offsets


def _similarity(support_vectors: _Floats, count: int, kind: str, parameters: _Floats) -> _Scorer:
    """The kernel function of each row and each support vector. With no vectors, the rows."""
    if not count:
        return lambda x: x
    vectors = _table(support_vectors, count, "support_vectors")
    gamma, constant, degree = _table(parameters or [0.0] * 3, 1, "kernel_params", 3)[0]
    # Distances come from products, which lose fewer digits near the origin.
    centre = vectors.mean(0) if kind == "RBF" else np.zeros(vectors.shape[1])
    vectors -= centre
    squares = (vectors**2).sum(1)

    def compare(x: Array) -> Array:
        rows = as_rows(x, len(centre)) - centre
        products: Array = rows @ vectors.T
        if kind == "RBF":
            distances = (rows**2).sum(1, keepdims=True) + squares - 2 * products
            distances[np.isinf(rows).any(1) & ~np.isnan(rows).any(1)] = np.inf
            products = np.exp(-gamma * distances)
        elif kind == "POLY":
            products = (gamma * products + constant) ** degree
        elif kind == "SIGMOID":
            products = np.tanh(gamma * products + constant)
        return products

    return compare


def _table(values: _Floats, rows: int, name: str, columns: int | None = None) -> Array:
    size = len(values or [])
    if columns is not None and size != rows * columns:
        raise ValueError(f"{name} must have {rows * columns} values, not {size}")
    if rows < 1 or not size or size % rows:
        raise ValueError(f"the {size} values of {name} do not make {rows} rows")
    return np.array(values, np.float64).reshape(rows, -1)
