"""The models that the engine is timed on. Each function gives a path or a proto, and feeds."""

from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

LOOP = """
<ir_version: 10, opset_import: ["" : 21]>
loop (int64 trips, float[16] x, float[16] a, float[16,16] w) => (float[16] y) {
  y = Loop(trips, "", x) <body = body (int64 i, bool go, float[16] s) => (bool go, float[16] t) {
    scaled = Mul(s, a)
    shifted = Add(scaled, x)
    squashed = Tanh(shifted)
    t = Sub(squashed, a)
  }>
}
"""


def _light(name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    return str(path), {"gpu_0/data_0": image}


def _minilm(filename):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{filename}.onnx"), feeds


def resnet():
    return _light("resnet50")


def shufflenet():
    return _light("shufflenet")


def minilm():
    return _minilm("model")


def minilm_int8():
    return _minilm("model_quantized")


def piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    feeds = {
        "input": np.random.default_rng(0).integers(1, 100, (1, 40)),
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    return hf_hub_download("rhasspy/piper-voices", voice), feeds


def loop(first="Mul(s, a)"):
    x = np.linspace(0, 1, 16, dtype=np.float32)
    feeds = {"trips": np.array(10_000), "x": x, "a": x / 2, "w": np.diag(x)}
    return onnx.parser.parse_model(LOOP.replace("Mul(s, a)", first)), feeds
