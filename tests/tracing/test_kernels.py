"""Numerical kernels as scientists write them: loops, slices and writes to the arguments."""

import itertools

import numpy as np
import pytest

import modelkit as mk
from tests.support.scripts import assert_agrees, count_nodes

KERNELS = []
rng = np.random.default_rng(0)


def kernel(*examples):
    def register(function):
        KERNELS.append(pytest.param(function, examples, id=function.__name__))
        return function

    return register


def floats(*shape):
    return rng.uniform(0.1, 1, shape)


def definite(n):
    a = floats(n, n)
    return a @ a.T + n * np.eye(n)


@kernel(floats(50, 50))
def gauss_seidel(A):
    n = len(A)
    for _ in range(2):
        for i in range(1, n - 1):
            A[i, 1:-1] += A[i - 1, :-2] + A[i - 1, 1:-1] + A[i + 1, 2:]
            for j in range(1, n - 1):
                A[i, j] += A[i, j - 1]
                A[i, j] /= 5.0
    return A


@kernel(floats(40, 40))
def grids(A):
    for i, j in np.ndindex(len(A) - 1, 39):
        A[i, j] += A[i + 1, j] / 2
    for i, j in itertools.product(range(1, len(A), 2), range(30)):
        A[i, j] -= A[i - 1, j + 1] / 2
    step = 0
    while step < 900:
        A[0] = A[0] / 2 + step
        step += 1
    return A


@kernel(floats(9, 3))
def running_rows(A):
    previous = A[0]
    for i in range(1, len(A)):
        A[i] += previous
        previous = A[i]
    return A


@kernel(floats(8, 8), floats(8, 8))
def jacobi(A, B):
    for _ in range(200):
        B[1:-1, 1:-1] = 0.25 * (A[1:-1, :-2] + A[1:-1, 2:] + A[2:, 1:-1] + A[:-2, 1:-1])
        A, B = B, A
    return A, B


@kernel(definite(14))
def cholesky(A):
    A[0, 0] = np.sqrt(A[0, 0])
    for i in range(1, A.shape[0]):
        for j in range(i):
            A[i, j] -= np.dot(A[i, :j], A[j, :j])
            A[i, j] /= A[j, j]
        A[i, i] -= np.dot(A[i, :i], A[i, :i])
        A[i, i] = np.sqrt(A[i, i])
    return A


@kernel(definite(12), floats(12))
def lu_solve(A, b):
    x, y = np.zeros_like(b), np.zeros_like(b)
    for i in range(A.shape[0]):
        for j in range(i):
            A[i, j] -= A[i, :j] @ A[:j, j]
            A[i, j] /= A[j, j]
        for j in range(i, A.shape[0]):
            A[i, j] -= A[i, :i] @ A[:i, j]
    for i in range(A.shape[0]):
        y[i] = b[i] - A[i, :i] @ y[:i]
    for i in range(A.shape[0] - 1, -1, -1):
        x[i] = (y[i] - A[i, i + 1 :] @ x[i + 1 :]) / A[i, i]
    return x, y


@kernel(floats(40) / 50)
def durbin(r):
    y = np.empty_like(r)
    alpha, beta, y[0] = -r[0], 1.0, -r[0]
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y


@kernel(floats(14, 12))
def gram_schmidt(A):
    Q = np.zeros_like(A)
    R = np.zeros((A.shape[1], A.shape[1]), dtype=A.dtype)
    for k in range(A.shape[1]):
        R[k, k] = np.sqrt(np.dot(A[:, k], A[:, k]))
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, A.shape[1]):
            R[k, j] = np.dot(Q[:, k], A[:, j])
            A[:, j] -= Q[:, k] * R[k, j]
    return Q, R


def pairs(a, b):
    if a + b == 3:
        return 1
    return 0


@kernel(rng.integers(0, 4, 12).astype(np.int32))
def folding(seq):
    n = len(seq)
    table = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j], table[i, j - 1])
            if i + 1 < n:
                table[i, j] = max(table[i, j], table[i + 1, j])
            if j - 1 >= 0 and i + 1 < n:
                bonus = pairs(seq[i], seq[j]) if i < j - 1 else 0
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + bonus)
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
    return table


@kernel(rng.integers(1, 20, (9, 9)).astype(np.int32))
def shortest_paths(path):
    for k in range(path.shape[0]):
        path[:] = np.minimum(path[:], np.add.outer(path[:, k], path[k, :]))
    return path


@kernel(rng.integers(0, 256, 20).astype(np.uint8))
def crc16(data, poly=0x8408):
    crc = 0xFFFF
    for b in data:
        byte = 0xFF & b
        for _ in range(8):
            if (crc & 1) ^ (byte & 1):
                crc = (crc >> 1) ^ poly
            else:
                crc >>= 1
            byte >>= 1
    crc = ~crc & 0xFFFF
    return ((crc << 8) | ((crc >> 8) & 0xFF)) & 0xFFFF


@kernel(np.linspace(-2, 1, 7), np.linspace(-1, 1, 5))
def mandelbrot(X, Y):
    C = X + Y[:, None] * 1j
    counts = np.zeros(C.shape, dtype=np.int64)
    Z = np.zeros(C.shape, dtype=np.complex128)
    for n in range(30):
        inside = np.less(abs(Z), 2.0)
        counts[inside] = n
        Z[inside] = Z[inside] ** 2 + C[inside]
    counts[counts == 29] = 0
    return Z.real, counts


@kernel(
    np.array([0, 2, 2, 5], np.uint32), np.array([0, 2, 1, 2, 3], np.uint32), floats(5), floats(4)
)
def sparse_product(rows, columns, values, x):
    y = np.empty(rows.size - 1, values.dtype)
    for i in range(rows.size - 1):
        y[i] = values[rows[i] : rows[i + 1]] @ x[columns[rows[i] : rows[i + 1]]]
    return y


def accelerations(position, mass):
    x, y = position[:, 0:1], position[:, 1:2]
    dx, dy = x.T - x, y.T - y
    inverse = dx**2 + dy**2
    inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
    return np.hstack(((dx * inverse) @ mass, (dy * inverse) @ mass))


@kernel(floats(5, 2) * 9, floats(5, 2), floats(5, 1))
def bodies(position, velocity, mass):
    velocity -= np.mean(mass * velocity, axis=0) / np.mean(mass)
    energy = np.ndarray(41, dtype=np.float64)
    energy[0] = 0.5 * np.sum(mass * velocity**2)
    t = 0.0
    for i in range(40):
        position += velocity * 0.01
        velocity += accelerations(position, mass) * 0.01
        t += 0.01
        energy[i + 1] = 0.5 * np.sum(np.triu(mass * velocity**2))
    return energy, t


def relax(p, b):
    for _ in range(20):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1]) / 4 - b[1:-1, 1:-1]
        p[:, -1] = p[:, -2]
        p[-1, :] = 0


@kernel(floats(6, 6), floats(6, 6))
def flow(u, p):
    change, steps = 1, 0
    while change > 0.001:
        old = u.copy()
        relax(p, u * 0.01)
        u[1:-1, 1:-1] = 0.5 * old[1:-1, 1:-1] + 0.1 * p[1:-1, 2:]
        change = abs(np.sum(u) - np.sum(old)) / np.sum(u)
        steps += 1
    return u, steps


@kernel(floats(2, 12, 12, 2).astype(np.float32), floats(3, 3, 2, 4).astype(np.float32))
def convolution(images, weights):
    k = weights.shape[0]
    height, width = images.shape[1] - k + 1, images.shape[2] - k + 1
    output = np.empty((images.shape[0], height, width, weights.shape[3]), dtype=np.float32)
    for i in range(height):
        for j in range(width):
            window = images[:, i : i + k, j : j + k, :, np.newaxis]
            output[:, i, j, :] = np.sum(window * weights[np.newaxis], axis=(1, 2, 3))
    return output


@kernel(floats(8), floats(8))
def stockham(real, imag, radix=2, stages=3):
    x = real + 1j * imag
    i, j = np.mgrid[0:radix, 0:radix]
    matrix = np.exp(-2.0j * np.pi * i * j / radix)
    y = np.zeros(radix**stages, np.complex128)
    y[:] = x[:]
    for stage in range(stages):
        view = np.reshape(y, (radix**stage, radix, radix ** (stages - stage - 1)))
        a, b = np.mgrid[0:radix, 0 : radix**stage]
        twiddles = np.empty((radix, radix**stage, radix ** (stages - stage - 1)), np.complex128)
        turns = np.exp(-2.0j * np.pi * a * b / radix ** (stage + 1))
        twiddles[:] = np.repeat(turns[..., None], radix ** (stages - stage - 1), axis=2)
        mixed = np.reshape(np.transpose(view, (1, 0, 2)), -1) * np.reshape(twiddles, -1)
        y[:] = np.reshape(matrix @ np.reshape(mixed, (radix, -1)), -1)
    return y.real, y.imag


@kernel(floats(9, 6))
def correlation(data):
    data -= np.mean(data, axis=0)
    deviation = np.std(data, axis=0)
    deviation[deviation <= 0.1] = 1.0
    data /= np.sqrt(len(data)) * deviation
    result = np.eye(data.shape[1], dtype=data.dtype)
    for i in range(data.shape[1] - 1):
        result[i + 1 :, i] = result[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return result


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize(("function", "examples"), KERNELS)
def test_a_kernel_agrees_in_a_model_of_modest_size(function, examples, is_free):
    types = [
        getattr(mk, x.dtype.name)[tuple(f"n{size}" if is_free else size for size in x.shape)]
        for x in examples
    ]
    model = mk.trace(function, *types)
    assert_agrees(model, function, [examples], exact_types=True)
    assert count_nodes(model) < 2500
