// Turns a block of keys that lie one after another into the order that attention multiplies.
#pragma once
#include "vector.h"

#if defined(LC_AVX2) || defined(LC_AVX512)
enum { TRANSPOSED = 8 }; // features at once

// Eight features of eight keys. Loads put keys n and n + 4 in one register, which leaves two rounds of shuffles.
LC_INLINE void transpose_piece(const float *rows, int64_t stride, float *out) {
    LC_UNROLL for (int half = 0; half < 8; half += 4) {
        __m256 keys[4], pairs[4];
        LC_UNROLL for (int n = 0; n < 4; n++) {
            const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows + n * stride + half));
            keys[n] = _mm256_insertf128_ps(low, _mm_loadu_ps(rows + (n + 4) * stride + half), 1);
        }
        LC_UNROLL for (int n = 0; n < 4; n += 2)
            pairs[n] = _mm256_unpacklo_ps(keys[n], keys[n + 1]), pairs[n + 1] = _mm256_unpackhi_ps(keys[n], keys[n + 1]);
        LC_UNROLL for (int n = 0; n < 2; n++) {
            float *const feature = out + (half + 2 * n) * LC_KEY_BLOCK;
            _mm256_storeu_ps(feature, _mm256_shuffle_ps(pairs[n], pairs[n + 2], 0x44));
            _mm256_storeu_ps(feature + LC_KEY_BLOCK, _mm256_shuffle_ps(pairs[n], pairs[n + 2], 0xee));
        }
    }
}
#else
enum { TRANSPOSED = 4 };

LC_INLINE void transpose_piece(const float *restrict rows, int64_t stride, float *restrict out) {
    LC_UNROLL for (int key = 0; key < TRANSPOSED; key++)
        LC_UNROLL for (int j = 0; j < TRANSPOSED; j++) out[j * LC_KEY_BLOCK + key] = rows[key * stride + j];
}
#endif

// rows[LC_KEY_BLOCK][features] to tile[features][LC_KEY_BLOCK].
static void transpose_keys(const float *rows, int32_t features, float *tile) {
    const int32_t whole = features / TRANSPOSED * TRANSPOSED;
    for (int32_t j = 0; j < whole; j += TRANSPOSED)
        for (int32_t key = 0; key < LC_KEY_BLOCK; key += TRANSPOSED)
            transpose_piece(rows + key * features + j, features, tile + j * LC_KEY_BLOCK + key);
    for (int32_t j = whole; j < features; j++)
        for (int32_t key = 0; key < LC_KEY_BLOCK; key++) tile[j * LC_KEY_BLOCK + key] = rows[key * features + j];
}
