// Scalar functions for generated code, where WGSL's own are missing, coarse, or undefined for some operands.
// WGSL refuses a constant that is not finite, and Metal may assume that no value is NaN, so those go by their bits.

const INT32_MAX = 2147483647i;
const INT32_MIN = i32(-2147483648);

fn lc_float(bits: u32) -> f32 { return bitcast<f32>(bits | launch.zero); }
fn lc_infinity() -> f32 { return lc_float(0x7f800000u); }
fn lc_nan() -> f32 { return lc_float(0x7fc00000u); }
fn lc_size(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn lc_is_nan(x: f32) -> bool { return lc_size(x) > 0x7f800000u; }
fn lc_is_finite(x: f32) -> bool { return lc_size(x) < 0x7f800000u; }
fn lc_signed_as(x: f32, other: f32) -> f32 { return bitcast<f32>(lc_size(x) | (bitcast<u32>(other) & 0x80000000u)); }

// Keeps a literal out of constant evaluation, for which an overflow is an error.
fn lc_late(x: f32) -> f32 { return x; }

fn lc_from_half(bits: u32) -> f32 { return unpack2x16float(bits).x; }

// `pack2x16float` may round either way, and has no result for a large value.
fn lc_to_half(x: f32) -> u32 {
    let size = lc_size(x);
    let normal = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
    let finite = select(normal, u32(round(min(abs(x), 1.0) * 0x1p24f)), size < 0x38800000u);
    let huge = select(0x7c00u, 0x7e00u, lc_is_nan(x));
    return ((bitcast<u32>(x) >> 16u) & 0x8000u) | select(finite, huge, size >= 0x47800000u);
}

fn lc_f16(x: f32) -> f32 { return lc_from_half(lc_to_half(x)); }

fn lc_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, lc_is_nan(x));
}

fn lc_exp(x: f32) -> f32 {
    return select(select(select(exp(x), lc_infinity(), x > 88.7228), 0.0, x < -87.3), x, lc_is_nan(x));
}

fn lc_log(x: f32) -> f32 {
    let positive = select(x, log(x), lc_is_finite(x));
    return select(select(positive, lc_nan(), x < 0.0), -lc_infinity(), x == 0.0);
}

// Near 1, `log` is only accurate to 2^-21 absolutely.
fn lc_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let t = s * s;
    let series = (((t * (2.0 / 9.0) + 2.0 / 7.0) * t + 0.4) * t + 2.0 / 3.0) * t + 2.0;
    return select(lc_log(1.0 + x), s * series, abs(x) < 0.3);
}

fn lc_tanh(x: f32) -> f32 {
    let t = x * x;
    let e = lc_exp(-2.0 * abs(x));
    let series = (((t * (62.0 / 2835.0) - 17.0 / 315.0) * t + 2.0 / 15.0) * t - 1.0 / 3.0) * t + 1.0;
    return select(lc_signed_as((1.0 - e) / (1.0 + e), x), x * series, t < 0.09);
}

// A Taylor series below 1/2, and formula 7.1.26 of Abramowitz and Stegun above.
fn lc_erf(x: f32) -> f32 {
    let t = x * x;
    let u = 1.0 / (0.3275911 * abs(x) + 1.0);
    let series = ((((t * (-1.0 / 1320.0) + 1.0 / 216.0) * t - 1.0 / 42.0) * t + 0.1) * t - 1.0 / 3.0) * t + 1.0;
    let p = (((1.061405429 * u - 1.453152027) * u + 1.421413741) * u - 0.284496736) * u + 0.254829592;
    return select(lc_signed_as(1.0 - p * u * lc_exp(-t), x), 1.128379167 * x * series, t < 0.25);
}

// `sin` and `cos` are only accurate between -pi and pi. Whole turns are taken off in integers, where they overflow
// and which no driver reorders: x's 24 bits times the bits of 1 / 2 pi that follow its exponent's place.
fn lc_angle(x: f32) -> f32 {
    var inverse = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let bits = bitcast<u32>(x);
    let mantissa = (bits & 0x7fffffu) | 0x800000u;
    let place = clamp((bits >> 23u) & 0xffu, 128u, 254u) - 118u;
    let word = place / 32u;
    let shift = place % 32u;
    let high = (inverse[word] << shift) | ((inverse[word + 1u] >> 1u) >> (31u - shift));
    let low = (inverse[word + 1u] << shift) | ((inverse[word + 2u] >> 1u) >> (31u - shift));
    let fraction = bitcast<i32>(mantissa * high + u32(f32(mantissa) * f32(low) * 0x1p-32f));
    let angle = f32(select(fraction, -fraction, x < 0.0)) * (6.28318531 * 0x1p-32f);
    return select(x, angle, abs(x) > 3.0 && lc_is_finite(x));
}

fn lc_pow(x: f32, y: f32) -> f32 {
    let size = select(lc_exp(y * lc_log(abs(x))), 1.0, y == 0.0 || abs(x) == 1.0);
    let whole = select(size, lc_signed_as(size, x), floor(y * 0.5) != y * 0.5);
    return select(select(size, lc_nan(), x < 0.0 && lc_is_finite(x)), whole, floor(y) == y);
}

// NaN wins, as in NumPy.
fn lc_maximum_f32(a: f32, b: f32) -> f32 { return select(b, a, lc_is_nan(a) || (a > b && !lc_is_nan(b))); }
fn lc_minimum_f32(a: f32, b: f32) -> f32 { return select(b, a, lc_is_nan(a) || (a < b && !lc_is_nan(b))); }

fn lc_mod_f32(a: f32, b: f32) -> f32 {
    let rest = select(fma(-trunc(a / b), b, a), a, abs(a) < abs(b));
    return select(select(rest, rest + b, (rest < 0.0) != (b < 0.0)), lc_signed_as(0.0, b), rest == 0.0);
}

fn lc_floordiv_f32(a: f32, b: f32) -> f32 { return select(round((a - lc_mod_f32(a, b)) / b), a / b, b == 0.0); }

// Integers wrap, except in a constant expression. Division by zero gives 0 here; a check beside it fails the call.
fn lc_add_i32(a: i32, b: i32) -> i32 { return a + b; }
fn lc_sub_i32(a: i32, b: i32) -> i32 { return a - b; }
fn lc_mul_i32(a: i32, b: i32) -> i32 { return a * b; }
fn lc_abs_i32(a: i32) -> i32 { return abs(a); }
fn lc_floordiv(a: i32, b: i32) -> i32 { return select(a / b - i32(a / b * b != a && (a ^ b) < 0), 0, b == 0); }
fn lc_mod(a: i32, b: i32) -> i32 { return select(a - lc_floordiv(a, b) * b, 0, b == 0); }
fn lc_left_shift_i32(a: i32, n: i32) -> i32 { return select(0, a << (u32(n) & 31u), u32(n) < 32u); }
fn lc_right_shift_i32(a: i32, n: i32) -> i32 { return a >> min(u32(n), 31u); }
fn lc_clamp(index: i32, size: i32) -> i32 { return max(0, min(index, size - 1)); }

fn lc_pow_i32(base: i32, exponent: i32) -> i32 {
    var result = i32(exponent >= 0);
    var square = base;
    for (var rest = exponent; rest > 0; rest >>= 1u) {
        result *= select(1, square, (rest & 1) == 1);
        square *= square;
    }
    return result;
}

fn lc_to_i32(x: f32) -> i32 {
    return select(select(select(i32(x), INT32_MAX, x >= 0x1p31f), INT32_MIN, x <= -0x1p31f), 0, lc_is_nan(x));
}

// An integer that orders as the value does. NaN counts as the largest, and the two zeros are equal.
fn lc_rank(x: f32) -> i32 {
    let size = i32(lc_size(x));
    return select(select(size, -size, bitcast<i32>(x) < 0), INT32_MAX, lc_is_nan(x));
}

// Of two pairs of a rank and an index: the higher rank comes first, and then the lower index.
fn lc_before(a: vec2i, b: vec2i) -> bool { return a.x > b.x || (a.x == b.x && a.y < b.y); }
fn lc_first(a: vec2i, b: vec2i) -> vec2i { return select(b, a, lc_before(a, b)); }

// The real (part 0) or imaginary part of e^(-2 pi i phase / samples). An `rfft`'s table starts with those of its bins.
fn lc_root(table: i32, phase: i32, samples: i32, part: i32) -> f32 {
    let root = bitcast<f32>(constants[table + part * (samples / 2 + 1) + min(phase, samples - phase)]);
    return select(root, -root, part == 1 && 2 * phase > samples);
}
