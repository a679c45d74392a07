"""Recurrent layers."""

from __future__ import annotations

from modelkit.errors import did_you_mean, plural, printable
from modelkit.infer.call import Call, rule, spell
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash
from modelkit.ops import dims
from modelkit.protos.types import Shape

_GATES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
"""How many gates each has, and how many activations."""

_ACTIVATIONS = (
    *("Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh"),
    *("HardSigmoid", "Elu", "Softsign", "Softplus"),
)


@rule("GRU LSTM RNN")
def recurrent(call: Call) -> list[Fact]:
    x, w, r = (call.sizes(position, 3) for position in range(3))
    if clash(x[2], w[2]):
        call.fail(
            f"cannot apply the weights {call.type(1)} to {call.type(0)}: {w[2]} is not {x[2]}"
        )
    call.bounded("hidden_size", 0)
    hidden = call.attribute("hidden_size", r[2])
    if clash(hidden, r[2]):
        call.fail(f"has a hidden_size of {hidden}, but R is {call.type(2)}")
    if not call.attribute("clip", 1) > 0:
        call.fail(f"needs a positive clip, not {call.attribute('clip')}")
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    every: Shape
    last: Shape
    if call.bounded("layout", 0, 1):
        batch, steps = x[:2]
        every, last = (batch, steps, directions, hidden), (batch, directions, hidden)
    else:
        steps, batch = x[:2]
        every, last = (steps, directions, batch, hidden), (directions, batch, hidden)
    gates, activations = _GATES[call.operator.name]
    rows = dims.multiply(gates, hidden)
    meaning = f"{plural(directions, 'direction')}, {plural(gates, 'gate')} of {spell([hidden])}"
    call.need_shape(1, (directions, rows, x[2]), meaning)
    call.need_shape(2, (directions, rows, hidden), meaning)
    call.need_shape(3, (directions, dims.multiply(2, rows)), f"{meaning}, for W and for R")
    call.need_shape(4, [batch], "one length for each sample")
    call.need_values(4, 0, steps)
    call.need_shape(5, last)
    call.need_shape(6, last)
    call.need_shape(7, (directions, dims.multiply(3, hidden)))
    _need_activations(call, activations * directions)
    return [call.result(last if i else every, output=i) for i in range(len(call.results))]


def _need_activations(call: Call, count: int) -> None:
    names = call.attribute("activations") or ()
    # The default of RNN has two names, whatever the direction.
    if len(names) not in (0, count, 2 if call.operator.name == "RNN" else 0):
        call.fail(f"needs {plural(count, 'activation')}, not {len(names)}")
    for name in names:
        if name.lower() not in map(str.lower, _ACTIVATIONS):
            call.fail(f"has no activation '{printable(name)}'{did_you_mean(name, _ACTIVATIONS)}")
