"""The steps between matrix multiplications, in Triton. Each is the twin of one in compiled/steps.cpp."""

import triton
import triton.language as tl


@triton.jit
def _place(width, BLOCK: tl.constexpr):
    """This program's row, its columns, and which of those exist."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64), columns, columns < width


@triton.jit
def _read(pointers, real):
    return tl.load(pointers, real, 0.0).to(tl.float32)


@triton.jit
def norm(x, weight, epsilon, out, width, BLOCK: tl.constexpr):
    row, columns, real = _place(width, BLOCK)
    values = _read(x + row * width + columns, real)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + row * width + columns, values * scale * _read(weight + columns, real), real)


@triton.jit
def norm_backward(x, weight, epsilon, grad, out, width, BLOCK: tl.constexpr):
    row, columns, real = _place(width, BLOCK)
    at = row * width + columns
    values, weighted = _read(x + at, real), _read(grad + at, real) * _read(weight + columns, real)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    along = tl.sum(weighted * values) * scale * scale / width
    tl.store(out + at, (weighted - values * along) * scale, real)


@triton.jit
def swiglu(x, out, width, BLOCK: tl.constexpr):
    row, columns, real = _place(width, BLOCK)
    at = 2 * row * width + columns
    gate, up = _read(x + at, real), _read(x + at + width, real)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def swiglu_backward(x, grad, out, width, BLOCK: tl.constexpr):
    row, columns, real = _place(width, BLOCK)
    at = 2 * row * width + columns
    gate, up = _read(x + at, real), _read(x + at + width, real)
    opening = tl.sigmoid(gate)
    passed = _read(grad + row * width + columns, real) * opening
    tl.store(out + at, passed * up * (1 + gate * (1 - opening)), real)
    tl.store(out + at + width, passed * gate, real)


@triton.jit
def rotary(x, out, cos, sin, direction, turned, SIZE: tl.constexpr, width, BLOCK: tl.constexpr):
    """Dimension i of a head turns together with dimension i + SIZE / 2, in the first `turned` columns."""
    row, columns, real = _place(width, BLOCK)
    at, angle = row * width + columns, row * SIZE + columns % SIZE
    is_first = columns % SIZE < SIZE // 2
    own = _read(x + at, real)
    other = tl.where(is_first, -1, 1) * _read(x + at + tl.where(is_first, SIZE // 2, -(SIZE // 2)), real)
    rotated = own * tl.load(cos + angle) + other * tl.load(sin + angle) * direction
    tl.store(out + at, tl.where(columns < turned, rotated, own), real)
