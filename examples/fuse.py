"""Fuse the Gelu and LayerNormalization of the published MiniLM, with two rules. Downloads 90 MB."""

from huggingface_hub import hf_hub_download

import modelkit as mk


def spelt_out(x: mk.Value, scale: mk.Value, bias: mk.Value, *, epsilon: float) -> mk.Value:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True)
    return centred / (variance + epsilon).Sqrt() * scale + bias


def one_node(x: mk.Value, scale: mk.Value, bias: mk.Value, *, epsilon: float) -> mk.Value:
    return x.LayerNormalization(scale, bias, epsilon=epsilon)


def has_vectors(x: mk.Value, scale: mk.Value, bias: mk.Value, *, epsilon: float) -> bool:
    return scale.ndim == bias.ndim == 1


gelu = mk.Rule(lambda x: x * 0.5 * (1 + (x / 2**0.5).Erf()), lambda x: x.Gelu())
normalization = mk.Rule(spelt_out, one_node, where=has_vectors)

published = mk.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
plain = mk.simplify(published.with_opset(20))  # Gelu needs opset 20.
counts: dict[mk.Rule, int] = {}
fused = mk.rewrite(plain, [gelu, normalization], counts=counts)

before, after = (len(model.proto.graph.node) for model in (plain, fused))
found = f"{counts[gelu]} of Gelu and {counts[normalization]} of LayerNormalization"
print(f"{before} nodes become {after}: {found}.")
mk.verify(fused, published, on="onnxruntime")
print("They agree on onnxruntime.")

# Output:
# 320 nodes become 192: 6 of Gelu and 13 of LayerNormalization.
# They agree on onnxruntime.
