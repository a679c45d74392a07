"""A sparse matrix that is made only to be made dense, as a one-hot encoder does."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelkit.builder.array_functions import implements
from modelkit.errors import UnsupportedError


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
