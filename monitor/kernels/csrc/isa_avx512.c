#if defined(__x86_64__)
#include <immintrin.h>

#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512dq")))
#define MIN_FLOATS _mm512_min_ps
#define MAX_FLOATS _mm512_max_ps
#define MIN_DOUBLES _mm512_min_pd
#define MAX_DOUBLES _mm512_max_pd
#define COUNT_INTS_BELOW(counts, ints, limit)                                                                  \
    ((Ints)_mm512_mask_sub_epi32((__m512i)(counts), _mm512_cmplt_epi32_mask((__m512i)(ints), (__m512i)(limit)), \
                                 (__m512i)(counts), _mm512_set1_epi32(-1)))
#define LOAD_HALVES(data, a, b)                                        \
    (a = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(data))), \
     b = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(data + 32))))
#include "summers.inc"

static int is_supported(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
}

const InstructionSet AVX512 = INSTRUCTION_SET("avx512", is_supported);
#endif
