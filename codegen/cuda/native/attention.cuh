// Attention, a block of 32 keys at a time, with an online softmax.
//
// An entry is one query position, and a line is one of its heads. A thread block takes K::RUN entries and one key
// head, so all of their lines share each block of keys. With one entry a run, the keys are also split along the
// grid's y axis, and the thread block that finishes a query's last share merges them all.
#pragma once
#include "lines.cuh"

struct lc_extent {
    int32_t pos, first, end; // the keys first..end - 1 are seen
};

// Widens ROWS rows of COLUMNS f16 values, `stride` apart, into a tile, with 16-byte loads.
template <int ROWS, int COLUMNS, class Team> LC_INLINE void lc_widen(Team team, const uint16_t *from, int stride, float *tile) {
    for (int i = 8 * team.id; i < ROWS * COLUMNS; i += 8 * Team::SIZE) {
        const uint4 words = *(const uint4 *)(from + i / COLUMNS * stride + i % COLUMNS);
        using H = lc_format_f16;
        *(float4 *)(tile + i) = make_float4(H::low(words.x), H::high(words.x), H::low(words.y), H::high(words.y));
        *(float4 *)(tile + i + 4) = make_float4(H::low(words.z), H::high(words.z), H::low(words.w), H::high(words.w));
    }
}

template <class K> struct lc_attender {
    static constexpr int LINES = K::RUN * K::GROUP, WARPS = K::THREADS / 32;
    static constexpr int TILE = LINES < 4 * WARPS ? lc_pieces(LINES, WARPS) : 4; // the lines that a warp takes together
    static constexpr int PARTIAL = K::WIDTH + 2;

    lc_team<K::THREADS> team;
    const lc_row *rows;
    char *memory;
    lc_site site;
    int first, count; // the entries

    LC_INLINE float *floats(int offset) const { return (float *)(memory + offset); }
    LC_INLINE lc_extent *extents() const { return (lc_extent *)(memory + K::AT_EXTENTS); }

    // Gives the keys that any of the entries sees.
    LC_INLINE lc_extent begin() {
        lc_extent all = {0, INT32_MAX, 0};
        for (int i = 0; i < count; i++) {
            int32_t pos, length;
            site.visit<K::ITEMS>(rows, first + i);
            site.ports[0] = &pos, site.ports[1] = &length;
            K::extent(lc_alone{}, site);
            int64_t from = K::WINDOW ? lc_most(0, pos - K::WINDOW + 1) : 0;
            int64_t end = lc_least(K::CAUSAL ? lc_least(length, (int64_t)pos + 1) : length, K::WINDOW ? pos + K::WINDOW : length);
            const lc_extent seen = from < end ? lc_extent{pos, (int32_t)from, (int32_t)end} : lc_extent{pos, 0, 0};
            if (seen.end) all = {0, min(all.first, seen.first), max(all.end, seen.end)};
            if (team.id == 0) extents()[i] = seen;
            site.ports[0] = floats(K::AT_QUERIES) + i * K::GROUP * K::FEATURES, site.ports[1] = floats(K::AT_SINKS) + i * K::GROUP;
            K::query(team, site);
        }
        for (int i = team.id; i < LINES * K::WIDTH; i += K::THREADS) floats(K::AT_MIXED)[i] = 0;
        for (int line = team.id; line < LINES; line += K::THREADS) floats(K::AT_LARGEST)[line] = -INFINITY, floats(K::AT_TOTALS)[line] = 0;
        team.sync();
        return all.end ? all : lc_extent{};
    }

    // Each lane scores one key against the warp's lines.
    LC_INLINE void score(const int (&lines)[TILE], float (&scores)[TILE]) const {
        const float *keys = floats(K::AT_KEYS) + team.id % 32, *queries = floats(K::AT_QUERIES);
        constexpr int STEP = K::FEATURES % 4 ? 1 : 4;
#pragma unroll 4
        for (int j = 0; j < K::FEATURES; j += STEP) {
#pragma unroll
            for (int t = 0; t < TILE; t++) {
                const float *q = queries + lines[t] * K::FEATURES + j, *k = keys + 32 * j;
                if constexpr (STEP == 1) scores[t] = fmaf(*q, *k, scores[t]);
                else {
                    const float4 four = *(const float4 *)q;
                    scores[t] = fmaf(four.x, k[0], fmaf(four.y, k[32], fmaf(four.z, k[64], fmaf(four.w, k[96], scores[t]))));
                }
            }
        }
    }

    // A warp's lines against the loaded block of keys.
    LC_INLINE void attend(int block, int line) {
        const int lane = team.id % 32, key = block * LC_KEY_BLOCK + lane, live = min(TILE, count * K::GROUP - line);
        float *const weights = floats(K::AT_WEIGHTS) + team.id / 32 * 4 * 32; // [key][4]
        int lines[TILE];
        float scores[TILE] = {}, kept[TILE];
#pragma unroll
        for (int t = 0; t < TILE; t++) lines[t] = line + min(t, live - 1);
        score(lines, scores);
#pragma unroll
        for (int t = 0; t < TILE; t++) {
            const lc_extent seen = extents()[lines[t] / K::GROUP];
            float value = -INFINITY;
            if (key >= seen.first && key < seen.end) {
                value = scores[t] * K::scale();
                site.visit<K::ITEMS>(rows, first + lines[t] / K::GROUP);
                site.head = site.part * K::GROUP + lines[t] % K::GROUP, site.query = seen.pos, site.key = key;
                site.ports[0] = &value;
                K::score(lc_alone{}, site);
            }
            const float old = floats(K::AT_LARGEST)[lines[t]], largest = fmaxf(old, lc_warp_max(value));
            const float shift = largest == -INFINITY ? 0.0f : largest, weight = __expf(value - shift), total = lc_warp_sum(weight);
            weights[4 * lane + t] = weight;
            kept[t] = __expf(old - shift);
            __syncwarp();
            if (lane == 0 && t < live) floats(K::AT_LARGEST)[lines[t]] = largest, floats(K::AT_TOTALS)[lines[t]] = floats(K::AT_TOTALS)[lines[t]] * kept[t] + total;
        }
        for (int j = lane; j < K::WIDTH; j += 32) {
            float sums[TILE] = {};
#pragma unroll 8
            for (int k = 0; k < LC_KEY_BLOCK; k++) {
                const float value = floats(K::AT_VALUES)[k * K::VALUE_STRIDE + j];
                const float4 four = *(const float4 *)(weights + 4 * k);
                const float each[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                for (int t = 0; t < TILE; t++)
                    if (each[t] != 0) sums[t] = fmaf(each[t], value, sums[t]); // a value that is not seen may be anything
            }
#pragma unroll
            for (int t = 0; t < TILE; t++)
                if (t < live) floats(K::AT_MIXED)[lines[t] * K::WIDTH + j] = fmaf(floats(K::AT_MIXED)[lines[t] * K::WIDTH + j], kept[t], sums[t]);
        }
        __syncwarp();
    }

    LC_INLINE void attend_blocks(int from, int end) {
        for (int block = from; block < end; block++) {
            site.visit<K::ITEMS>(rows, first);
            site.block = block;
            site.ports[0] = floats(K::AT_KEYS);
            K::keys(team, site);
            site.ports[0] = floats(K::AT_VALUES);
            K::values(team, site);
            team.sync();
            for (int line = team.id / 32 * TILE; line < count * K::GROUP; line += WARPS * TILE) attend(block, line);
            team.sync();
        }
    }

    // Publishes this share of one entry's keys. The last of `shares` to do so takes them all, and gives true.
    LC_INLINE bool merge(float *partials, int32_t *counter, int shares) {
        __shared__ int arrived;
        for (int i = team.id; i < K::GROUP * PARTIAL; i += K::THREADS) {
            const int line = i / PARTIAL, j = i % PARTIAL;
            partials[blockIdx.y * K::GROUP * PARTIAL + i] = j < K::WIDTH ? floats(K::AT_MIXED)[line * K::WIDTH + j] : floats(j == K::WIDTH ? K::AT_LARGEST : K::AT_TOTALS)[line];
        }
        __threadfence();
        team.sync();
        if (team.id == 0) arrived = atomicAdd(counter, 1) + 1;
        team.sync();
        if (arrived < shares) return false;
        __threadfence();
        if (team.id == 0) *counter = 0;
        for (int i = team.id; i < K::GROUP * PARTIAL; i += K::THREADS) {
            const int line = i / PARTIAL, j = i % PARTIAL;
            const float *own = partials + line * PARTIAL;
            float largest = -INFINITY, sum = 0;
            for (int s = 0; s < shares; s++) largest = fmaxf(largest, __ldcg(own + s * K::GROUP * PARTIAL + K::WIDTH));
            for (int s = 0; s < shares; s++, own += K::GROUP * PARTIAL)
                sum += __ldcg(own + j) * __expf(__ldcg(own + K::WIDTH) - (largest == -INFINITY ? 0.0f : largest));
            if (j < K::WIDTH) floats(K::AT_MIXED)[line * K::WIDTH + j] = sum;
            else if (j == K::WIDTH) floats(K::AT_LARGEST)[line] = largest;
            else floats(K::AT_TOTALS)[line] = sum;
        }
        team.sync();
        return true;
    }

    LC_INLINE void finish() {
        for (int i = team.id; i < count * K::GROUP * K::WIDTH; i += K::THREADS) {
            const float seen = floats(K::AT_LARGEST)[i / K::WIDTH], sink = floats(K::AT_SINKS)[i / K::WIDTH];
            const float largest = lc_maximum_f32(seen, sink), shift = largest == -INFINITY ? 0.0f : largest;
            const float kept = __expf(seen - shift), total = floats(K::AT_TOTALS)[i / K::WIDTH] * kept + __expf(sink - shift);
            floats(K::AT_MIXED)[i] *= total == 0 ? 0.0f : kept / total;
        }
        team.sync();
        for (int i = 0; i < count; i++) {
            site.visit<K::ITEMS>(rows, first + i);
            site.ports[0] = floats(K::AT_MIXED) + i * K::GROUP * K::WIDTH;
            K::result(team, site);
        }
    }

    LC_INLINE bool same_keys(int one, int other) const {
        const lc_row *a = rows + one / K::ITEMS, *b = rows + other / K::ITEMS;
        return K::SHARED ? a->segment == b->segment : a->call == b->call;
    }
};

template <class K, class Launch> LC_INLINE void lc_attention(const Launch &launch) {
    const int entries = lc_begin(launch) * K::ITEMS, runs = lc_pieces(entries, K::RUN);
    lc_attender<K> a = {{(int)threadIdx.x}, launch.rows, lc_memory<K>(launch), {launch.args}};
    for (int64_t task = blockIdx.x; task < (int64_t)runs * K::KEY_HEADS; task += gridDim.x) {
        a.site.part = task % K::KEY_HEADS;
        a.first = (runs - 1 - (int)(task / K::KEY_HEADS)) * K::RUN; // the longest first
        for (const int end = min(a.first + K::RUN, entries); a.first < end; a.first += a.count) {
            for (a.count = 1; a.first + a.count < end && a.same_keys(a.first, a.first + a.count);) a.count++;
            const lc_extent all = a.begin();
            const int from = all.first / LC_KEY_BLOCK, blocks = lc_pieces(all.end, LC_KEY_BLOCK) - from;
            const int each = max(1, lc_pieces(blocks, gridDim.y)), shares = max(1, lc_pieces(blocks, each)), share = blockIdx.y;
            if (share < shares) {
                a.attend_blocks(from + share * each, from + min(blocks, (share + 1) * each));
                float *partials = (float *)launch.areas[1] + task * gridDim.y * K::GROUP * lc_attender<K>::PARTIAL;
                if (shares == 1 || a.merge(partials, launch.counters + task, shares)) a.finish();
            }
            a.team.sync();
        }
    }
}
