/* Sixteen-byte vectors, which the compiler maps to SSE2, NEON or plain code. */
#define WIDTH 16
#define TARGET
#include "summers.inc"

static int is_supported(void) { return 1; }

const InstructionSet PORTABLE = INSTRUCTION_SET("portable", is_supported);
