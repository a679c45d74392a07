"""Build the all-MiniLM-L6-v2 sentence encoder from its published weights. Downloads 180 MB."""

import math

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import modelkit as mk

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH = 6, 12, 384


def build(weights: dict[str, np.ndarray]) -> mk.Model:
    g = mk.Graph("minilm")
    ids = g.input("input_ids", mk.int64["B", "S"])
    mask = g.input("attention_mask", mk.int64["B", "S"])
    segments = g.input("token_type_ids", mk.int64["B", "S"])
    B, S = ids.shape

    def dense(x: mk.Value, name: str) -> mk.Value:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: mk.Value, name: str) -> mk.Value:
        scale, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return x.LayerNormalization(scale, bias, epsilon=1e-12)

    def table(name: str) -> mk.Value:
        return g.initializer(name, weights[f"embeddings.{name}_embeddings.weight"])

    def attention(x: mk.Value, name: str) -> mk.Value:
        q, k, v = (
            dense(x, f"{name}.{part}").reshape(B, S, HEADS, WIDTH // HEADS).transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        scores = q @ k.mT / math.sqrt(WIDTH // HEADS) + padding
        return (scores.Softmax() @ v).transpose(0, 2, 1, 3).reshape(B, S, WIDTH)

    padding = np.where(mask == 0, -1e30, 0.0)[:, None, None, :]
    with g.scope("embeddings"):
        x = table("word")[ids] + table("token_type")[segments] + table("position")[:S]
        x = norm(x, "embeddings")
    for index in range(LAYERS):
        layer = f"encoder.layer.{index}"
        with g.scope(f"layer{index}"):
            context = attention(x, f"{layer}.attention.self")
            x = x + dense(context, f"{layer}.attention.output.dense")
            x = norm(x, f"{layer}.attention.output")
            hidden = dense(x, f"{layer}.intermediate.dense").Gelu()
            x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
    return g.output("last_hidden_state", x).build()


if __name__ == "__main__":
    model = build(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    print("last_hidden_state:", model.outputs["last_hidden_state"])

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    batch = tokenizer.encode_batch(["ONNX models can be a joy to write.", "The cat sleeps."])
    ids, mask = np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    expected = np.asarray(onnxruntime.InferenceSession(published).run(None, feeds)[0])
    for session in (
        mk.Session(model),
        onnxruntime.InferenceSession(model.proto.SerializeToString()),
    ):
        states = np.asarray(session.run(None, feeds)[0])
        np.testing.assert_allclose(states, expected, rtol=0, atol=1e-4)
    print("Both modelkit and onnxruntime are within 1e-4 of the published export.")

# Output:
# last_hidden_state: float[B,S,384]
# Both modelkit and onnxruntime are within 1e-4 of the published export.
