from base64 import b64decode

import numpy as np

import modelkit as mk
from modelkit import op


@mk.function(domain="my", name="Leak")
def Leak(i, *, slope=0.5):
    g = i.graph
    k = g.constant(np.array(1.0, mk.float32))
    j = op.Add(i, k)
    o = op.LeakyRelu(j, alpha=slope)
    return o


def build():
    g = mk.Graph("sample", opset={"": 21, "ai.onnx.ml": 3, "my": 1, "com.microsoft": 1})
    x = g.input("x", mk.float32["N", 2])
    flag = g.input("flag", mk.bool_)
    gain = g.input("gain", mk.float32, default=np.array(2.0, mk.float32))
    rows = g.input("rows", mk.sequence_of(mk.float32[2]))
    count = g.initializer("count", np.array(3, mk.int64))
    zero = g.initializer("zero", np.array(0.0, mk.float32))
    ramp = g.initializer(
        "ramp",
        mk.to_value(mk.tensor(b64decode("AAAAAAAAgD8AAABAAABAQAAAgEAAAKBAAADAQAAA4EAAAABBAAAQQQAAIEEAADBBAABAQQAAUEEAAGBBAABwQQAAgEEAAIhBAACQQQAAmEEAAKBBAACoQQAAsEEAALhBAADAQQAAyEEAANBBAADYQQAA4EEAAOhBAADwQQAA+EEAAABCAAAEQgAACEIAAAxCAAAQQgAAFEIAABhCAAAcQgAAIEIAACRCAAAoQgAALEIAADBCAAA0QgAAOEIAADxCAABAQgAAREIAAEhCAABMQgAAUEIAAFRCAABYQgAAXEIAAGBCAABkQgAAaEIAAGxCAABwQgAAdEIAAHhCAAB8QgAAgEI="), mk.float32, shape=[65])),
    )

    a = Leak(x, slope=0.25)

    def then_branch():
        p = op.Mul(a, gain)
        return p


    def else_branch():
        one = g.constant(np.array(1.0, mk.float32))
        q = op.Sub(a, one)
        return q

    b = op.If(flag, then_branch=then_branch, else_branch=else_branch)

    def body(i_2, go, s):
        on = op.Identity(go)
        u = op.Add(s, x)
        return on, u

    c = op.Loop(count, None, b, body=body)

    def body_2(sum_2, row):
        r = op.ReduceSum(row, keepdims=0)
        more = op.Add(sum_2, r)
        item = op.Add(row, sum_2)
        return more, item

    total, y = op.Scan(zero, c, num_scan_inputs=1, body=body_2, outputs=2)
    l, r2 = op.Split(x, axis=1, num_outputs=2, outputs=2)
    joined = op.Concat(r2, l, axis=1)
    scaled = op.ml.Scaler(joined, offset=[1.0], scale=[0.5])
    z = g.op.custom("Gelu", scaled, domain="com.microsoft", types=[mk.float32["N", 2]])

    def body_3(v):
        w = op.Add(v, v)
        return w

    doubled = op.SequenceMap(rows, body=body_3)
    half = op.Cast(ramp, to=mk.float16)
    full = op.Cast(half, to=mk.float32)
    wide = op.Mul(full, total)

    g.output("y", y, mk.float32["N", 2])
    g.output("z", z, mk.float32["N", 2])
    g.output("doubled", doubled, mk.sequence_of(mk.float32[2]))
    g.output("wide", wide, mk.float32[65])
    return g.build(doc="A stored sample.", metadata={"author": "me"})
