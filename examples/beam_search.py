"""Beam search over a table of bigrams, as plain Python that becomes one model."""

import numpy as np
from numpy.typing import NDArray

import modelkit as mk

WORDS = ["the", "dog", "cat", "ran", "sat", "."]
END = WORDS.index(".")
NEXT = np.array(  # The probability of each word after each.
    [
        [0.01, 0.50, 0.45, 0.01, 0.02, 0.01],
        [0.10, 0.10, 0.10, 0.40, 0.20, 0.10],
        [0.05, 0.05, 0.05, 0.05, 0.75, 0.05],
        [0.09, 0.09, 0.09, 0.09, 0.09, 0.55],
        [0.10, 0.10, 0.10, 0.10, 0.10, 0.50],
        [1e-9, 1e-9, 1e-9, 1e-9, 1e-9, 1.00],
    ],
    np.float32,
)
SCORES = np.log(NEXT)

Ints = NDArray[np.int64]


def beam_search(prompt: Ints, width: Ints, max_words: Ints) -> tuple[Ints, np.float32]:
    beams = prompt[None]
    scores = np.zeros(1, np.float32)
    for _ in range(max_words):
        candidates = (scores[:, None] + SCORES[beams[:, -1]]).reshape(-1)
        best = np.argsort(-candidates)[:width]
        scores = candidates[best]
        beams = np.concatenate([beams[best // len(WORDS)], best[:, None] % len(WORDS)], axis=1)
        if beams[0, -1] == END:
            break
    return beams[0], scores[0]


def show(label: str, words: Ints, score: np.float32) -> None:
    text = " ".join(WORDS[word] for word in words)
    print(f"{label:12}{text} (log probability {score:.2f})")


if __name__ == "__main__":
    feeds = {"prompt": np.array([0]), "width": np.array(3), "max_words": np.array(10)}
    model = mk.trace(beam_search, mk.int64["S"], mk.int64, mk.int64)
    show("python", *beam_search(**feeds))
    show("modelkit", *model.run(feeds).values())
    show("greedy", *model.run(feeds | {"width": np.array(1)}).values())

# Output:
# python      the cat sat . (log probability -1.78)
# modelkit    the cat sat . (log probability -1.78)
# greedy      the dog ran . (log probability -2.21)
