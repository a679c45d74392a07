import numpy as np
import pytest
from einops import array_api as einops

import modelkit as mk
from modelkit import xp
from tests.support.building import run_both


def test_a_value_gives_the_namespace():
    x = mk.Graph("g").input("x", mk.float32["N"])
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is xp
    assert xp.asarray(x) is x.to_device(x.device) is x
    with pytest.raises(mk.BuildError, match=r"not '2031\.12'"):
        x.__array_namespace__(api_version="2031.12")


def test_new_arrays_join_their_device_or_the_graph_under_way():
    g, other = mk.Graph("g"), mk.Graph("other")
    x = g.input("x", mk.float32["N"])
    assert xp.ones(2, device=x.device).graph is xp.zeros(x.shape).graph is g
    assert mk.trace(lambda x: xp.eye(2), mk.float32).run({"x": 0})["output"].trace() == 2
    with pytest.raises(mk.BuildError, match="cannot move"):
        xp.asarray(x, device=other.constant(1).device)
    with pytest.raises(mk.BuildError, match="not 'cuda'"):
        xp.ones(2, device="cuda")


def test_the_same_code_runs_on_data():
    def function(x):
        order = xp.argsort(x, descending=True)
        return xp.special.expit(xp.take(x, order)) + xp.ones(x.shape, dtype=x.dtype)

    data = np.array([1, 3, 2], np.float32)
    assert isinstance(function(data), np.ndarray)
    assert mk.verify_trace(function, data).passed
    assert mk.verify_trace(lambda x: function(x) * np.hanning(3), data, promote=True).passed


@pytest.mark.parametrize("join", [xp.stack, xp.concat, xp.asarray])
def test_a_list_that_grows_in_a_script_is_joined(join):
    @mk.script
    def function(x):
        rows = []
        for row in x:
            rows.append(row * 2)
        return join(rows)

    data = np.arange(6.0).reshape(3, 2)
    model = mk.trace(function, mk.float64["N", 2])
    np.testing.assert_array_equal(run_both(model, x=data), function(data), strict=True)


def test_a_list_whose_length_is_free_is_an_array_to_any_function():
    model = mk.trace(lambda x: xp.sum([v * 2 for v in x if v > 0]), mk.float64["N"])
    assert run_both(model, x=np.array([1.0, -2, 3])) == 8
    assert run_both(model, x=np.array([-1.0])) == 0


def test_it_promotes_in_a_plain_graph():
    g = mk.Graph("g")
    x, i = g.input("x", mk.float32["N"]), g.input("i", mk.int64["N"])
    assert xp.add(x, i).dtype == xp.concat([x, i]).dtype == np.float64
    with pytest.raises(mk.BuildError, match="promote"):
        x + i


def test_numbers_and_arrays_become_values_in_a_trace():
    def function(x):
        made = [xp.sqrt(4.0), xp.sum(3), xp.round(2.5), xp.special.erf(0.0), xp.flip(np.ones(1))[0]]
        assert all(isinstance(item, mk.Value) for item in made)
        return xp.stack([*made, xp.asarray([x[0], len(x)])[1]])

    model = mk.trace(function, mk.float64["N"])
    assert run_both(model, x=np.ones(4)).tolist() == [2, 3, 2, 0, 1, 4]


def test_views_are_numpys():
    def function(x):
        views = [xp.reshape(x, (-1,), copy=False), xp.flip(x), xp.asarray(x), xp.unstack(x)[0]]
        copies = [xp.reshape(x, (-1,), copy=True), xp.asarray(x, copy=True), xp.astype(x, x.dtype)]
        x[0] = 9
        return xp.concat([*views, *copies], axis=None)

    data = np.arange(6.0).reshape(2, 3)
    expected = np.concatenate(
        [[9, 9, 9, 3, 4, 5, 5, 4, 3, 9, 9, 9, 9, 9, 9, 3, 4, 5, 9, 9, 9], *[data.ravel()] * 3]
    )
    np.testing.assert_array_equal(run_both(mk.trace(function, data), x=data), expected)
    with pytest.raises(mk.BuildError, match="without a copy"):
        mk.trace(lambda x: xp.reshape(x.T, (-1,), copy=False), data)


def test_outside_a_graph_the_device_is_numpys():
    assert xp.__array_namespace_info__().devices() == (xp.zeros(1).device,)


def test_what_is_left_out_is_refused_by_name():
    assert not hasattr(xp.linalg, "eig") and not hasattr(xp.special, "jv")
    with pytest.raises(mk.BuildError, match=r"has no 'concatenate'.*concat"):
        xp.concatenate  # noqa: B018


def test_a_cache_of_shapes_does_not_mix_graphs():
    def function(x):
        return einops.rearrange(x, "a b c -> (b a) c")

    for _ in range(2):
        model = mk.trace(function, mk.float32["N", None, None])
        assert run_both(model, x=np.ones((2, 3, 4), np.float32)).shape == (6, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nextafter_is_exact_at_the_edges(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
    x = np.concatenate([powers, np.nextafter(powers, dtype(0)), [info.max, np.inf]], dtype=dtype)
    x, goals = np.concatenate([x, -x]), np.array([[-np.inf], [0], [np.inf]], dtype)
    with np.errstate(over="ignore"):
        expected = np.nextafter(x, goals)
    model = mk.trace(lambda x: xp.nextafter(x, goals), x)
    np.testing.assert_array_equal(run_both(model, x=x), expected)
