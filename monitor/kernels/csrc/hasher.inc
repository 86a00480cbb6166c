/* The inner loop of the checksum. The compiler makes vector code of it for TARGET. */

#define WEIGH(Word, step)                                \
    for (int64_t i = 0; i < count; i++) {                \
        Word bits;                                       \
        memcpy(&bits, data + i * (step), sizeof bits);   \
        sum += (uint64_t)bits * weights[i];              \
    }

/* Only a constant step allows vector loads. */
#define WEIGH_WORDS(Word)                   \
    if (step == (int64_t)sizeof(Word)) {    \
        WEIGH(Word, (int64_t)sizeof(Word))  \
    } else {                                \
        WEIGH(Word, step)                   \
    }

TARGET static uint64_t weigh(const char *data, size_t width, int64_t step, const uint32_t *weights, int64_t count)
{
    uint64_t sum = 0;
    if (width == 1) {
        WEIGH_WORDS(uint8_t)
    } else if (width == 2) {
        WEIGH_WORDS(uint16_t)
    } else {
        WEIGH_WORDS(uint32_t)
    }
    return sum;
}
