"""Take square roots by Newton's method: a Loop around a function, traced from plain Python."""

import numpy as np
from numpy.typing import NDArray

import modelkit as mk

Tensor = mk.Value | NDArray[np.floating]


@mk.function(domain="newton")
def Improve(guess: Tensor, x: Tensor) -> Tensor:
    return (guess + x / guess) / 2


def square_root(x: Tensor) -> Tensor:
    return mk.while_loop(
        lambda guess: mk.xp.abs(guess * guess / x - 1).max() > 1e-6,
        lambda guess: Improve(guess, x),
        x,
    )


data = np.array([2, 9, 144], np.float32)
model = mk.trace(square_root, mk.float32["N"])
print("on arrays:", square_root(data))
print("as a model:", model.run({"x": data})["output"])

# Output:
# on arrays: [ 1.4142135  3.        12.       ]
# as a model: [ 1.4142135  3.        12.       ]
