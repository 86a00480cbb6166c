/* The loop of the checksum that kernels/checksum.py defines. The compiler makes vector code of it for TARGET. */

TARGET static inline uint64_t weight_of(uint32_t word)
{
    uint32_t mixed = (word + 1) * 0x9E3779B1u;
    mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6Du;
    return (mixed ^ mixed >> 13) | 1;
}

/* `step` and `spacing` are constants where the elements are adjacent, which is what allows vector loads. */
#define HASH_WORDS(Word, start, step, first, spacing, count)                   \
    for (int64_t i = 0; i < (count); i++) {                                    \
        Word bits;                                                             \
        memcpy(&bits, (start) + i * (step), sizeof bits);                      \
        sum += bits * weight_of((uint32_t)(first) + (uint32_t)i * (spacing));  \
    }

#define HASH_ELEMENTS(Word)                                                    \
    if (stride == 1) {                                                         \
        HASH_WORDS(Word, data, (int64_t)sizeof(Word), first, 1, count)         \
    } else {                                                                   \
        HASH_WORDS(Word, data, stride * (int64_t)sizeof(Word), first, 1, count) \
    }

TARGET static uint64_t hash_run(const char *data, size_t width, int64_t stride, int64_t first, int64_t count)
{
    uint64_t sum = 0;
    if (width == 1) {
        HASH_ELEMENTS(uint8_t)
    } else if (width == 2) {
        HASH_ELEMENTS(uint16_t)
    } else if (width == 4) {
        HASH_ELEMENTS(uint32_t)
    } else if (stride == 1) {
        HASH_WORDS(uint32_t, data, 4, 2 * first, 1, 2 * count)
    } else {
        HASH_WORDS(uint32_t, data, 8 * stride, 2 * first, 2, count)
        HASH_WORDS(uint32_t, data + 4, 8 * stride, 2 * first + 1, 2, count)
    }
    return sum;
}
