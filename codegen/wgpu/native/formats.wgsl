// Each format's weights, eight at a time: a chunk. A row of a quantised matrix holds all of its blocks' scales, and
// then their levels. A block is four chunks.

struct Chunk {
    low: vec4f,
    high: vec4f,
}

fn lc_weight(chunk: Chunk, index: i32) -> f32 { return select(chunk.low, chunk.high, index >= 4)[index & 3]; }

fn lc_unpack_f32(a: vec2u, b: vec2u, c: vec2u, d: vec2u) -> Chunk {
    return Chunk(bitcast<vec4f>(vec4u(a, b)), bitcast<vec4f>(vec4u(c, d)));
}

fn lc_halves(pairs: vec2u) -> vec4f { return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y)); }
fn lc_unpack_f16(a: vec2u, b: vec2u) -> Chunk { return Chunk(lc_halves(a), lc_halves(b)); }

fn lc_brains(pairs: vec2u) -> vec4f { return bitcast<vec4f>((pairs.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000u)); }
fn lc_unpack_bf16(a: vec2u, b: vec2u) -> Chunk { return Chunk(lc_brains(a), lc_brains(b)); }

fn lc_scale(scales: vec2u, chunk: i32) -> f32 { return lc_halves(scales)[(chunk >> 2u) & 3]; }
fn lc_bytes(word: u32) -> vec4f { return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24, 16, 8, 0)) >> vec4u(24)); }

fn lc_unpack_q8_0(scales: vec2u, levels: vec2u, chunk: i32) -> Chunk {
    let scale = lc_scale(scales, chunk);
    return Chunk(scale * lc_bytes(levels.x), scale * lc_bytes(levels.y));
}

// A block's first two chunks are the low halves of its bytes, and the others are the high halves.
fn lc_unpack_q4_0(scales: vec2u, levels: vec2u, chunk: i32) -> Chunk {
    let scale = lc_scale(scales, chunk);
    let own = (levels >> vec2u(u32(chunk & 2) * 2u)) & vec2u(0x0f0f0f0fu);
    return Chunk(scale * (lc_bytes(own.x) - 8.0), scale * (lc_bytes(own.y) - 8.0));
}
