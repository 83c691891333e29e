// The steps between matrix multiplications, each as one pass over its rows.
#include <vector>

#include "numbers.h"

#define EACH_ROW _Pragma("omp parallel for if (rows * width > 32768)") for (Index row = 0; row < rows; row++)
#define EACH(i, count) _Pragma("omp simd") for (Index i = 0; i < (count); i++)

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
#pragma omp parallel for if (rows > 1)
    for (Index row = 0; row < rows; row++) {
        std::vector<float> input(x + row * inputs, x + (row + 1) * inputs);
        std::vector<float> sums(out + row * width, out + (row + 1) * width);
        for (Index k = 0; k < rank; k++) {
            float low = 0;
#pragma omp simd reduction(+ : low)
            for (Index i = 0; i < inputs; i++) low += input[i] * down[k * inputs + i];
            EACH(i, width) sums[i] += low * up[k * width + i];
        }
        EACH(i, width) out[row * width + i] = sums[i];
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
