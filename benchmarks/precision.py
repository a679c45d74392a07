"""The time of `with_precision`, beside one run of the engine, and what it makes of MiniLM."""

import numpy as np

import modelkit as mk
from benchmarks import models
from benchmarks.timing import row, seconds
from modelkit.verification.compare import relative_error


def main():
    model = mk.load(models.minilm()[0])
    mask = (np.arange(128) < 90).astype(np.int64)[None]
    ids = np.random.default_rng(0).integers(1000, 20_000, mask.shape) * mask
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    for label, inputs in (("no inputs", None), ("128 tokens, 38 of them padding", feeds)):

        def convert(inputs=inputs):
            return mk.with_precision(model, mk.float16, inputs=inputs)

        half = convert()
        size = len(half.to_bytes()) / len(model.to_bytes())
        error = relative_error(*([*each.run(feeds).values()] for each in (half, model)))
        times = seconds(convert, lambda: model.run(feeds), rounds=3)
        row(f"MiniLM with {label}: {size:.1%} of its size, an error of {error:.2%}", *times, 60)
