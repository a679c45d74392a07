import numpy as np
import pytest

import modelkit as mk
from modelkit.protos.types import SCALAR_TYPES
from modelkit.verification.inputs import InputMaker
from tests.support.verifying import failure


def feeds_for(signature, body="", trial=0, constants="", **options):
    model = mk.parse(f"g ({signature}) => () <{constants}> {{ {body} }}")
    return next(InputMaker(model, **options).attempts(trial))[0]


@pytest.mark.parametrize("name", SCALAR_TYPES)
def test_every_element_type(name):
    type = SCALAR_TYPES[name]
    x = feeds_for(f"{type[5, 9]} x")["x"]
    assert (x.dtype, x.shape) == (type.dtype, (5, 9))
    assert (x == x).all() and len(set(x.ravel().tolist())) > 1


def test_the_seed_decides_the_inputs():
    first, again, other = (feeds_for("float[4] x", seed=seed)["x"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_names_share_a_size_that_varies_between_trials():
    signature = 'float[B,S] a, float[B,S] b, float["S + 1"] c'
    shapes = set()
    for trial in range(3):
        a, b, c = feeds_for(signature, trial=trial).values()
        assert a.shape == b.shape != b.shape[::-1] and len(c) == a.shape[1] + 1
        shapes.add(a.shape)
    assert len(shapes) == 3 and 1 in {batch for batch, _ in shapes}


def test_dims_and_ranges_can_be_set():
    options = {"dims": {"N": [50, 70]}, "ranges": {"x": (5, 6), "i": (-2, -1)}}
    x, i = feeds_for("float[N] x, int8[N] i", trial=1, **options).values()
    assert len(x) == 70 and 5 <= x.min() <= x.max() <= 6 and set(i) == {-2, -1}


def test_an_input_keeps_its_default_unless_it_has_a_range():
    signature, default = "float[N] x, float[N] w", "float[1] w = {3}"
    feeds = feeds_for(signature, constants=default)
    assert list(feeds) == ["x"] and feeds["x"].shape == (1,)
    assert list(feeds_for(signature, constants=default, ranges={"w": (0, 1)})) == ["x", "w"]


def test_a_function_is_given_defaults_if_it_takes_them():
    model = mk.parse("g (float x, float w) => (float y) <float w = {3}> { y = Mul(x, w) }")
    assert mk.verify(model, lambda x, w: x * w).passed
    assert mk.verify(model, lambda x: x * 3).passed


def test_integers_suit_their_uses():
    body = "flat = Flatten(ids) a = Gather<axis = 1>(table, flat) b = Div(ids, d)"
    signature = "float[9,3] table, int64[9,9] ids, int64[9,9] d, int64[9,9] attention_mask"
    _, ids, divisor, mask = feeds_for(signature, body).values()
    assert set(ids.flat) == {0, 1, 2} and divisor.min() == 1
    assert mask.max() > 1, "a name says nothing"


def test_smaller_integers_are_tried_when_the_model_refuses():
    text = "g (float[3] t, int64[30] i) => (float[30] y) { j = Add(i, i) y = Gather(t, j) }"
    assert "integers from 0 to 1" in str(mk.verify(mk.parse(text)))


def test_larger_images_are_tried_when_the_model_refuses():
    text = "g (float[N,4,H,W] x) => (float[N,?,?,?] y) { y = SpaceToDepth<blocksize = 16>(x) }"
    assert "sizes that 32 divides" in str(mk.verify(mk.parse(text)))


def test_a_size_that_is_falsely_symbolic_is_found():
    text = "g (float[N,3] x) => (float[1,3] y) <int64[2] s = {1, 3}> { y = Reshape(x, s) }"
    assert "The inputs were generated: x: float[2,3]" in str(failure(text))


def test_containers_and_flags_vary():
    signature = "optional(seq(float[2])) s, map(int64, string) m, bool flag"
    first, second = (feeds_for(signature, trial=trial) for trial in range(2))
    assert len(first["s"]) == 3 and second["s"] is None
    assert list(first["m"]) == [0, 1, 2, 3] and first["flag"] and not second["flag"]


@pytest.mark.parametrize(
    ("signature", "options", "words"),
    [
        ("float[1000000,1000000] x", {}, "more than 268,435,456 elements"),
        ("x", {}, "give it a value"),
        ("uint8[2] x", {"ranges": {"x": (0, 300)}}, "does not fit uint8"),
    ],
)
def test_what_cannot_be_generated_is_refused(signature, options, words):
    with pytest.raises(mk.BuildError, match=words):
        feeds_for(signature, **options)


STARVED = {
    "conv": (
        "float[1,1,?,?] x",
        "float[1,1,3,3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}",
        "y = Conv(x, w)",
    ),
    "pools": (
        "float[N,2,H,W] x",
        "",
        """a = MaxPool<kernel_shape = [2, 2], strides = [8, 8]>(x)
        b = AveragePool<kernel_shape = [2, 2]>(a)
        y = GlobalAveragePool(b)""",
    ),
    "window": ("float[N,1,T] x", "", "y = MaxPool<kernel_shape = [1000]>(x)"),
    "top": ("float[N,7] x", "int64[1] k = {300}", "y, at = TopK<axis = 0>(x, k)"),
    "top, then a size from data": (
        "float[N] x",
        "int64[1] k = {9}",
        "top, at = TopK(x, k) where = NonZero(top) y = Cast<to = 1>(where)",
    ),
    "slice": (
        "float[?] x",
        "int64[1] from = {20}, int64[1] to = {9999}",
        "y = Slice(x, from, to)",
    ),
}


@pytest.mark.parametrize("case", STARVED)
def test_no_node_is_starved(case):
    signature, constants, body = STARVED[case]
    model = mk.parse(f"g ({signature}) => (float[] y) <{constants}> {{ {body} }}")
    for seed in range(7):
        report = mk.verify(model, model, trials=1, seed=seed)
        assert np.isfinite(model.run(report.inputs)["y"]).all() and report.compared


def test_only_the_sizes_that_starve_a_node_grow():
    signature, constants, body = STARVED["window"]
    assert feeds_for(signature, body, constants=constants)["x"].shape == (2, 1, 1536)
    assert feeds_for(signature, body, dims={"T": 3})["x"].shape == (2, 1, 3)


def test_a_mask_is_known_by_its_use():
    body = "f = Cast<to = 1>(keep) hidden = Sub(one, f) picked = Gather(table, masked_at)"
    signature = "int64[9,9] keep, int64[40] masked_at, float[5] table"
    keep, masked_at, _ = feeds_for(signature, body, constants="float one = {1}").values()
    assert set(keep.flat) == {0, 1} and keep[:, 0].all() and (np.diff(keep) <= 0).all()
    assert masked_at.max() == 4


def test_sequence_lengths_lie_within_the_sequence():
    signature = "float[3,40,1] x, float[1,1,1] w, int32[40] n"
    lengths = feeds_for(signature, 'y = RNN<hidden_size = 1>(x, w, w, "", n)')["n"]
    assert set(lengths) == {1, 2, 3}


def test_the_widest_range():
    x = feeds_for("double[9] x", ranges={"x": (-1e308, 1e308)})["x"]
    assert np.isfinite(x).all() and x.min() < 0 < x.max()
    with pytest.raises(mk.BuildError, match="does not fit float32"):
        feeds_for("float[9] x", ranges={"x": (-1e308, 1e308)})
