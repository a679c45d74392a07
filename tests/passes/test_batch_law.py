"""`with_batch` refuses, or its result gives for any samples what the original gives for them."""

import warnings
from collections import Counter
from itertools import count
from random import Random

import numpy as np

import modelkit as mk
from modelkit.verification.compare import relative_error
from tests.support.generated import seeds


class Case:
    """A model of a few steps, each from one value [n, rows, columns] to the next."""

    def __init__(self, seed):
        self.chance, self.random = Random(seed), np.random.default_rng(seed)
        self.n, self.graph = 1 + seed % 2, mk.Graph("case", opset=self.chance.choice([13, 18]))
        self.inputs, self.outputs = {}, count()
        steps = self.chance.choices(SEPARATE, k=self.chance.randint(2, 5))
        self.mixes = self.chance.random() < 0.3
        if self.mixes:
            steps.insert(self.chance.randint(0, len(steps)), self.chance.choice(MIXING))
        x = self.input([self.n, self.size(), self.size()])
        for step in steps:
            x = step(self, x, *x.shape)
        self.output(x)
        self.model = self.graph.build()
        if self.chance.random() < 0.3:
            self.model = mk.simplify(self.model)

    def size(self):
        return self.chance.choice([1, 2, 2, 3, 4])

    def weight(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def input(self, shape, below=None):
        """Floats or, with `below`, indices."""
        name = f"x{len(self.inputs)}"
        self.inputs[name] = shape, below
        return self.graph.input(name, (mk.int64 if below else mk.float32)[tuple(shape)])

    def output(self, value):
        self.graph.output(f"y{next(self.outputs)}", value.Identity())

    def feeds(self):
        return {
            name: self.random.integers(below, size=shape) if below else self.weight(*shape)
            for name, (shape, below) in self.inputs.items()
        }


def dense(case, x, n, rows, columns):
    return (x.Reshape([n * rows, columns]) @ case.weight(columns, 2)).Reshape([n, rows, 2]).Tanh()


def regroup(case, x, n, rows, columns):
    return x.Reshape(case.chance.choice([[n, columns, rows], [n, 1, -1], [-1, rows * columns, 1]]))


def swap(case, x, n, rows, columns):
    return x.Transpose(perm=[0, 2, 1])


def time_first(case, x, n, rows, columns):
    flat = x.Transpose(perm=[1, 0, 2]).Reshape([rows * n, columns]).Softmax()
    return x + flat.Reshape([rows, n, columns]).CumSum(0).Transpose(perm=[1, 0, 2])


def patches(case, x, n, rows, columns):
    tokens = x.Reshape([n * rows, 1, columns])
    heads = tokens.Reshape([n * rows, 1, columns, 1]).Transpose(perm=[0, 2, 1, 3]).Softmax(axis=1)
    mixed = heads.Transpose(perm=[0, 2, 1, 3]).Reshape([n * rows, 1, columns])
    return (tokens + mixed).Reshape([n, rows, columns])


def second_input(case, x, n, rows, columns):
    order = case.chance.sample(range(3), 3)
    shape = [n, case.chance.choice([rows, 1]), columns]
    other = case.input([shape[axis] for axis in order])
    return x + other.Transpose(perm=np.argsort(order).tolist())


def cache(case, x, n, rows, columns):
    layers = case.chance.choice([1, 2, 3])
    past = case.input([layers, n, case.size(), columns])
    present = mk.op.Concat(past, mk.op.Concat(*[x.Unsqueeze([0])] * layers, axis=0), axis=2)
    case.output(present)
    return present.Gather(layers - 1).Softmax(axis=1)


def token(case, x, n, rows, columns):
    return mk.op.Concat(np.tile(case.weight(1, 1, columns), (n, 1, 1)), x, axis=1)


def embedding(case, x, n, rows, columns):
    return x * mk.op.Gather(case.weight(5, columns), case.input([n, rows], below=5))


def own_rows(case, x, n, rows, columns):
    return x.GatherND(case.input([n, 2, 1], below=rows), batch_dims=1)


def counted_rows(case, x, n, rows, columns):
    picks = case.input([n, 1], below=rows)
    return x.GatherND(mk.op.Concat(np.arange(n)[:, None], picks, axis=1)).Unsqueeze([1])


def best_row(case, x, n, rows, columns):
    best = x.Gather(0, axis=2).ArgMax(axis=1, keepdims=0)
    return x.Reshape([n * rows, columns]).Gather(best + np.arange(n) * rows).Unsqueeze([1])


def centred(case, x, n, rows, columns):
    return x - x.mean(0, keepdims=True)


def running_sum(case, x, n, rows, columns):
    return x.CumSum(0)


def fed_order(case, x, n, rows, columns):
    return x.Gather(case.input([n], below=n))


def fed_rows(case, x, n, rows, columns):
    return x.Reshape([n * rows, columns]).Gather(case.input([n, 1], below=n * rows))


def fed_pairs(case, x, n, rows, columns):
    return x.GatherND(case.input([n, 1, 2], below=min(n, rows)))


def fed_places(case, x, n, rows, columns):
    return x.ScatterND(case.input([n, 1], below=n), x * 2)


def scrambled(case, x, n, rows, columns):
    return x.Transpose(perm=[1, 0, 2]).Reshape([n, rows, columns])


def own_constant(case, x, n, rows, columns):
    return x + case.weight(n, 1, columns)


SEPARATE = [dense, regroup, swap, time_first, patches, second_input, cache, token, embedding]
SEPARATE += [own_rows, counted_rows, best_row]
MIXING = [centred, running_sum, fed_order, fed_rows, fed_pairs, fed_places, scrambled, own_constant]


def batch_axis(type):
    return next(axis for axis, size in enumerate(type.shape) if "N" in str(size))


def outcome(seed):
    case = Case(seed)
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            free = mk.with_batch(case.model, "N", axis=0)
    except mk.ModelkitError:
        return "refused" if case.mixes else "false alarm"
    olds = [case.feeds() for _ in range(4)]
    picks = case.chance.sample(range(4 * case.n), 3 + seed % 3 // 2)

    def picked(type, arrays, runs=1):
        """Where the batch is merged with another size, each sample may have several `runs`."""
        axis, samples = batch_axis(type), []
        for array in arrays:
            parts = np.split(array, runs * case.n, axis)
            samples += (parts[sample :: case.n] for sample in range(case.n))
        return np.concatenate([samples[pick][run] for run in range(runs) for pick in picks], axis)

    # Where the samples mix, an input may be left to all of them, and its type says so.
    shared = {name: olds[0][name] for name, type in free.inputs.items() if "N" not in type.shape}
    if shared and not case.mixes:
        return "false alarm" if said else "wrong"
    olds = [old | shared for old in olds]
    batched = {name: type for name, type in free.inputs.items() if name not in shared}
    found = free.run(shared | {k: picked(t, [old[k] for old in olds]) for k, t in batched.items()})
    results = [case.model.run(old) for old in olds]
    for name, type in free.outputs.items():
        each = results[0][name].shape[batch_axis(type)] // case.n
        readings = (runs for runs in range(1, each + 1) if each % runs == 0)
        wanted = (picked(type, [result[name] for result in results], runs) for runs in readings)
        if not any(relative_error(found[name], value) < 1e-4 for value in wanted):
            return "wrong"
    return "converted"


def test_a_freed_batch_gives_what_its_samples_gave():
    outcomes = {seed: outcome(seed) for seed in seeds(120)}
    counts = Counter(outcomes.values())
    print(counts)
    assert not [seed for seed, found in outcomes.items() if found == "wrong"]
    assert counts["converted"] > len(outcomes) / 2
    assert counts["false alarm"] <= len(outcomes) / 10
