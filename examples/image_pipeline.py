"""Put resizing and normalising before an image network, and Softmax and TopK after it.

The network is the opset-9 SqueezeNet that comes with onnx. Its weights are placeholders, so its
classes mean nothing. Give the path of a trained network of the same shape to use that.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import modelkit as mk

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"

network = mk.load(sys.argv[1] if len(sys.argv) > 1 else SQUEEZENET)
for softmax in mk.Graph.from_model(network).nodes("Softmax"):  # Stop at the logits.
    network = network.extract(list(network.inputs), [softmax.inputs[0].name])

g = mk.Graph("classify_photo")
photo = g.input("photo", mk.uint8["H", "W", 3])
pixels = (photo.astype(mk.float32) / 255 - MEAN) / STD
batch = pixels.transpose(2, 0, 1)[None].Resize(sizes=[1, 3, 224, 224], mode="linear", antialias=1)
scores, classes = mk.inline(network, batch).ravel().Softmax().TopK(k=3)
model = g.output("scores", scores).output("classes", classes).build()
print(repr(model))

results = model.run({"photo": np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)})
assert (np.diff(results["scores"]) <= 0).all()
print(len(results["classes"]), "classes, best first")

# Output:
# <Model 'classify_photo' ('photo': uint8[H,W,3]) => ('scores': float[3], 'classes': int64[3])>
# 3 classes, best first
