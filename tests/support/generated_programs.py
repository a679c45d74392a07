"""Random Python programs, with helpers, views, writes, mixed types, lists, branches and loops."""

import random
import re

HELPERS = """
def bump(v, k):
    v += k

def pick(v, w, flag):
    if flag:
        return v
    return w

def checked(k):
    if k > 5:
        raise ValueError(f"{k} is too large")
    return k

def head(v):
    return np.asarray(v)[:2]

"""

_WORDS = {
    "V": ["x", "y", "z"],  # float64 vectors of one length
    "W": ["u", "w"],  # uint8 vectors of that length
    "M": ["m", "t"],  # 2 x 2 matrices, the first of them a plain array
    "S": ["a", "b"],  # integers
    "R": ["p", "q"],  # floats
    "K": "0123",
    "I": "01",
}

_START = ["y = x * 2", "w = u + 100", "a = 0", "b = int(n)", "p = 0.5", "q = float(x[0])"]
_START += ["m = np.eye(2)", "items = [x + 0]", "numbers = [1]", "best = None"]

_CONDITIONS = ["V.sum() > K", "S < K", "n > K", "S % 2", "V[0] < V[1]", "K < n <= 4", "R > 1"]
_CONDITIONS += ["len(V) > 2", "W[0] > 150", "M[I, I] > 0", "S in (1, 3)", "len(numbers) > 1"]

_STEPS = [
    *("V = V + V", "V = V - 1", "V = V", "V, V = V, V * 2", "V = V * (V > 0)", "V = V + W"),
    *("V = V * R", "V = V.astype(np.float32) * W + V", "V = V.copy()", "V = np.where(V > 0, R, V)"),
    *("W = W + 200", "W = W // 3", "W += W", "W[I] = S", "W = W[::-1]"),
    *("V += 1", "V[0] = K", "V[1:] += V[:-1]", "V = V[::-1]", "V[V > 2] = R", "V[S] = R"),
    *("bump(V, K)", "bump(head(V), S)", "bump(M[I], R)", "bump(M.T[I], 1)", "bump(S, 1)"),
    *(
        "np.add(V, 1, out=V)",
        "np.copyto(V, V, where=V > 0)",
        "V.fill(R)",
        "V.reshape(-1, 1)[0] = 4",
    ),
    *("M[I] = V[:2]", "M = M.T", "M = M @ M / 4", "M[I, I] += R", "V[:2] = M[:, I]", "M = M"),
    *("M.ravel()[K] = 7", "M = np.zeros((2, 2))", "M *= 0.5"),
    *("S = S + 1", "S += K", "S = K", "S = S * 3 % 7", "S = 7 // S", "S = int(W[I]) // 64"),
    *("S = checked(S)", "S = len(V) - S", "S = max(S, S)", "S = int(V.argmax())"),
    *("R = R / 2", "R = float(V[I])", "R += S", "R = math.sqrt(R)", "R = float(V[V > 1].max())"),
    *("R = 1 / R", "R = min(R, 2.5)", "assert V[0] < 40", "R = [0.5, 1.5, 2.5][S]"),
    *("items.append(V + 0)", "items.append(V)", "V = items[-1] + 0", "items[0][I] = K"),
    *("numbers.append(S)", "S = numbers.pop()", "S = sum(numbers)", "numbers[0] = K"),
    *("best = R", "R = R if best is None else best"),
]


class Program:
    """The source of `f(x, u, n)`, for vectors of float64 and uint8 and an int64."""

    def __init__(self, seed):
        self.chance, self.loops = random.Random(seed), 0
        pick = self.chance.choice
        others = [pick(["z = x", "z = -x", "z = -x", "z = y[::-1]"])]
        others.append(pick(["t = m", "t = m.T", "t = np.outer(x[:2], x[:2])", "t = m + x[0]"]))
        lines = [*_START, *others, *self.block(2, False), *self.block(2, False), self.leave()]
        self.text = HELPERS + "def f(x, u, n):\n" + "".join(f"    {line}\n" for line in lines)

    def fill(self, *templates):
        def word(match):
            return self.chance.choice(_WORDS[match[0]])

        return re.sub(rf"(?<![\w.])[{''.join(_WORDS)}]\b", word, self.chance.choice(templates))

    def condition(self):
        word = self.chance.choice(["", "", "", " and ", " or not "])
        return self.fill(*_CONDITIONS) + (word + self.fill(*_CONDITIONS) if word else "")

    def leave(self):
        if not hasattr(self, "extra"):
            self.extra = self.chance.choice(["np.stack(items)", "np.array(numbers, int)", "V", "M"])
        return self.fill(f"return V, W, M, S, R, {self.extra}")

    def block(self, depth, in_loop):
        lines = [x for _ in range(self.chance.randint(1, 3)) for x in self.step(depth, in_loop)]
        if depth < 2 and self.chance.random() < 0.3:
            jumps = [self.leave(), "raise IndexError", *["break", "continue"] * 2 * in_loop]
            lines.append(self.chance.choice(jumps if depth == 0 else [jumps[0], *jumps[2:]]))
        return lines

    def step(self, depth, in_loop):
        def inner(is_loop):
            return [f"    {line}" for line in self.block(depth - 1, is_loop)]

        kind = self.chance.random() if depth else 1
        if kind < 0.25:
            other = ["else:", *inner(in_loop)] if self.chance.random() < 0.5 else []
            return [f"if {self.condition()}:", *inner(in_loop), *other]
        if kind < 0.45:
            self.loops += 1
            fuel = f"fuel{self.loops}"
            over = ["S in range(n)", "S in range(K)", "_ in range(n, K, -1)", "_ in range(40)"]
            head = [f"for {self.fill(*over, 'S, v in enumerate(V)', 'row in M')}:"]
            if self.chance.random() < 0.3:
                test = f"{fuel} < 3 and ({self.condition()})"
                head = [f"{fuel} = 0", f"while {test}:", f"    {fuel} += 1"]
            other = ["else:", *inner(in_loop)] if self.chance.random() < 0.2 else []
            return [*head, *inner(True), *other]
        if kind < 0.49:
            return ["try:", *inner(in_loop), "except ValueError:", *inner(in_loop)]
        choices = [f"V = V if {self.condition()} else -V", f"V = pick(V, V, {self.condition()})"]
        return [self.fill(*_STEPS, *choices)]
