// Attention over the tiles of tiles.py. Keys and values are read where they lie, so nothing is gathered.
#include <vector>

#include "numbers.h"

constexpr Index CACHE_LINE = 16;  // in floats
constexpr Index BLOCK = 48;  // query heads that are computed together

// c(i) += a(i, k) * b(k) for all k, on as many rows and columns of c as fit into the registers.
template <Index Rows, Index Vectors>
static void multiply_part(Index row, Index column, Index depth, auto a, auto b, auto c) {
    Vector sums[Rows][Vectors] = {};
    for (Index k = 0; k < depth; k++)
        EACH_OF(i, Rows) EACH_OF(j, Vectors) sums[i][j] += a(row + i, k) * ((Vector*)(b(k) + column))[j];
    EACH_OF(i, Rows) EACH_OF(j, Vectors) ((Vector*)(c(row + i) + column))[j] += sums[i][j];
}

// Matrix multiplication. `a` gives elements, while `b` and `c` give rows, whose width is a multiple of LANES.
template <Index Rows = 6>
static void multiply(Index rows, Index depth, Index width, auto a, auto b, auto c, Index row = 0) {
    for (; row + Rows <= rows; row += Rows)
        for (Index column = 0; column < width;) {
            Index left = (width - column) / LANES;
            Index vectors = left % 3 == 0 && 3 * Rows + 4 < REGISTERS ? 3 : std::min<Index>(left, 2);
            if (vectors == 3) multiply_part<Rows, 3>(row, column, depth, a, b, c);
            if (vectors == 2) multiply_part<Rows, 2>(row, column, depth, a, b, c);
            if (vectors == 1) multiply_part<Rows, 1>(row, column, depth, a, b, c);
            column += vectors * LANES;
        }
    if constexpr (Rows > 1) multiply<Rows - 1>(rows, depth, width, a, b, c, row);
}

struct Tile {
    Index first_query, queries, first_key, keys, first_mask;
};

// The same fields as `Layout` in attention.py.
struct Layout {
    Index tile_count, heads, key_heads, size;
    const Tile* tiles;
    const Index* slots;  // each tile's keys
    const bool* masks;   // each tile's (queries, keys)
    float scale;
};

struct Matrix {
    struct alignas(4 * LANES) Aligned { float lanes[LANES]; };  // a load across two cache lines costs double
    std::vector<Aligned> values;
    Index width;
    void reset(Index rows, Index columns) {
        values.resize(std::max<size_t>(values.size(), rows * (width = columns) / LANES));
        std::fill_n((*this)[0], rows * width, 0);
    }
    float* operator[](Index row) { return (float*)values.data() + row * width; }
};

// Up to BLOCK query heads of a tile that share a key head, with the keys that any of them sees.
// Scores are (keys, queries), so that a softmax runs down the columns, a vector at a time.
struct Block {
    Index count, width, size;
    Index heads[BLOCK], tokens[BLOCK];  // of each column
    std::vector<Index> seen;            // the keys, as indices into the layout's slots
    std::vector<const float*> keys;
    Index to_value;  // from a key to its value
    Matrix queries, transposed, weights;

    // The product of each seen key or value with each of `rows`, added to `out`.
    void add_dots(Index offset, Matrix& rows, Matrix& out) {
        transposed.reset(size, width);
        for (Index q = 0; q < count; q++)
            for (Index d = 0; d < size; d++) transposed[d][q] = rows[q][d];
        multiply(keys.size(), size, width, [&](Index k, Index d) { return keys[k][offset + d]; },
                 [&](Index d) { return transposed[d]; }, [&](Index k) { return out[k]; });
    }

    // For each query, the sum of the seen keys or values, weighted by its column of `by`.
    void mix(Index offset, Matrix& by, Matrix& out) {
        out.reset(count, size);
        multiply(count, keys.size(), size, [&](Index q, Index k) { return by[k][q]; },
                 [&](Index k) { return keys[k] + offset; }, [&](Index q) { return out[q]; });
    }

    void softmax() {
        float most[BLOCK], sum[BLOCK] = {};
        std::fill_n(most, BLOCK, -3e38f);
        each_score(weights, [&](float& score, Index q) { most[q] = score > most[q] ? score : most[q]; });
        each_score(weights, [&](float& score, Index q) { sum[q] += score = bounded_exp(score - most[q]); });
        for (Index q = 0; q < width; q++) sum[q] = 1 / sum[q];
        each_score(weights, [&](float& score, Index q) { score *= sum[q]; });
    }

    void each_score(Matrix& scores, auto change) {
        for (float* row = scores[0]; row < scores[0] + keys.size() * width; row += width)
#pragma omp simd simdlen(LANES)
            for (Index q = 0; q < width; q++) change(row[q], q);
    }
};

// Computes the attention weights of every block, and hands it to `use`. One thread takes all blocks of a tile
// and key head, so sums come out the same on any number of threads.
static void each_block(const Layout& layout, const float* heads, const float* memory, Index slot_stride,
                       auto use) {
    Index size = layout.size, sharing = layout.heads / layout.key_heads;
    Index token_stride = (layout.heads + 2 * layout.key_heads) * size;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Index index = 0; index < layout.tile_count; index++)
        for (Index key_head = 0; key_head < layout.key_heads; key_head++) {
            static thread_local Block kept;
            Block& block = kept;
            const Tile& tile = layout.tiles[index];
            block.size = size, block.to_value = layout.key_heads * size;
            for (Index start = 0; start < tile.queries * sharing; start += BLOCK) {
                Index count = block.count = std::min(BLOCK, tile.queries * sharing - start);
                const bool* masks[BLOCK];
                block.width = (count + LANES - 1) / LANES * LANES;
                block.queries.reset(count, size);
                for (Index q = 0; q < count; q++) {
                    masks[q] = layout.masks + tile.first_mask + (start + q) / sharing * tile.keys;
                    block.tokens[q] = tile.first_query + (start + q) / sharing;
                    block.heads[q] = key_head * sharing + (start + q) % sharing;
                    const float* query = heads + block.tokens[q] * token_stride + block.heads[q] * size;
                    for (Index d = 0; d < size; d++) block.queries[q][d] = query[d] * layout.scale;
                }
                std::vector<uint8_t> watchers(tile.keys);
                for (Index q = 0; q < count; q++)
#pragma omp simd
                    for (Index k = 0; k < tile.keys; k++) watchers[k] += ((const uint8_t*)masks[q])[k];
                block.seen.clear(), block.keys.clear();
                for (Index k = tile.first_key; k < tile.first_key + tile.keys; k++)
                    if (watchers[k - tile.first_key]) {
                        block.seen.push_back(k);
                        block.keys.push_back(memory + layout.slots[k] * slot_stride + key_head * size);
                        // A decoding step reads each slot once, and would wait for memory at every key.
                        for (Index d = 0; count < BLOCK && d < size; d += CACHE_LINE) {
                            __builtin_prefetch(block.keys.back() + d, 0, 2);
                            __builtin_prefetch(block.keys.back() + block.to_value + d, 0, 2);
                        }
                    }
                block.weights.reset(block.seen.size(), block.width);
                for (size_t row = 0; row < block.seen.size(); row++)
                    if (Index k = block.seen[row] - tile.first_key; watchers[k] < count)
                        for (Index q = 0; q < count; q++) block.weights[row][q] = masks[q][k] ? 0 : -1e30f;
                block.add_dots(0, block.queries, block.weights);
                block.softmax();
                use(block, key_head);
            }
        }
}

extern "C" {

// `heads` is (tokens, queries then keys then values, size), and a slot of `memory` is (2, key heads, size).
void attend(const Layout* layout, const float* heads, const float* memory, Index slot_stride, Stored* out) {
    each_block(*layout, heads, memory, slot_stride, [&](Block& block, Index) {
        static thread_local Matrix mixed;
        block.mix(block.to_value, block.weights, mixed);
        for (Index q = 0; q < block.count; q++) {
            Index head = block.tokens[q] * layout->heads + block.heads[q];
            std::copy_n(mixed[q], block.size, out + head * block.size);
        }
    });
}

// Writes the queries' part of `of_heads`, and adds to `of_read`, which has a slot for each key of each tile.
void attend_backward(const Layout* layout, const float* heads, const Stored* grad, float* of_heads,
                     float* of_read) {
    Index size = layout->size, all_heads = layout->heads + 2 * layout->key_heads;
    const float* memory = heads + layout->heads * size;
    each_block(*layout, heads, memory, all_heads * size, [&](Block& block, Index key_head) {
        static thread_local Matrix of_outputs, of_scores, of_queries;
        auto add_to_read = [&](Index offset, Matrix& by, Matrix& rows) {
            float* first = of_read + offset + key_head * size;
            multiply(block.seen.size(), block.count, size, [&](Index k, Index q) { return by[k][q]; },
                     [&](Index q) { return rows[q]; },
                     [&](Index k) { return first + block.seen[k] * 2 * block.to_value; });
        };
        of_outputs.reset(block.count, size);
        for (Index q = 0; q < block.count; q++) {
            Index head = block.tokens[q] * layout->heads + block.heads[q];
            std::copy_n(grad + head * size, size, of_outputs[q]);
        }
        add_to_read(block.to_value, block.weights, of_outputs);

        of_scores.reset(block.seen.size(), block.width);
        block.add_dots(block.to_value, of_outputs, of_scores);
        float mean[BLOCK] = {}, *weights = block.weights[0], *scores = of_scores[0];
        block.each_score(of_scores, [&](float& x, Index q) { mean[q] += x * weights[&x - scores]; });
        block.each_score(of_scores, [&](float& x, Index q) { x = (x - mean[q]) * weights[&x - scores]; });
        add_to_read(0, of_scores, block.queries);

        block.mix(0, of_scores, of_queries);
        for (Index q = 0; q < block.count; q++) {
            float* out = of_heads + (block.tokens[q] * all_heads + block.heads[q]) * size;
            for (Index d = 0; d < size; d++) out[d] = of_queries[q][d] * layout->scale;
        }
    });
}
}
