"""Unchanged calls into other libraries. SciPy reads SCIPY_ARRAY_API as it loads, so run this alone.

It prints a line for each call that fails to trace, or whose model disagrees on onnxruntime.
"""

import sys
import traceback
import warnings

import array_api_extra as xpx
import numpy as np
import onnxruntime
import sklearn
from einops import array_api as einops
from scipy import fft, integrate, signal, special, stats
from sklearn import decomposition, linear_model, naive_bayes, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils._array_api import move_estimator_to

import modelkit as mk

OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads = 1
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(0.1, 2, (30, 6)), np.arange(30) % 3


def fitted(estimator, method="transform", y=Y):
    estimator.fit(X, y)

    def call(x):
        moved = move_estimator_to(estimator, x.__array_namespace__(), x.device)
        return getattr(estimator if isinstance(x, np.ndarray) else moved, method)(x)

    return call


def free_batch():
    for name in ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "Normalizer", "Binarizer"):
        yield name, fitted(getattr(preprocessing, name)())
    yield "MinMaxScaler, clipping", fitted(preprocessing.MinMaxScaler(clip=True))
    yield "Normalizer, max", fitted(preprocessing.Normalizer("max"))
    yield "PolynomialFeatures", fitted(preprocessing.PolynomialFeatures(2))
    yield "PCA", fitted(decomposition.PCA(3, svd_solver="full"))
    yield "PCA, whitening", fitted(decomposition.PCA(3, svd_solver="full", whiten=True))
    yield "Ridge", fitted(linear_model.Ridge(solver="svd"), "predict")
    classifiers = [linear_model.LogisticRegression, LinearDiscriminantAnalysis]
    for make in (*classifiers, naive_bayes.GaussianNB):
        for method in ("predict", "predict_proba", "predict_log_proba"):
            yield f"{make.__name__}.{method}", fitted(make(), method)
    for make in classifiers:
        for method in ("predict", "predict_proba"):
            yield f"{make.__name__}.{method}, two classes", fitted(make(), method, Y % 2)
    yield "softmax", lambda x: special.softmax(x, axis=1)
    yield "log_softmax", lambda x: special.log_softmax(x, axis=1)
    yield "erf", lambda x: special.erf(x)
    yield "expit", lambda x: special.expit(x)
    yield "xlogy", lambda x: special.xlogy(x, x)
    for axis in (0, 1):
        yield f"trapezoid {axis}", lambda x, axis=axis: integrate.trapezoid(x, dx=0.5, axis=axis)
    yield "trapezoid over points", lambda x: integrate.trapezoid(x, x * x)
    yield "cumulative_trapezoid", lambda x: integrate.cumulative_trapezoid(x, initial=0)
    yield "cumulative_trapezoid 0", lambda x: integrate.cumulative_trapezoid(x, axis=0)
    yield "rearrange", lambda x: einops.rearrange(x, "n (a b) -> b (n a)", a=2)
    yield "reduce", lambda x: einops.reduce(x, "n (a b) -> n a", "max", a=2)
    yield "repeat", lambda x: einops.repeat(x, "n c -> (n r) c", r=2)
    yield "pack", lambda x: einops.pack([x, x[:, 0]], "n *")[0]
    yield "rfft", lambda x: abs(fft.rfft(x))


def fixed_batch():
    yield "zscore", lambda x: stats.zscore(x)
    yield "skew", lambda x: stats.skew(x)
    yield "kurtosis", lambda x: stats.kurtosis(x)
    yield "entropy", lambda x: stats.entropy(x)
    yield "relative entropy", lambda x: stats.entropy(x, x * x, axis=1)
    yield "logsumexp", lambda x: special.logsumexp(x, axis=1)
    yield "fftconvolve", lambda x: signal.fftconvolve(x, x[:2, :3])
    yield "fftconvolve, same", lambda x: signal.fftconvolve(x[0], x[1, :3], mode="same")
    yield "cov", lambda x: xpx.cov(x)
    yield "pad", lambda x: xpx.pad(x, 1)
    yield "sinc", lambda x: xpx.sinc(x)
    yield "at", lambda x: xpx.at(x, x > 1).set(0, copy=True)


def check(function, dtype, batch):
    type = getattr(mk, dtype)[batch, 6]
    assume = {"N": (1, None)} if batch == "N" else {}
    model = mk.trace(lambda x: function(x), type, promote=True, assume=assume)
    session = onnxruntime.InferenceSession(model.to_bytes(), OPTIONS)
    for rows in (1, 9) if batch == "N" else (batch,):
        x = RANDOM.uniform(0.1, 2, (rows, 6)).astype(dtype)
        tolerance = 1e-9 if dtype == "float64" else 1e-4
        [result] = session.run(None, {"x": x})
        np.testing.assert_allclose(result, function(x.copy()), tolerance, tolerance)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    sklearn.set_config(array_api_dispatch=True, assume_finite=True)
    cases = [(*case, "N") for case in free_batch()] + [(*case, 5) for case in fixed_batch()]
    for name, function, batch in cases:
        for dtype in ("float64", "float32"):
            try:
                check(function, dtype, batch)
            except Exception:
                print(f"{name} in {dtype}: {traceback.format_exc(-4)}")
                break
    print(f"{len(cases)} calls", file=sys.stderr)
