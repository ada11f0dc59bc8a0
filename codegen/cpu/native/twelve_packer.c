// The packer of 12-bit weights. A row's length is a multiple of 8.
#include <stddef.h>
#include <string.h>

#include "twelve_bits.h"
#include "twelve_packer.h"

enum { ROWS = 16, ESCAPED = 16 };

// Chooses a panel's table, and gives how many weights it leaves out.
static int64_t choose_table(const uint8_t *rows, int64_t weights, int8_t *table) {
    uint32_t parts[8][256] = {{0}}, counts[256] = {0}; // a single count would often wait for its own last store
    for (int64_t at = 0; at < weights; at += 8)
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) parts[i][rows[2 * (at + i) + 1]]++;
    for (int i = 0; i < 8; i++)
        for (int high = 0; high < 256; high++) counts[high] += parts[i][high];
    uint8_t seen[256] = {0};
    int kinds = 0;
    for (int high = 0; high < 256; high++)
        if (counts[high]) seen[kinds++] = (uint8_t)high;
    for (int entry = 0; entry < 16; entry++) {
        int best = seen[0];
        for (int i = 1; i < kinds; i++) best = counts[seen[i]] > counts[best] ? seen[i] : best;
        table[entry] = (int8_t)best, weights -= counts[best], counts[best] = 0;
    }
    return weights;
}

static int64_t spilled(int64_t escapes) { return escapes < NEAR_ESCAPES ? 0 : (escapes + 1) * (int64_t)sizeof(escape); }

void lc_survey(const uint8_t *rows, int64_t count, int64_t inputs, int64_t *found) {
    for (int8_t table[16]; count > 0; count -= ROWS, rows += 2 * ROWS * inputs) {
        int64_t escapes = choose_table(rows, (count < ROWS ? count : ROWS) * inputs, table);
        found[0] += escapes, found[1] += spilled(escapes);
    }
}

// Gives whether any weight escapes. The rows that a panel lacks are left as they are.
static int pack_block(const uint8_t *rows, int count, int64_t inputs, const uint8_t *index, uint8_t *block) {
    int seen = 0;
    for (int r = 0; r < count; r++, rows += 2 * inputs) {
        uint8_t *row = block + place_in_quad(r, 0);
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
            const int first = index[rows[2 * k + 1]], second = index[rows[2 * k + 9]], at = place_in_quad(0, k);
            row[at] = (uint8_t)(first % 16 | second << 4);
            row[QUAD + at] = rows[2 * k], row[2 * QUAD + at] = rows[2 * k + 8];
            seen |= first | second;
        }
    }
    return seen & ESCAPED;
}

static void pack_panel(const uint8_t *rows, int count, int64_t inputs, uint8_t *panel, escape *list) {
    uint8_t index[256];
    memset(index, ESCAPED, sizeof index);
    for (int entry = 0; entry < 16; entry++) index[(uint8_t)((twelve_header *)panel)->table[entry]] = (uint8_t)entry;
    uint32_t offset = sizeof(twelve_header);
    for (int64_t done = 0; done < inputs; done += 8, rows += 16, offset += TWELVE_BLOCK) {
        if (!pack_block(rows, count, inputs, index, panel + offset)) continue;
        for (int k = 0; k < 8; k++)
            for (int r = 0; r < count; r++) {
                const uint8_t high = rows[2 * (r * inputs + k) + 1];
                if (index[high] == ESCAPED) *list++ = (offset + QUAD * (1 + k / 4) + place_in_quad(r, k % 4)) << 8 | high;
            }
    }
    *list = END_OF_LIST;
}

int32_t lc_pack(const uint8_t *rows, int64_t count, int64_t inputs, uint8_t *panel, uint8_t *spill, int64_t room,
                int64_t distance) {
    const int64_t panel_bytes = sizeof(twelve_header) + inputs / 8 * TWELVE_BLOCK;
    for (; count > 0; count -= ROWS, rows += 2 * ROWS * inputs, panel += panel_bytes, distance -= panel_bytes) {
        twelve_header *header = (twelve_header *)panel;
        const int own = count < ROWS ? (int)count : ROWS;
        const int64_t bytes = spilled(choose_table(rows, own * inputs, header->table));
        if ((room -= bytes) < 0) return 0;
        header->list = bytes ? distance : (int64_t)offsetof(twelve_header, near);
        pack_panel(rows, own, inputs, panel, bytes ? (escape *)spill : header->near);
        spill += bytes, distance += bytes;
    }
    return 1;
}
