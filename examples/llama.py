"""Build SmolLM2-135M-Instruct twice, with a key-value cache, and measure what 4-bit weights cost.

One model has standard operators. The other has onnxruntime's GroupQueryAttention and MatMulNBits.
It downloads 270 MB. `python llama.py 4` builds only the first four layers, which talk nonsense.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import modelkit as mk
from modelkit import op

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS, KEY_HEADS, HEAD_WIDTH, EPSILON, ROPE_BASE, LONGEST = 9, 3, 64, 1e-5, 100_000, 2048
END_OF_TURN, BLOCK = 2, 32
MICROSOFT = "com.microsoft"

Feeds = dict[str, NDArray[np.number]]


class Llama:
    """From standard operators."""

    def __init__(self, weights: dict[str, NDArray[np.float32]]) -> None:
        self.weights = weights
        angles = np.outer(np.arange(LONGEST), ROPE_BASE ** (-np.arange(0, 1, 2 / HEAD_WIDTH)))
        self.rotations = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def build(self, layers: int) -> mk.Model:
        """Token ids and the cache give the next token's logits and the longer cache."""
        g = mk.Graph("llama", opset=23)
        ids = g.input("ids", mk.int64[1, "S"])
        vocabulary = g.initializer("vocabulary", self.weights["embed_tokens"])
        x = vocabulary.Gather(ids)
        caches: dict[str, mk.Value] = {}
        for index in range(layers):
            layer, names = f"layers.{index}", (f"keys{index}", f"values{index}")
            past = [g.input(f"past_{n}", mk.float32[1, KEY_HEADS, "P", HEAD_WIDTH]) for n in names]
            with g.scope(layer):
                h = self.norm(x, f"{layer}.input_layernorm")
                q, k, v = (self.dense(h, f"{layer}.self_attn.{part}_proj") for part in "qkv")
                context, *present = self.attend(q, k, v, *past)
                x = x + self.dense(context, f"{layer}.self_attn.o_proj")
                h = self.norm(x, f"{layer}.post_attention_layernorm")
                gate, up = (self.dense(h, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
                x = x + self.dense(gate * gate.Sigmoid() * up, f"{layer}.mlp.down_proj")
            x = x.named(f"layer{index}")
            caches.update(zip(names, present, strict=True))
        g.output("logits", op.Gemm(self.norm(x[:, -1], "norm"), vocabulary, transB=1))
        for name, cache in caches.items():
            g.output(name, cache)
        return g.build()

    def norm(self, x: mk.Value, name: str) -> mk.Value:
        return x.RMSNormalization(self.weights[name], epsilon=EPSILON)

    def dense(self, x: mk.Value, name: str) -> mk.Value:
        return x @ self.weights[name].T

    def attend(
        self, q: mk.Value, k: mk.Value, v: mk.Value, keys: mk.Value, values: mk.Value
    ) -> tuple[mk.Value, ...]:
        start = keys.shape[2]
        positions = op.Range(start, start + q.shape[1], 1)[None]
        q = q.RotaryEmbedding(*self.rotations, positions, num_heads=HEADS)
        k = k.RotaryEmbedding(*self.rotations, positions, num_heads=KEY_HEADS)
        return q.Attention(
            k,
            v,
            None,
            keys,
            values,
            is_causal=1,
            q_num_heads=HEADS,
            kv_num_heads=KEY_HEADS,
            outputs=3,
        )


class FourBitLlama(Llama):
    """From onnxruntime's own operators. `op.custom` knows their types."""

    def norm(self, x: mk.Value, name: str) -> mk.Value:
        scale = self.weights[name]
        y: mk.Value = op.custom("SimplifiedLayerNormalization", x, scale, epsilon=EPSILON)
        return y

    def dense(self, x: mk.Value, name: str) -> mk.Value:
        """Each block of weights has a scale, which makes its largest -8 in a range of -8 to 7."""
        rows, depth = self.weights[name].shape
        blocks = self.weights[name].reshape(rows, -1, BLOCK)
        scales = np.take_along_axis(blocks, abs(blocks).argmax(2, keepdims=True), 2) / -8
        codes = np.rint(blocks / scales + 8).clip(0, 15).astype(np.uint8)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        sizes = {"K": depth, "N": rows, "bits": 4, "block_size": BLOCK}
        y: mk.Value = op.custom("MatMulNBits", x, packed, scales[..., 0], domain=MICROSOFT, **sizes)
        return y

    def attend(
        self, q: mk.Value, k: mk.Value, v: mk.Value, keys: mk.Value, values: mk.Value
    ) -> tuple[mk.Value, ...]:
        total = op.Cast(keys.shape[2] + q.shape[1], to=mk.int32)
        results: tuple[mk.Value, ...] = op.custom(
            "GroupQueryAttention",
            *(q, k, v, keys, values, total[None] - 1, total, *self.rotations),
            domain=MICROSOFT,
            num_heads=HEADS,
            kv_num_heads=KEY_HEADS,
            do_rotary=1,
            outputs=3,
        )
        return results


def decode(model: mk.Model, prompt: list[int], most: int = 7) -> tuple[list[int], list[Feeds]]:
    """The likeliest tokens after a prompt, one by one, and the feeds of each step."""
    session, names = mk.Session(model), list(model.inputs)
    empty = np.zeros((1, KEY_HEADS, 0, HEAD_WIDTH), np.float32)
    ids, caches = prompt, [empty] * (len(names) - 1)
    tokens: list[int] = []
    steps: list[Feeds] = []
    while len(tokens) < most and ids != [END_OF_TURN]:
        steps.append(dict(zip(names, [np.array([ids]), *caches], strict=True)))
        logits, *caches = session.run(None, steps[-1])
        ids = [int(logits.argmax())]
        tokens += ids
    return tokens, steps


if __name__ == "__main__":
    layers = int(sys.argv[1]) if sys.argv[1:] else 30
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): array.astype(np.float32)
        for name, array in stored.items()
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"

    models = {"float": Llama(weights).build(layers), "4 bits": FourBitLlama(weights).build(layers)}
    steps: list[Feeds] = []
    for label, model in models.items():
        tokens, steps = decode(model, tokenizer.encode(question).ids)
        # The prompt, and a step with a cache. Rounding builds up over 30 layers, to about 3e-5.
        agrees = mk.verify(model, inputs=steps[:2], atol=2e-4).passed
        print(f"{label:7}{tokenizer.decode(tokens)!r}, as in onnxruntime: {agrees}")

    try:
        report = mk.verify(models["4 bits"], against=models["float"], inputs=steps[:1])
    except mk.VerificationError as error:  # Four bits cost more than the tolerance allows.
        report = error.report
    rows = {row.name: row for row in report.profile}
    for name in [*(f"layer{index}" for index in range(0, layers, 6)), "logits"]:
        print(f"{name:8}{rows[name].error:4.0%} from float")

# Output:
# float  'The capital of France is Paris.', as in onnxruntime: True
# 4 bits 'The capital of France is Paris.', as in onnxruntime: True
# layer0   10% from float
# layer6    7% from float
# layer12   7% from float
# layer18   7% from float
# layer24   7% from float
# logits   35% from float
