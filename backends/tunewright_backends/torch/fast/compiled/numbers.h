// The number types of the kernels. They compute in float32, and read and write the model's precision.
#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#endif

#include <algorithm>
#include <bit>
#include <cstdint>

using Index = int64_t;

#ifdef __AVX512F__
constexpr Index LANES = 16, REGISTERS = 32;
#else
constexpr Index LANES = 8, REGISTERS = 16;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Unrolled, so that what it indexes stays in registers.
#define EACH_OF(i, count) _Pragma("GCC unroll 8") for (Index i = 0; i < (count); i++)

struct bfloat16 {
    uint16_t bits;
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
    void operator=(float value) {  // rounds to the nearest, ties to even
        uint32_t whole = std::bit_cast<uint32_t>(value);
        bits = (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
    }
};
using float32 = float;
using Stored = DTYPE;  // set on the compiler's command line

// Declared by hand, since math.h offers glibc's vector version only under -ffast-math.
// On ARM it has one from version 2.38 on.
#if defined(__GLIBC__) && (defined(__x86_64__) || (defined(__aarch64__) && __GLIBC_MINOR__ >= 38))
extern "C" __attribute__((simd("notinbranch"), const)) float expf(float) noexcept;
#else
#include <math.h>
#endif

// Outside these bounds expf takes a slow path, and its results make slow subnormal products.
inline float bounded_exp(float x) {
    float value = expf(x < -60 ? -60 : x > 60 ? 60 : x);
    return x < -60 ? 0 : value;
}
