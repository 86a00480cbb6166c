#if defined(__x86_64__)
#include <immintrin.h>

#define WIDTH 32
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define MIN_FLOATS _mm256_min_ps
#define MAX_FLOATS _mm256_max_ps
#define MIN_DOUBLES _mm256_min_pd
#define MAX_DOUBLES _mm256_max_pd
#define LOAD_HALVES(data, a, b)                                     \
    (a = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(data))), \
     b = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(data + 16))))
#include "summers.inc"

/* F16C is older than AVX2 and comes with it, and not every compiler can ask for it by name. */
static int is_supported(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const InstructionSet AVX2 = INSTRUCTION_SET("avx2", is_supported);
#endif
