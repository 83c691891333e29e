"""Flash attention in Triton, through a table of cache slots and over a tree of tokens.

A row of `x` has a token's QUERIES query heads, then its KEYS key heads and as many value heads. A head has
SIZE numbers, and WIDE is the power of two that holds them. A WINDOW of 0 is none.
"""

import triton
import triton.language as tl


@triton.jit
def _heads(tensor, index, SIZE: tl.constexpr, WIDE: tl.constexpr):
    """Read heads by their index in the whole tensor."""
    dims = tl.arange(0, WIDE)[None, :]
    return tl.load(tensor + index[:, None].to(tl.int64) * SIZE + dims, dims < SIZE, 0.0)


@triton.jit
def _write(tensor, index, values, real, SIZE: tl.constexpr, WIDE: tl.constexpr):
    dims = tl.arange(0, WIDE)[None, :]
    tl.store(tensor + index[:, None].to(tl.int64) * SIZE + dims, values, real[:, None] & (dims < SIZE))


@triton.jit
def _dot(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, WIDE: tl.constexpr):
    return (
        tl.full([ROWS], -1e30, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, WIDE], tl.float32),
    )


@triton.jit
def _add_block(scores, seen, values, peak, total, result):
    """Take one more block of keys into a running softmax."""
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    return higher, total * shrink + tl.sum(weights, 1), result * shrink[:, None] + _dot(weights, values)


@triton.jit(do_not_specialize=["count"])
def through_table(
    x, cache, table, rows, positions, out, scale, count, width, ROWS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each token and key head. Neighbours from one reply are done by the first of them."""
    GROUP: tl.constexpr = QUERIES // KEYS
    TILE: tl.constexpr = ROWS // GROUP
    first, key_head = tl.program_id(0), tl.program_id(1)
    row = tl.load(rows + first)
    if (first % TILE == 0) | (tl.load(rows + tl.maximum(first - 1, 0)) != row):
        tokens, head = first + tl.arange(0, ROWS) // GROUP, key_head * GROUP + tl.arange(0, ROWS) % GROUP
        real = tl.load(rows + tokens, (tokens < count) & (tokens // TILE == first // TILE), -1) == row
        tokens = tl.where(real, tokens, first)
        own = tl.load(positions + tokens).to(tl.int32)
        queries = _heads(x, tokens * (QUERIES + 2 * KEYS) + head, SIZE, WIDE)
        begin, last = 0, tl.max(own)
        if WINDOW:
            begin = tl.maximum(tl.min(own) + 1 - WINDOW, 0) // BLOCK * BLOCK
        peak, total, result = _empty_softmax(ROWS, WIDE)
        for start in range(begin, last + 1, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            at = tl.load(table + row * width + tl.minimum(columns, last)) * 2 * KEYS + key_head
            seen = columns[None, :] <= own[:, None]
            if WINDOW:
                seen &= own[:, None] - columns[None, :] < WINDOW
            scores = _dot(queries, tl.trans(_heads(cache, at, SIZE, WIDE))) * scale
            peak, total, result = _add_block(
                scores, seen, _heads(cache, at + KEYS, SIZE, WIDE), peak, total, result
            )
        _write(out, tokens * QUERIES + head, result / total[:, None], real, SIZE, WIDE)


@triton.jit
def _is_ancestor(keys, queries, ends, positions, WINDOW: tl.constexpr):
    """Whether each query reads each key. One of the two is a column of tokens, and the other a row."""
    seen = (keys <= queries) & (queries < tl.load(ends + keys))
    if WINDOW:
        seen &= tl.load(positions + queries) - tl.load(positions + keys) < WINDOW
    return seen


@triton.jit
def _keys_and_values(
    x, tokens, QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr
):
    at = tokens * (QUERIES + 2 * KEYS) + QUERIES + tl.program_id(1) // (QUERIES // KEYS)
    return _heads(x, at, SIZE, WIDE), _heads(x, at + KEYS, SIZE, WIDE)


@triton.jit
def over_tree(
    x, ends, positions, blocks, counts, out, log_totals, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each block of tokens and query head. It reads the first `counts` of its `blocks`."""
    block, head = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    queries = _heads(x, tokens * (QUERIES + 2 * KEYS) + head, SIZE, WIDE)
    peak, total, result = _empty_softmax(BLOCK, WIDE)
    for index in range(tl.load(counts + block)):
        earlier = tl.load(blocks + block * tl.num_programs(0) + index) * BLOCK + tl.arange(0, BLOCK)
        keys, values = _keys_and_values(x, earlier, QUERIES, KEYS, SIZE, WIDE)
        seen = _is_ancestor(earlier[None, :], tokens[:, None], ends, positions, WINDOW)
        peak, total, result = _add_block(
            _dot(queries, tl.trans(keys)) * scale, seen, values, peak, total, result
        )
    _write(out, tokens * QUERIES + head, result / total[:, None], tokens >= 0, SIZE, WIDE)
    tl.store(log_totals + tokens * QUERIES + head, peak + tl.log(total))


@triton.jit
def over_tree_to_queries(
    x, ends, positions, blocks, counts, out, log_totals, grad, means, of_x, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradient of the queries. It also writes `means`: the mean gradient of each query's weights."""
    block, head = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    in_x, at = tokens * (QUERIES + 2 * KEYS) + head, tokens * QUERIES + head
    queries, of_out = _heads(x, in_x, SIZE, WIDE), _heads(grad, at, SIZE, WIDE)
    mean = tl.sum(_heads(out, at, SIZE, WIDE).to(tl.float32) * of_out.to(tl.float32), 1)
    log_total, result = tl.load(log_totals + at), tl.zeros([BLOCK, WIDE], tl.float32)
    for index in range(tl.load(counts + block)):
        earlier = tl.load(blocks + block * tl.num_programs(0) + index) * BLOCK + tl.arange(0, BLOCK)
        keys, values = _keys_and_values(x, earlier, QUERIES, KEYS, SIZE, WIDE)
        seen = _is_ancestor(earlier[None, :], tokens[:, None], ends, positions, WINDOW)
        scores = _dot(queries, tl.trans(keys)) * scale - log_total[:, None]
        weights = tl.exp(tl.where(seen, scores, -float("inf")))
        result += _dot(weights * (_dot(of_out, tl.trans(values)) - mean[:, None]), keys)
    _write(of_x, in_x, result * scale, tokens >= 0, SIZE, WIDE)
    tl.store(means + at, mean)


@triton.jit
def over_tree_to_keys(
    x, ends, positions, log_totals, grad, means, of_memory, scale,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradient of the keys and values, for each query head apart. Without atomics it is repeatable."""
    block, head = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    keys, values = _keys_and_values(x, tokens, QUERIES, KEYS, SIZE, WIDE)
    of_keys, of_values = tl.zeros([BLOCK, WIDE], tl.float32), tl.zeros([BLOCK, WIDE], tl.float32)
    for start in range(block * BLOCK, tl.max(tl.load(ends + tokens)), BLOCK):
        later = start + tl.arange(0, BLOCK)
        at = later * QUERIES + head
        queries = _heads(x, later * (QUERIES + 2 * KEYS) + head, SIZE, WIDE)
        of_out = _heads(grad, at, SIZE, WIDE)
        seen = _is_ancestor(tokens[:, None], later[None, :], ends, positions, WINDOW)
        scores = _dot(keys, tl.trans(queries)) * scale - tl.load(log_totals + at)[None, :]
        weights = tl.exp(tl.where(seen, scores, -float("inf")))
        of_values += _dot(weights, of_out)
        of_keys += _dot(weights * (_dot(values, tl.trans(of_out)) - tl.load(means + at)[None, :]), queries)
    _write(of_memory, tokens * 2 * QUERIES + head, of_keys * scale, tokens >= 0, SIZE, WIDE)
    _write(of_memory, (tokens * 2 + 1) * QUERIES + head, of_values, tokens >= 0, SIZE, WIDE)
