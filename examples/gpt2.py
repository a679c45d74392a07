"""Build distilgpt2 as one model that decodes greedily, with a key-value cache. Downloads 350 MB.

The same Python runs on arrays, where it can be stepped through in a debugger, and is traced.
"""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import modelkit as mk
from modelkit import op

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH, END_OF_TEXT = 6, 12, 64, 50256

Tensor = mk.Value | NDArray[np.number]
Cache = tuple[Tensor, Tensor]


class Gpt2:
    def __init__(self, weights: dict[str, NDArray[np.float32]]) -> None:
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}

    def __call__(self, prompt: Tensor, max_tokens: Tensor) -> dict[str, Tensor]:
        empty = np.zeros((HEADS, 0, HEAD_WIDTH), np.float32)
        ids = prompt
        caches: tuple[Cache, ...] = tuple((empty, empty) for _ in range(LAYERS))
        tokens = []
        for _ in range(int(max_tokens)):
            logits, caches = self.forward(ids, caches)
            token = logits.argmax()
            tokens.append(token)
            if token == END_OF_TEXT:
                break
            ids = token.reshape(1)
        return {"tokens": np.stack(tokens)}

    def forward(self, ids: Tensor, caches: tuple[Cache, ...]) -> tuple[Tensor, tuple[Cache, ...]]:
        """The logits of the token after `ids`, and the caches with `ids` added."""
        past = caches[0][0].shape[1]
        seen = op.Range(0, past + ids.shape[0], 1)
        positions = seen[past:]
        is_future = seen > positions[:, None]

        vocabulary = self.weights["wte.weight"]
        x = op.Gather(vocabulary, ids) + op.Gather(self.weights["wpe.weight"], positions)
        grown = []
        for index, cache in enumerate(caches):
            layer = f"h.{index}"
            context, cache = self.attend(self.norm(x, f"{layer}.ln_1"), cache, is_future, layer)
            x = x + self.dense(context, f"{layer}.attn.c_proj")
            hidden = self.dense(self.norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            x = x + self.dense(op.Gelu(hidden, approximate="tanh"), f"{layer}.mlp.c_proj")
            grown.append(cache)
        return vocabulary @ self.norm(x[-1], "ln_f"), tuple(grown)

    def attend(
        self, x: Tensor, cache: Cache, is_future: Tensor, layer: str
    ) -> tuple[Tensor, Cache]:
        projected = self.dense(x, f"{layer}.attn.c_attn").reshape(-1, 3, HEADS, HEAD_WIDTH)
        query, key, value = projected.transpose(1, 2, 0, 3)
        keys = np.concatenate([cache[0], key], axis=1)
        values = np.concatenate([cache[1], value], axis=1)
        scores = np.where(is_future, -np.inf, query @ keys.mT / HEAD_WIDTH**0.5)
        context = op.Softmax(scores) @ values
        return context.transpose(1, 0, 2).reshape(-1, HEADS * HEAD_WIDTH), (keys, values)

    def dense(self, x: Tensor, name: str) -> Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: Tensor, name: str) -> Tensor:
        return op.LayerNormalization(
            x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        )


if __name__ == "__main__":
    gpt2 = Gpt2(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model = mk.trace(gpt2, mk.int64["S"], mk.int64)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    text = "The best way to learn a language is"
    feeds = {"prompt": np.array(tokenizer.encode(text).ids), "max_tokens": np.array(8)}
    results = {
        "eager": gpt2(**feeds)["tokens"],
        "modelkit": model.run(feeds)["tokens"],
        "onnxruntime": onnxruntime.InferenceSession(model.proto.SerializeToString()).run(
            None, feeds
        )[0],
    }
    for runner, tokens in results.items():
        print(f"{runner:12}{text + tokenizer.decode(tokens.tolist())!r}")

# Output:
# eager       'The best way to learn a language is to learn it from the language itself.'
# modelkit    'The best way to learn a language is to learn it from the language itself.'
# onnxruntime 'The best way to learn a language is to learn it from the language itself.'
