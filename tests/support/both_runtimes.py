"""Running a traced function on the engine, and on onnxruntime with its optimizations on."""

import numpy as np
import pytest

import modelkit as mk
from modelkit.builder.handles import leaves
from tests.support.runtimes import runners


class Traced:
    """A function, traced for the ranks and types of some arrays and, unless free, their sizes."""

    def __init__(self, function, *arrays, free):
        types = [
            getattr(mk, a.dtype.name)[
                tuple(f"size_{i}_{axis}" if free else n for axis, n in enumerate(a.shape))
            ]
            for i, a in enumerate(arrays)
        ]
        self.function, self.model = function, mk.trace(function, *types)
        self.model.check()
        self._runs = runners(self.model)

    def results(self, *arrays):
        """For each runtime, its results beside the Python's. Their shapes and types are equal."""
        with np.errstate(all="ignore"):
            wanted = list(map(np.asarray, leaves(self.function(*(a.copy() for a in arrays)))))
        feeds = dict(zip(self.model.inputs, arrays, strict=True))
        for found in (run(feeds) for run in self._runs):
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
            yield found, wanted

    def assert_agrees(self, *arrays, rtol=0.0, atol=0.0):
        for found, wanted in self.results(*arrays):
            for i, (x, y) in enumerate(zip(found, wanted, strict=True)):
                np.testing.assert_allclose(x, y, rtol, atol, err_msg=f"result {i}")

    def assert_fails(self, error, reason, *arrays):
        with pytest.raises(error):
            self.function(*arrays)
        feeds = dict(zip(self.model.inputs, arrays, strict=True))
        with pytest.raises(mk.RunError, match=f"{error.__name__}.*{reason}"):
            self.model.run(feeds)
        for run in self._runs[1:]:
            with pytest.raises(Exception, match=f"{error.__name__}.*{reason}"):
                run(feeds)


def assert_agrees(function, *arrays, rtol=0.0, atol=0.0):
    """With fixed sizes, and with free ones."""
    for free in (False, True):
        Traced(function, *arrays, free=free).assert_agrees(*arrays, rtol=rtol, atol=atol)
