"""Build a small classifier, print it as text, parse that back, and run it."""

import numpy as np

import modelkit as mk

weights = np.array([[0.5, -1.0], [2.0, 0.25], [-0.5, 1.5]], np.float32)
bias = np.array([0.1, -0.1], np.float32)

g = mk.Graph("classifier")
x = g.input("x", mk.float32["N", 3])
hidden = (x @ g.initializer("weights", weights) + g.initializer("bias", bias)).Relu()
g.output("probs", hidden.Softmax(axis=-1))
model = g.build()
text = model.to_text()
print(text)

batch = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
probs = mk.parse(text).run({"x": batch})["probs"]

scores = np.exp(np.maximum(batch @ weights + bias, 0))
np.testing.assert_allclose(probs, scores / scores.sum(axis=-1, keepdims=True), rtol=1e-5)
print("The parsed model agrees with NumPy.")

# Output:
# <ir_version: 10, opset_import: ["" : 21], producer_name: "modelkit">
# classifier (float[N,3] x) => (float[N,2] probs) <
#   float[3,2] weights = {0.5, -1.0, 2.0, 0.25, -0.5, 1.5},
#   float[2] bias = {0.1, -0.1}
# > {
#   MatMul_0 = MatMul(x, weights)
#   Add_0 = Add(MatMul_0, bias)
#   Relu_0 = Relu(Add_0)
#   probs = Softmax(Relu_0) <axis = -1>
# }
#
# The parsed model agrees with NumPy.
