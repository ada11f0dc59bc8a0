// This kernel writes parts of words of `MEMORY`, whose other parts may be other threads'.
// The printer fills in the buffer's name.

@group(0) @binding(LC_BINDING_MEMORY) var<storage, read_write> MEMORY: array<atomic<u32>>;

fn MEMORY_word(at: i32) -> u32 { return atomicLoad(&MEMORY[at]); }
fn MEMORY_field(at: i32, bits: u32) -> u32 { return lc_field(MEMORY_word(lc_word_of(at, bits)), at, bits); }
fn set_MEMORY_word(at: i32, word: u32) { atomicStore(&MEMORY[at], word); }

fn set_MEMORY_field(at: i32, bits: u32, field: u32) {
    let shift = lc_shift_of(at, bits);
    let mask = ((1u << bits) - 1u) << shift;
    atomicAnd(&MEMORY[lc_word_of(at, bits)], ~mask);
    atomicOr(&MEMORY[lc_word_of(at, bits)], (field << shift) & mask);
}
