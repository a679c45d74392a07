"""Edit the published MiniLM: change a weight and an attribute, and append pooling.

It downloads 90 MB.
"""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import modelkit as mk

GAIN = "encoder.layer.5.output.LayerNorm.weight"
BIAS = "encoder.layer.5.output.LayerNorm.bias"


def edit(model: mk.Model) -> mk.Model:
    g = mk.Graph.from_model(model)

    # A weight: double the gain of the last normalization.
    g.replace(GAIN, np.asarray(g.value(GAIN)) * 2)

    # An attribute: make that normalization take its variance over the tokens too.
    g.nodes("ReduceMean")[-1].attributes["axes"] = [1, 2]

    # New nodes: the mean over the tokens that are not padding, at length 1.
    hidden = g.value("last_hidden_state")
    mask = g.value("attention_mask").astype(np.float32)[..., None]
    mean = (hidden * mask).sum(axis=1) / mask.sum(axis=1)
    g.drop_output(hidden).output("embedding", mean.LpNormalization(axis=1))
    return g.build()


def by_hand(model: mk.Model, feeds: dict[str, np.ndarray]) -> np.ndarray:
    """Run the original up to its last normalization, and do the rest in NumPy."""
    start = mk.Graph.from_model(model).nodes("ReduceMean")[-2].inputs[0].name
    x = model.run(feeds, start)[start]
    centred = x - x.mean(axis=2, keepdims=True)
    variance = (centred**2).mean(axis=(1, 2), keepdims=True)
    hidden = centred / np.sqrt(variance + 1e-12) * 2 * model.weights[GAIN] + model.weights[BIAS]
    mean = np.array(
        [h[m == 1].mean(axis=0) for h, m in zip(hidden, feeds["attention_mask"], strict=True)]
    )
    return np.asarray(mean / np.linalg.norm(mean, axis=1, keepdims=True))


if __name__ == "__main__":
    original = mk.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    edited = edit(original)
    print("embedding:", edited.outputs["embedding"])

    ids = np.array([[101, 1996, 4937, 25126, 1012, 102], [101, 7592, 102, 0, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    expected = by_hand(original, feeds)
    for session in (mk.Session(edited), onnxruntime.InferenceSession(edited.to_bytes())):
        embedding = np.asarray(session.run(None, feeds)[0])
        np.testing.assert_allclose(embedding, expected, rtol=0, atol=1e-5)
    print("Both modelkit and onnxruntime are within 1e-5 of the same steps in NumPy.")

# Output:
# embedding: float[batch_size,384]
# Both modelkit and onnxruntime are within 1e-5 of the same steps in NumPy.
