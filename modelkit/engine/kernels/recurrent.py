"""RNN, GRU and LSTM. They differ only in the cell that takes the state one step further."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.kernels import activations as functions
from modelkit.engine.kernels.selection import reverse_sequence
from modelkit.engine.registry import kernel
from modelkit.protos.elements import Array

_Activation = Callable[[Array], Array]
_State = tuple[Array, ...]
_Step = Callable[..., _State]
"""From one step's projected input and the parts of the state, hidden first, to the next state."""

# Each function with the parameters that it takes, and their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (functions.sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x < alpha, 0, x), {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1, "beta": 1}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}


class _Direction(NamedTuple):
    """What a cell needs for one direction."""

    r: Array
    """The recurrence weights, transposed: `[hidden, gates * hidden]`."""
    r_bias: Array
    peepholes: Array | None
    activations: list[_Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def gate(self, index: int) -> _Activation:
        """One of the activations, with its input clipped."""
        activate, clip = self.activations[index], self.clip
        return activate if clip is None else lambda x: activate(x.clip(-clip, clip))


def _rnn_cell(given: _Direction) -> _Step:
    f = given.gate(0)
    return lambda x, h: (f(x + h @ given.r + given.r_bias),)


def _gru_cell(given: _Direction) -> _Step:
    f, g, size = given.gate(0), given.gate(1), len(given.r)
    gates_r, candidate_r = np.split(given.r, [2 * size], 1)
    gates_bias, candidate_bias = np.split(given.r_bias, [2 * size])

    def step(x: Array, h: Array) -> _State:
        gates = f(x[:, : 2 * size] + h @ gates_r + gates_bias)
        update, reset = gates[:, :size], gates[:, size:]
        if given.linear_before_reset:
            recurrence = reset * (h @ candidate_r + candidate_bias)
        else:
            recurrence = (reset * h) @ candidate_r + candidate_bias
        return ((1 - update) * g(x[:, 2 * size :] + recurrence) + update * h,)

    return step


def _lstm_cell(given: _Direction) -> _Step:
    # `clip` bounds the gates. As in onnxruntime, the cell state goes into `squash` as it is.
    f, g, squash = given.gate(0), given.gate(1), given.activations[2]
    size = len(given.r)
    peepholes = None if given.peepholes is None else given.peepholes.reshape(3, 1, size)

    def step(x: Array, h: Array, c: Array) -> _State:
        gates = (x + h @ given.r + given.r_bias).reshape(len(x), 4, size).swapaxes(0, 1)
        admit, emit, keep = f(gates[:3] if peepholes is None else gates[:3] + peepholes * c)
        c = (1 - admit if given.input_forget else keep) * c + admit * g(gates[3])
        if peepholes is not None:  # The output gate peeps at the new cell state.
            emit = f(gates[1] + peepholes[1] * c)
        return emit * squash(c), c

    return step


class _Kind(NamedTuple):
    cell: Callable[[_Direction], _Step]
    gates: int
    states: int
    activations: tuple[str, ...]


_RNN = _Kind(_rnn_cell, 1, 1, ("Tanh",))
_GRU = _Kind(_gru_cell, 3, 1, ("Sigmoid", "Tanh"))
LSTM = _Kind(_lstm_cell, 4, 2, ("Sigmoid", "Tanh", "Tanh"))


def recurrent(
    kind: _Kind,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    direction: str,
    hidden_size: int | None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """`output_sequence` says only whether a node may leave out Y, so it changes no result."""
    backwards = _directions(direction)
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError(f"X and R must have rank 3, not {x.ndim} and {r.ndim}")
    if layout not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, not {layout}")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be positive, not {clip}")
    x = x.swapaxes(0, layout)
    steps, batch, features = x.shape
    count, hidden = len(backwards), r.shape[2] if hidden_size is None else hidden_size
    width = kind.gates * hidden
    state_shape = (batch, count, hidden) if layout else (count, batch, hidden)
    _check_shapes(
        W=(w, (count, width, features)),
        R=(r, (count, width, hidden)),
        B=(bias, (count, 2 * width)),
        sequence_lens=(sequence_lens, (batch,)),
        initial_h=(initial_h, state_shape),
        initial_c=(initial_c, state_shape),
        P=(peepholes, (count, 3 * hidden)),
    )
    lengths = np.full(batch, steps) if sequence_lens is None else sequence_lens
    if np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"sequence_lens must be from 0 to {steps}, not {lengths.tolist()}")
    gates = _activations(kind, count, activations, activation_alpha, activation_beta)

    check_size((steps, batch, count * width), x.dtype)
    y = np.zeros((steps, count, batch, hidden), x.dtype)
    states = np.zeros((kind.states, *state_shape), x.dtype)
    for state, initial in zip(states, (initial_h, initial_c), strict=False):
        state[...] = 0 if initial is None else initial
    biases = np.zeros((count, 2 * width), x.dtype) if bias is None else bias
    rows = x.reshape(steps * batch, features)
    options = clip, input_forget, linear_before_reset
    for d, backward in enumerate(backwards):
        peeps = None if peepholes is None else peepholes[d]
        cell = kind.cell(_Direction(r[d].T, biases[d, width:], peeps, gates[d], *options))
        projected = (rows @ w[d].T + biases[d, :width]).reshape(steps, batch, width)
        state = states[:, :, d] if layout else states[:, d]
        state[...] = _unroll(cell, projected, tuple(state), lengths, backward, y[:, d])
        state[:, lengths == 0] = 0  # There is no last output, and onnxruntime gives zeros.
    return np.moveaxis(y, 2, 0) if layout else y, *states


for _name, _kind in (("RNN", _RNN), ("GRU", _GRU), ("LSTM", LSTM)):
    kernel(_name, widen=True)(partial(recurrent, _kind))


def _unroll(
    step: _Step, projected: Array, state: _State, lengths: Array, backward: bool, y: Array
) -> _State:
    """Fill `y` and give the last state. Steps past an entry's length leave both as they are."""
    if not y.size:
        return state
    if backward:
        turned = partial(reverse_sequence, lengths=lengths, batch_axis=1, time_axis=0)
        state = _unroll(step, turned(projected), state, lengths, False, y)
        y[...] = turned(y)
        return state
    shortest = int(lengths.min())
    for time in range(lengths.max()):
        # An entry that has ended goes in as zeros. That matters where the batch is quantized.
        following = step(projected[time], state[0] if time <= shortest else y[time - 1], *state[1:])
        if time < shortest:
            y[time], state = following[0], following
        else:
            running = (time < lengths)[:, None]
            np.copyto(y[time], following[0], where=running)
            state = tuple(np.where(running, *pair) for pair in zip(following, state, strict=True))
    return state


def _directions(direction: str) -> list[bool]:
    """For each direction, whether it runs backwards."""
    if direction in ("forward", "foward"):  # The default of GRU-1 is spelt so.
        return [False]
    if direction not in ("reverse", "bidirectional"):
        raise ValueError(f"direction must be forward, reverse or bidirectional, not {direction!r}")
    return [True] if direction == "reverse" else [False, True]


def _activations(
    kind: _Kind,
    directions: int,
    names: Sequence[str] | None,
    alphas: list[float] | None,
    betas: list[float] | None,
) -> list[list[_Activation]]:
    """The functions of each direction. Only those that have an alpha or a beta consume one."""
    each = len(kind.activations)
    names = names or kind.activations * directions
    # The default of RNN has two names, whatever the direction.
    if len(names) != each * directions and not (kind is _RNN and len(names) == 2):
        raise ValueError(f"activations must have {each * directions} names, not {len(names)}")
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    bound: list[_Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        bound.append(partial(function, **{k: next(given[k], v) for k, v in defaults.items()}))
    return [bound[start : start + each] for start in range(0, len(bound), each)]


def _check_shapes(**inputs: tuple[Array | None, tuple[int, ...]]) -> None:
    for name, (value, shape) in inputs.items():
        if value is not None and value.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
