"""Comparing a traced model with the Python that it came from."""

import copy
import linecache

import numpy as np
import pytest

import modelkit as mk
from modelkit.builder.handles import leaves
from modelkit.protos.walk import all_nodes
from tests.support.runtimes import runners


def assert_agrees(model, function, examples, *, on_onnxruntime=True, exact_types=False):
    model.check()
    runs = runners(model, on_onnxruntime)
    for arguments in examples:
        expected = leaves(function(*copy.deepcopy(arguments)))
        for run in runs:
            results = run(dict(zip(model.inputs, arguments, strict=True)))
            for result, wanted in zip(results, map(np.asarray, expected), strict=True):
                assert np.shape(result) == wanted.shape, arguments
                if wanted.dtype.kind in "OU":
                    assert result.tolist() == wanted.tolist()
                    continue
                np.testing.assert_allclose(result, wanted, 1e-5, 1e-6, err_msg=str(arguments))
                assert not exact_types or result.dtype == wanted.dtype


def assert_fails(model, *arguments, match):
    """The run fails on both runtimes, with a message that has these words."""
    for run in runners(model):
        with pytest.raises(Exception, match=match):
            run(dict(zip(model.inputs, map(np.asarray, arguments), strict=True)))


def free(array):
    """An array's type, with a free first axis."""
    element = mk.string if array.dtype.kind in "OU" else getattr(mk, array.dtype.name, mk.bool_)
    return element[("N", *array.shape[1:])] if array.ndim else element


def check(function, *examples, types=None, **options):
    """Trace a function for its first example with a free first axis, and compare on all."""
    examples = [tuple(map(np.asarray, x if isinstance(x, tuple) else [x])) for x in examples]
    model = mk.trace(function, *(types or map(free, examples[0])), **options)
    assert_agrees(model, function, examples, exact_types=True)
    return model


def count_nodes(model, op_type=None):
    return sum(op_type in (None, node.op_type) for node in all_nodes(model.proto))


def guard_names(model):
    return [node.name for node in all_nodes(model.proto) if node.name.startswith("guard")]


def defined(text, name, **scope):
    """The variables of some source, which the tracer can find as it does a notebook's cell."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), scope)
    return scope
