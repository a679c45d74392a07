"""A generated program is refused, or gives a model that agrees with running it."""

import linecache
import random
from collections import Counter

import numpy as np

import modelkit as mk
from tests.support.generated import seeds
from tests.support.scripts import assert_agrees

VECTORS, NUMBERS = ["x", "y", "z"], ["a", "b"]


class Program:
    def __init__(self, seed):
        self.chance, self.loops = random.Random(seed), 0
        others = self.chance.choice([["z = x"], ["z = -x"], ["z = -x"], []])
        start = ["a = 0", "y = x * 2", "b = n + 0", *others]
        lines = [*start, "items = [x + 0]", *self.block(2, False), self.leave()]
        self.text = "def f(x, n):\n" + "".join(f"    {line}\n" for line in lines)

    def fill(self, *templates):
        text, pick = self.chance.choice(templates), self.chance.choice
        for mark, options in (("V", VECTORS), ("S", NUMBERS), ("K", "0123")):
            while mark in text:
                text = text.replace(mark, pick(options), 1)
        return text

    def condition(self):
        def simple():
            return self.fill("V.sum() > K", "S < K", "n > K", "S % 2", "V[0] < V[1]", "K < n <= 4")

        word = self.chance.choice(["", "", "", " and ", " or not "])
        return simple() + word + simple() if word else simple()

    def leave(self):
        return self.fill("return V, S, np.stack(items)")

    def block(self, depth, in_loop):
        lines = [x for _ in range(self.chance.randint(1, 3)) for x in self.step(depth, in_loop)]
        if depth < 2 and self.chance.random() < 0.35:
            lines.append(self.chance.choice([self.leave(), *["break", "continue"] * 2 * in_loop]))
        return lines

    def step(self, depth, in_loop):
        def inner(is_loop):
            return [f"    {line}" for line in self.block(depth - 1, is_loop)]

        kind = self.chance.random() if depth else 1
        if kind < 0.35:
            other = ["else:", *inner(in_loop)] if self.chance.random() < 0.5 else []
            return [f"if {self.condition()}:", *inner(in_loop), *other]
        if kind < 0.65:
            self.loops += 1
            fuel = f"fuel{self.loops}"
            counted = self.fill("S in range(n)", "S in range(K)", "_ in range(n, K, -1)")
            over = self.chance.choice([counted, counted, self.fill("S, v in enumerate(V)")])
            head = [f"for {over}:"]
            if self.chance.random() < 0.35:
                test = f"{fuel} < 3 and ({self.condition()})"
                head = [f"{fuel} = 0", f"while {test}:", f"    {fuel} += 1"]
            other = ["else:", *inner(in_loop)] if self.chance.random() < 0.25 else []
            return [*head, *inner(True), *other]
        templates = ["V = V + V", "V = V - 1", "V = V", "V += 1", "V, V = V, V * 2", "V[0] = K"]
        templates += ["S = S + 1", "S += K", "S = K", "items.append(V + 0)", "items.append(V)"]
        return [self.fill(*templates, f"V = V if {self.condition()} else -V", "V = V[::-1]")]


def compiled(seed):
    text, name, scope = Program(seed).text, f"<program {seed}>", {"np": np}
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), scope)
    return scope["f"], text


def test_generated_programs():
    xs = [np.array(v, np.float32) for v in ([1, 2], [-3, -4, 1], [0, 0])]
    examples = [(x, np.array(n)) for x in xs for n in (0, 2, 5)]
    counts = Counter()
    for seed in seeds(60):
        function, text = compiled(seed)
        try:
            try:
                model = mk.trace(mk.script(function), mk.float32["N"], mk.int64)
            except (mk.BuildError, NameError):
                counts["refused"] += 1
                continue
            assert_agrees(model, function, examples, on_onnxruntime=seed % 10 == 0)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
        counts["agreed"] += 1
    print(counts)
    assert counts["agreed"] > len(seeds(60)) / 3
