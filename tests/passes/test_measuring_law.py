"""What a pass has measured holds on fresh inputs, and a small planted fault is caught.

Each law gives an outcome for a seed. `python -m tests.passes.test_measuring_law` counts them, at
the scale of MODELKIT_LAW_SCALE.
"""

import random
import warnings
from collections import Counter

import numpy as np
import pytest

import modelkit as mk
from modelkit.verification.compare import relative_error
from tests.support.generated import generate, seeds

TOLERANCE = 0.01


def precision(seed):
    """Fresh inputs of one scale are pooled, since one element near zero has any relative error."""
    model = mk.Model((case := generate(seed, feeds=1)).proto)
    try:
        with warnings.catch_warnings(action="ignore"):
            half = mk.with_precision(model, mk.float16, tolerance=TOLERANCE)
    except mk.ModelkitError:
        return "refused"
    half.check()
    sessions, draws = [mk.Session(half), mk.Session(model)], np.random.default_rng([seed, 7])
    for scale in (1e-3, 0.05, 1, 10, 100):
        pairs = []
        for _ in range(8):
            feeds = {name: drawn(value, scale, draws) for name, value in case.feeds[0].items()}
            try:
                wanted = sessions[1].run(None, feeds)
            except mk.RunError:
                continue
            pairs.append((sessions[0].run(None, feeds), wanted))
        for place in range(len(model.outputs)) if pairs else ():
            found, wanted = (pooled([pair[side][place] for pair in pairs]) for side in (0, 1))
            if relative_error(found, wanted) > TOLERANCE:
                return "wrong"
    return "held"


def drawn(value, scale, draws):
    if isinstance(value, list):
        return [drawn(item, scale, draws) for item in value]
    is_float = value.dtype == np.float32
    return np.asarray(scale * draws.standard_normal(value.shape), np.float32) if is_float else value


def pooled(value):
    if isinstance(value, list):
        return np.concatenate([np.zeros(0), *map(pooled, value)])
    return value.astype(float).ravel()


def sound_model(seed):
    """Against its own simplification, which is right by the law of rewriting."""
    model = mk.Model(generate(seed).proto)
    return verdict(lambda: mk.verify(mk.simplify(model), model), "passed", "wrong")


def sound_runtime(seed):
    """The engine is right on generated models, so onnxruntime agrees where it runs them."""
    return verdict(lambda: mk.verify(generate(seed, opset=range(13, 22)).proto), "passed", "wrong")


def verdict(check, if_passed, if_different):
    try:
        check()
    except mk.VerificationError as error:
        return if_different if error.report.mismatches else "refused"
    return if_passed


STEPS = [
    lambda x, k: x * k,
    lambda x, k: x + k,
    lambda x, k: x.Tanh() + x / k,
    lambda x, k: x.LeakyRelu(alpha=k / 10),
    lambda x, k: x.Sigmoid() * k + x,
    lambda x, k: x - x.ReduceMean(keepdims=1) / (2 * k),
]

FAULTS = {
    "a thousandth": lambda y, x, k: y * 1.001,
    "large values": lambda y, x, k: x.Abs().Greater(20 * k).Where(y * 1.1, y),
    "tiny values": lambda y, x, k: x.Abs().Less(k / 1000).Where(y + 0.1, y),
    "one value": lambda y, x, k: x.Equal(k).Where(y * 1.1 + 0.1, y),
    "zero": lambda y, x, k: y + x.Sign().Abs() - 1,
    "long inputs": lambda y, x, k: (
        y * (x[: int(20 * k)].Size().Cast(to=mk.float32) / x.Size().Cast(to=mk.float32))
    ),
}


def programs(seed):
    """A function, the same with other rounding, and the same with a fault."""
    chance = random.Random(seed)
    steps = [
        (chance.choice(STEPS), round(chance.uniform(1, 9), 2)) for _ in range(chance.randint(1, 4))
    ]
    fault, k = FAULTS[chance.choice(list(FAULTS))], round(chance.uniform(1, 9), 2)

    def sound(x):
        for step, number in steps:
            x = step(x, number)
        return x

    type = chance.choice([mk.float32["N"], mk.float32["N", 3], mk.float32["N", "M"]])
    return sound, lambda x: sound(x * 3 / 3), lambda x: fault(sound(x), x, k), type


def faulty_copy(seed):
    sound, _, faulty, type = programs(seed)
    return verdict(
        lambda: mk.verify(mk.trace(faulty, type), mk.trace(sound, type)), "wrong", "caught"
    )


def sound_copy(seed):
    sound, same, _, type = programs(seed)
    return verdict(
        lambda: mk.verify(mk.trace(same, type), mk.trace(sound, type)), "passed", "wrong"
    )


def faulty_rule(seed):
    sound, _, faulty, type = programs(seed)
    return verdict(
        lambda: mk.rewrite(mk.trace(sound, type), mk.Rule(sound, faulty)), "wrong", "caught"
    )


def sound_rule(seed):
    sound, same, _, type = programs(seed)
    return verdict(
        lambda: mk.rewrite(mk.trace(sound, type), mk.Rule(sound, same)), "passed", "wrong"
    )


LAWS = {
    precision: 20,
    sound_model: 20,
    sound_runtime: 10,
    faulty_copy: 12,
    sound_copy: 6,
    faulty_rule: 12,
    sound_rule: 6,
}


@pytest.mark.parametrize("law", LAWS)
def test_no_outcome_is_wrong_and_most_are_not_refused(law):
    outcomes = {seed: law(seed) for seed in seeds(LAWS[law])}
    assert [seed for seed, outcome in outcomes.items() if outcome == "wrong"] == []
    assert list(outcomes.values()).count("refused") < len(outcomes) / 2


if __name__ == "__main__":
    for law, count in LAWS.items():
        print(law.__name__, dict(Counter(map(law, seeds(count)))))
