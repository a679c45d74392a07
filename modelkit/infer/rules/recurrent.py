"""Recurrent layers."""

from __future__ import annotations

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.shapes import clash
from modelkit.protos.types import Shape


@rule("GRU LSTM RNN")
def recurrent(call: Call) -> list[Fact]:
    for position in range(3):
        call.need_rank(position, 3)
    x, w, r = (call.shape(position) or (None,) * 3 for position in range(3))
    if clash(x[2], w[2]):
        call.fail(
            f"cannot apply the weights {call.type(1)} to {call.type(0)}: {w[2]} is not {x[2]}"
        )
    hidden = call.attribute("hidden_size", r[2])
    if clash(hidden, r[2]):
        call.fail(f"has a hidden_size of {hidden}, but R is {call.type(2)}")
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    every: Shape
    last: Shape
    if call.attribute("layout"):
        every, last = (x[0], x[1], directions, hidden), (x[0], directions, hidden)
    else:
        every, last = (x[0], directions, x[1], hidden), (directions, x[1], hidden)
    return [call.result(last if i else every, output=i) for i in range(len(call.results))]
