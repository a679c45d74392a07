"""What scikit-learn's estimators need beside their own source."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements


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
