import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import modelkit as mk
from tests.support.building import run_both
from tests.support.numpy_face import assert_like_numpy

RANDOM = np.random.default_rng(0)
A, B = RANDOM.normal(size=(2, 3, 8))
BINARY = {"boxcox", "boxcox1p", "kl_div", "rel_entr", "xlog1py", "xlogy"}
STYLES = ["fixed", "named by axis"]


def in_parts(function):
    def parts(*args):
        results = function(*args)
        return [p for z in results for p in ((z.real, z.imag) if z.dtype.kind == "c" else (z,))]

    return parts


def log_mel(audio, filters):
    """Whisper's front end."""
    frames = sliding_window_view(np.pad(audio, 200, mode="reflect"), 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])[:-1]) ** 2
    logs = np.log10(np.clip(filters @ power.T, 1e-10, None))
    return ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)


def test_a_log_mel_front_end_takes_any_length():
    filters = RANDOM.random((80, 201), np.float32)
    model = mk.trace(lambda audio: log_mel(audio, filters), mk.float32["T"], promote=True)
    for length in (160, 1001, 16000):
        audio = RANDOM.normal(size=length).astype(np.float32)
        np.testing.assert_allclose(run_both(model, audio=audio), log_mel(audio, filters), atol=1e-6)


def test_windows_that_are_skipped_are_never_gathered():
    model = mk.trace(lambda x: sliding_window_view(x, 400)[::160], mk.float32["T"])
    largest = []
    mk.Session(model).run(
        None,
        {"x": np.ones(4000, np.float32)},
        watch=lambda event: largest.extend(np.size(output) for output in event.outputs),
    )
    assert max(largest) == 23 * 400


@pytest.mark.parametrize("style", STYLES)
def test_windows(style):
    def function(x):
        view = sliding_window_view(x, 3, axis=1)
        yield from (view, view[:, ::2], view[1, 1:, None, ::-1], view[:, [0, 2]], view[..., 0])
        yield sliding_window_view(x, (2, 3))[:, ::2][1:]
        yield sliding_window_view(x, (2, 3), (1, 1))[:, 1:]

    assert_like_numpy(lambda x: list(function(x)), A, style=style)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("n", "m", "dtype"), [(7, 4, "f4"), (4, 7, "f8"), (3, 6, "i1"), (1, 1, "?")]
)
def test_convolution(n, m, dtype, style):
    def function(a, v):
        modes = ("full", "same", "valid")
        return [f(a, v, mode) for f in (np.convolve, np.correlate) for mode in modes]

    a, v = (RANDOM.integers(-3, 4, size).astype(dtype) for size in (n, m))
    assert_like_numpy(function, a, v, style=style)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolution_with_weights_that_are_not_finite(dtype):
    x, weights = np.array([1, 2, 3], dtype), np.array([1, 2, np.inf, np.nan], dtype)
    assert_like_numpy(lambda x, w: (np.convolve(x, w), np.correlate(w, w, "full")), x, weights)


@pytest.mark.parametrize("style", STYLES)
def test_complex_arithmetic(style):
    @in_parts
    def function(a, b):
        z, w = a + 1j * b, b[0] * (2 - 1j) + 3
        yield from (z * w, z / w, 1 / z, a - z, -z.conj(), z**3, z**-2, z**0.5, a * z, z @ w)
        yield from (abs(z), np.angle(z), np.angle(a), np.exp(z), np.log(z), np.sqrt(z), z == w)
        yield from (z[1:, ::2].T, z.sum(0), z.mean(), np.where(a > 0, z, b), np.vecdot(z, w))
        yield from (np.concatenate([z, a]), z * np.exp(1j * np.arange(8)), np.zeros_like(z))
        z = z.copy()
        z[0], z[1, :2] = w, 5
        z *= 2
        yield from (z, a.astype(complex), np.roll(z, 1, 1), z.astype(np.complex64))

    assert_like_numpy(function, A, B, style=style)


@pytest.mark.parametrize("style", STYLES)
def test_complex_systems(style):
    def function(a, b, c):
        z = a + 1j * b
        return np.linalg.inv(z), np.linalg.solve(z, c), np.linalg.solve(a, z[0, 0] * 2)

    shapes = (2, 3, 3), (2, 3, 3), (3, 2)
    assert_like_numpy(in_parts(function), *map(RANDOM.standard_normal, shapes), style=style)


def test_complex_infinities():
    def function(a, b):
        z = a.astype(complex)
        z.imag[...] = b
        return z * 2.0, z / z[::-1], 1 / z, np.exp(z), np.sqrt(z), np.sign(z), np.log(z)

    parts = np.meshgrid(*[[np.inf, -np.inf, 1, 0, np.nan]] * 2)
    assert_like_numpy(in_parts(function), *map(np.ravel, parts))


def test_complex_values_pass_through_bodies_and_outputs_as_parts():
    def function(x):
        z = mk.cond(x[0] > 0, lambda: np.fft.fft(x), lambda: x * 1j)
        return mk.loop(lambda i, z: (z * 1j, None), z, trips=3)[0]

    results = mk.trace(function, mk.float64["N"]).run({"x": abs(A[0])})
    np.testing.assert_allclose(results["real"] + 1j * results["imag"], np.fft.fft(abs(A[0])) * -1j)


def test_complex_values_in_a_script():
    @mk.script
    def function(x):
        z = np.fft.fft(x)
        z *= 2
        if x[0] > 0:
            z = z * 1j
            z[0] = 1
        for i in range(x.shape[0]):
            z += i
            z = z + 1j
        return z.real + 2 * z.imag

    model = mk.trace(function, mk.float64["N"])
    for x in (abs(A[0]), -abs(A[1, :3])):
        np.testing.assert_allclose(run_both(model, x=x), function(x))


def test_single_precision_keeps_its_digits_at_any_length():
    x = RANDOM.normal(size=5000).astype(np.float32)
    model = mk.trace(lambda x: np.fft.irfft(np.fft.rfft(x), x.shape[0]), mk.float32["N"])
    np.testing.assert_allclose(run_both(model, x=x), x, atol=1e-6)


@pytest.mark.parametrize(("opset", "style"), [(13, STYLES[1]), (17, STYLES[0]), (21, STYLES[1])])
def test_transforms(opset, style):
    @in_parts
    def function(a, b):
        z, fft = a + 1j * b, np.fft
        yield from (fft.fft(a), fft.ifft(z, 5, 0), fft.rfft(a[0], 11, norm="ortho"), fft.fft2(z))
        yield from (fft.irfft(z), fft.irfft(z, 5, norm="forward"), fft.hfft(z, 19), fft.ihfft(a))
        yield from (fft.irfftn(fft.rfftn(a[None]), (1, 3, 8), (0, 1, 2)), fft.fftshift(z))

    assert_like_numpy(function, A, B, opset=opset, style=style)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", mk.xp.special.__all__)
def test_scipys_ufuncs(name, dtype):
    ufunc = getattr(special, name)
    sizes = [1e-8, 0.01, 0.3, 0.499, 0.5, 0.6, 1, 2.5, 5.5]
    points = np.array([0, *sizes, *np.negative(sizes), np.nan], dtype)
    inputs = [points[:, None], points]
    if name not in BINARY:
        inputs = [np.append(points, np.array([np.inf, -np.inf, -30], dtype))]
    assert_like_numpy(ufunc, *inputs)


def test_normal_tails_keep_their_digits():
    x = np.linspace(-35, 8, 200)
    for function in (special.ndtr, special.log_ndtr, special.erfc):
        model = mk.trace(lambda x, function=function: function(x), x)
        np.testing.assert_allclose(run_both(model, x=x), function(x), rtol=1e-12)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: np.zeros_like(x, dtype=np.complex64),
        lambda x: np.full_like(x, 1, np.complex64),
        lambda x: np.ones(2, np.complex64, like=x),
    ],
)
def test_a_complex_fill_has_two_parts(fill):
    assert mk.trace(fill, mk.float32[2]).outputs == {"real": mk.float32[2], "imag": mk.float32[2]}
