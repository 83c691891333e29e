// The steps between matrix multiplications, each as one pass over its rows.
#include <vector>

#include "numbers.h"

#define EACH_ROW _Pragma("omp parallel for if (rows * width > 32768)") for (Index row = 0; row < rows; row++)
#define EACH(i, count) _Pragma("omp simd") for (Index i = 0; i < (count); i++)

static Vector load(const float* x) { return *(const Vector*)x; }

static Vector load(const bfloat16* x) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    return (Vector)(__builtin_convertvector(*(const Halves*)x, Words) << 16);
}

static float total(Vector values) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Index i = 0; i < LANES; i++) sum += ((float*)&values)[i];
    return sum;
}

static float inverse_rms(const float* x, Index width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Index i = 0; i < width; i++) squares += x[i] * x[i];
    return 1 / __builtin_sqrtf(squares / width + epsilon);
}

static float sigmoid(float x) { return 1 / (1 + bounded_exp(-x)); }

// Dimension i of a head turns together with dimension i + size / 2.
template <class From, class To>
static void rotate(const From* x, To* out, const float* cos, const float* sin, float direction, Index rows,
                   Index width, Index turned, Index size) {
    Index half = size / 2;
    EACH_ROW {
        const float *c = cos + row * size, *s = sin + row * size + half;
        for (Index head = row * width; head < row * width + turned; head += size) EACH(i, half) {
            float first = x[head + i], second = x[head + half + i];
            out[head + i] = first * c[i] - second * s[i] * direction;
            out[head + half + i] = second * c[i] + first * s[i] * direction;
        }
        EACH(i, width - turned) out[row * width + turned + i] = x[row * width + turned + i];
    }
}

// The rows share each weight that is read, and keep their sums in registers.
template <Index Rows>
static void add_lora_to(const Stored* x, const Stored* down, const Stored* up, Stored* out, Index inputs,
                        Index rank, Index width) {
    std::vector<float> input(x, x + Rows * inputs), low(rank * Rows);
    Index whole = inputs / LANES * LANES;
    for (Index k = 0; k < rank; k++) {
        Vector sums[Rows] = {};
        for (Index i = 0; i < whole; i += LANES) {
            Vector weights = load(down + k * inputs + i);
            EACH_OF(row, Rows) sums[row] += weights * load(&input[row * inputs + i]);
        }
        EACH_OF(row, Rows) {
            low[k * Rows + row] = total(sums[row]);
            for (Index i = whole; i < inputs; i++) low[k * Rows + row] += input[row * inputs + i] * down[k * inputs + i];
        }
    }
    Index i = 0;
    for (; i + 2 * LANES <= width; i += 2 * LANES) {
        Vector sums[Rows][2] = {};
        for (Index k = 0; k < rank; k++) {
            Vector weights[2] = {load(up + k * width + i), load(up + k * width + i + LANES)};
            EACH_OF(row, Rows) EACH_OF(half, 2) sums[row][half] += low[k * Rows + row] * weights[half];
        }
        EACH_OF(row, Rows) {
            Stored* at = out + row * width + i;
            EACH(j, 2 * LANES) at[j] = at[j] + ((float*)sums[row])[j];
        }
    }
    for (; i < width; i++) EACH_OF(row, Rows) {
        float sum = out[row * width + i];
        for (Index k = 0; k < rank; k++) sum += low[k * Rows + row] * up[k * width + i];
        out[row * width + i] = sum;
    }
}

extern "C" {

void norm(const float* x, const float* weight, float epsilon, Stored* out, Index rows, Index width) {
    EACH_ROW {
        float scale = inverse_rms(x + row * width, width, epsilon);
        EACH(i, width) out[row * width + i] = x[row * width + i] * scale * weight[i];
    }
}

void norm_backward(const float* x, const float* weight, float epsilon, const Stored* grad, float* out,
                   Index rows, Index width) {
    EACH_ROW {
        Index at = row * width;
        float scale = inverse_rms(x + at, width, epsilon), along = 0;
#pragma omp simd reduction(+ : along)
        for (Index i = 0; i < width; i++) along += grad[at + i] * weight[i] * x[at + i];
        along *= scale * scale / width;
        EACH(i, width) out[at + i] = (grad[at + i] * weight[i] - x[at + i] * along) * scale;
    }
}

void swiglu(const Stored* x, Stored* out, Index rows, Index width) {
    EACH_ROW {
        const Stored *gate = x + 2 * row * width, *up = gate + width;
        EACH(i, width) out[row * width + i] = gate[i] * sigmoid(gate[i]) * up[i];
    }
}

void swiglu_backward(const Stored* x, const Stored* grad, Stored* out, Index rows, Index width) {
    EACH_ROW {
        const Stored *gate = x + 2 * row * width, *up = gate + width;
        EACH(i, width) {
            float open = sigmoid(gate[i]), passed = grad[row * width + i] * open;
            out[2 * row * width + i] = passed * up[i] * (1 + gate[i] * (1 - open));
            out[2 * row * width + width + i] = passed * gate[i];
        }
    }
}

// out += x @ down.T @ up, for a few rows. `down` is (rank, inputs), and `up` is (rank, width).
void add_lora(const Stored* x, const Stored* down, const Stored* up, Stored* out, Index rows, Index inputs,
              Index rank, Index width) {
#pragma omp parallel for if (rows > 4)
    for (Index row = 0; row < rows; row += 4) {
        Index left = rows - row;
        auto add = left > 3 ? add_lora_to<4> : left > 2 ? add_lora_to<3> : left > 1 ? add_lora_to<2> : add_lora_to<1>;
        add(x + row * inputs, down, up, out + row * width, inputs, rank, width);
    }
}

void rotary(const Stored* x, float* out, const float* cos, const float* sin, Index rows, Index width,
            Index turned, Index size) {
    rotate(x, out, cos, sin, 1, rows, width, turned, size);
}

void rotary_backward(const float* grad, Stored* out, const float* cos, const float* sin, Index rows,
                     Index width, Index turned, Index size) {
    rotate(grad, out, cos, sin, -1, rows, width, turned, size);
}
}
