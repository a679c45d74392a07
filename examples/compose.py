"""Add pooling and normalisation to the published MiniLM, which is at opset 11. Downloads 90 MB."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import modelkit as mk

published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

g = mk.Graph("sentence_encoder", opset=21)
ids = g.input("input_ids", mk.int64["B", "S"])
mask = g.input("attention_mask", mk.int64["B", "S"])
hidden = mk.inline(published, ids, mask, np.zeros_like(ids))
counted = mask.astype(mk.float32)[..., None]
pooled = (hidden * counted).sum(axis=1) / counted.sum(axis=1)
model = g.output("embedding", pooled.LpNormalization(axis=-1)).build()
print("embedding:", model.outputs["embedding"], "at opset", model.opsets[""])

sentences = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]
tokenizer = Tokenizer.from_file(
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
).compile()
batch = tokenizer.encode_batch(sentences)
feeds = {
    "input_ids": np.array([encoded.ids for encoded in batch]),
    "attention_mask": np.array([encoded.attention_mask for encoded in batch]),
}
embeddings = np.asarray(onnxruntime.InferenceSession(model.to_bytes()).run(None, feeds)[0])
for sentence, similarity in zip(sentences, embeddings @ embeddings[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")

# The published model alone, with the pooling done in NumPy, gives the same embeddings.
segments = {"token_type_ids": np.zeros_like(feeds["input_ids"])}
states = np.asarray(onnxruntime.InferenceSession(published).run(None, feeds | segments)[0])
sums = (states * feeds["attention_mask"][..., None]).sum(axis=1)
np.testing.assert_allclose(
    embeddings, sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-5
)

# Output:
# embedding: float[B,384] at opset 21
#  1.00  A cat sleeps on the sofa.
#  0.76  A kitten naps on the couch.
#  0.00  Interest rates rose.
