// The layout of a panel of bf16 weights in 12 bits each, without loss.
//
// A weight keeps its low byte. Its high byte, the sign and most of the exponent, becomes an index into a table of the
// panel's 16 commonest. Any other high byte is an escape, which a list gives.
//
// A panel is a header, and a block for each 8 inputs. A block is 64 bytes of indices, and two quads of 64 low bytes,
// each for 4 inputs. The first quad's indices are the low nibbles.
#pragma once
#include <stdint.h>

enum { QUAD = 64, TWELVE_BLOCK = 3 * QUAD, NEAR_ESCAPES = 10 };

// The offset of a weight's low byte in its panel, times 256, plus its high byte. A list goes quad by quad.
typedef uint32_t escape;
#define END_OF_LIST UINT32_MAX

typedef struct {
    int8_t table[16];
    int64_t list; // its offset from the panel: that of `near` if it fits there, or else it spills past the last panel
    escape near[NEAR_ESCAPES];
} twelve_header;

// Of input k of a row. `vi_zip` then gives each row's lane a pair of weights, as in plain bf16.
static inline int place_in_quad(int row, int k) { return row / 4 * 16 + k / 2 * 8 + row % 4 * 2 + k % 2; }
