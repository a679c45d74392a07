"""Small models to verify, and a way to get at the report of a failure."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit.ort.process import PeerError
from modelkit.verification.peers import Loaded

SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"

CHAIN = """
chain (float[N,3] x) => (float[N,3] y) <float[3] w = {1, 2, 3}> {
  a = Mul(x, w)
  b = Erf(a)
  c = LeakyRelu<alpha = 0.1>(b)
  y = Add(c, x)
}
"""

LOOP = """
looped (float[N,3] x) => (float[N,3] y) <int64 trips = {4}> {
  last = Loop(trips, "", x) <
    body = step (int64 i, bool go, float[N,3] s) => (bool on, float[N,3] next) {
      on = Identity(go)
      bent = Erf(s)
      next = Add(bent, x)
    }
  >
  y = Neg(last)
}
"""

FUNCTION = """
<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
called (float[N,3] x) => (float[N,3] y) {
  first = my.Act(x)
  y = my.Act(first)
}
<domain: "my", opset_import: ["" : 21]>
Act (v) => (out) {
  bent = Erf(v)
  out = Add(bent, v)
}
"""

ENDLESS = """
endless (float x) => (float y) <bool yes = {1}> {
  y = Loop("", yes, x) <
    body = step (int64 i, bool go, float s) => (bool on, float next) {
      on = Identity(go)
      next = Neg(s)
    }
  >
}
"""


def failure(model, *args, **kwargs):
    with pytest.raises(mk.VerificationError) as caught:
        mk.verify(mk.parse(model) if isinstance(model, str) else model, *args, **kwargs)
    report = caught.value.report
    assert not report.passed
    assert str(report) == str(caught.value)
    return report


def layers(change=lambda position, weights: weights):
    """Five dense layers, each of whose weights may be changed."""
    random, g = np.random.default_rng(0), mk.Graph("layers")
    value, names = g.input("x", mk.float32["N", 8]), {}
    for at in range(5):
        weights = random.standard_normal((8, 8), np.float32) / 3
        product = value.MatMul(change(at, weights).astype(np.float32))
        value = product.Tanh()
        names |= {product.name: f"product{at}", value.name: f"bent{at}"}
    g.output("y", value.Neg())
    return g.build().rename(names)


def load_error(model):
    """Why onnxruntime cannot load a model, or None if it can."""
    try:
        Loaded(model)
    except PeerError as error:
        return str(error)
    return None
