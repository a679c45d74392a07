import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from scipy import stats

from modelkit.errors import RunError
from tests.support.engine import floats, ints, node_model, run_op, sample, session, text_model

DRAWS = 20_000


@pytest.mark.parametrize(
    ("name", "attributes", "distribution"),
    [
        ("RandomNormal", {"mean": 3.0, "scale": 2.0}, stats.norm(3, 2)),
        ("RandomUniform", {"low": -1.0, "high": 4.0}, stats.uniform(-1, 5)),
    ],
)
def test_distributions(name, attributes, distribution):
    [plain] = run_op(name, 1, [], shape=[DRAWS], seed=1.0, **attributes)
    [like] = run_op(f"{name}Like", 22, [np.zeros(DRAWS)], seed=2.0, **attributes)
    assert (plain.dtype, like.dtype) == (np.float32, np.float64)
    assert min(stats.kstest(y, distribution.cdf).pvalue for y in (plain, like)) > 0.001


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_uniform_halves_stay_below_the_upper_bound(dtype):
    [y] = run_op("RandomUniformLike", 22, [np.zeros(DRAWS, dtype)], seed=0.0)
    assert y.dtype == dtype
    assert 0.99 < y.max() < 1


@pytest.mark.parametrize("opset", [15, 22])
@pytest.mark.parametrize(("dtype", "result"), [(None, np.float32), (TensorProto.BOOL, np.bool_)])
def test_bernoulli_gives_one_with_the_given_probability(opset, dtype, result):
    chances = floats(0, 0.1, 0.5, 0.8, 1)
    [y] = run_op("Bernoulli", opset, [np.tile(chances, (DRAWS, 1))], dtype=dtype, seed=0.0)
    assert y.dtype == result
    assert set(y.flat) == {0, 1}
    assert (abs(y.mean(0) - chances) <= 4 * np.sqrt(chances * (1 - chances) / DRAWS)).all()


def test_multinomial_follows_its_log_probabilities():
    chances = np.array([[0, 0.25, 0.75], [0.9, 0.1, 0]])
    logits = np.log(chances, where=chances > 0, out=np.full((2, 3), -np.inf)) + 1000
    [y] = run_op("Multinomial", 7, [logits], sample_size=DRAWS, seed=0.0)
    assert (y.dtype, y.shape) == (np.int32, (2, DRAWS))
    shares = np.array([np.bincount(row, minlength=3) for row in y]) / DRAWS
    assert (abs(shares - chances) <= 4 * np.sqrt(chances * (1 - chances) / DRAWS)).all()


def test_a_seed_repeats_and_its_absence_does_not():
    def two_runs(seed):
        prepared = session(node_model("RandomNormal", 22, [], shape=[4], seed=seed)[0])
        return {tuple(prepared.run(None, {})[0]) for _ in range(2)}

    assert len(two_runs(None)) == 2
    assert len(two_runs(0.25) | two_runs(0.25) | two_runs(0.5) | two_runs(-0.5)) == 3


@pytest.mark.parametrize("shape", [(), (0, 2)])
@pytest.mark.parametrize("op_type", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_scalars_and_empty_tensors(op_type, shape):
    [y] = run_op(op_type, 22, [sample(shape)])
    assert (y.dtype, y.shape) == (np.float32, shape)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("RandomNormalLike", [ints(1)], {}, "cannot draw values of int64"),
        ("RandomUniform", [], {"shape": [2**40, 2**20]}, "too large for memory"),
        ("Multinomial", [floats([-np.inf, -np.inf])], {}, "must be finite"),
    ],
)
def test_bad_input(op_type, inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 22, inputs, **attributes)


@pytest.mark.parametrize(
    "draw",
    [
        "RandomNormal<shape = [64], seed = 1.0>()",
        "RandomUniformLike<seed = 1.0>(p)",
        "Bernoulli<seed = 1.0>(p)",
        "Multinomial<sample_size = 9, seed = 1.0>(p)",
        'Dropout<seed = 1>(p, "", go)',
    ],
)
def test_a_seeded_stream_goes_on_through_a_loop_and_restarts_with_each_run(draw):
    body = f"b (int64 i, bool go) => (go, y) {{ y = {draw} }}"
    prepared = session(text_model(f'g (n, p) => (ys) {{ ys = Loop(n, "") <body = {body}> }}'))
    feeds = {"n": 3, "p": np.full((1, 64), 0.5, np.float32)}
    [first], [second] = prepared.run(None, feeds), prepared.run(None, feeds)
    assert len({trip.tobytes() for trip in first}) == 3
    np.testing.assert_array_equal(first, second)
