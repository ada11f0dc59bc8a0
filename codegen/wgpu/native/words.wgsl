// This kernel writes only whole words of `MEMORY`. The printer fills in the buffer's name.

@group(0) @binding(LC_BINDING_MEMORY) var<storage, read_write> MEMORY: array<u32>;

fn MEMORY_word(at: i32) -> u32 { return MEMORY[at]; }
fn MEMORY_field(at: i32, bits: u32) -> u32 { return lc_field(MEMORY[lc_word_of(at, bits)], at, bits); }
fn set_MEMORY_word(at: i32, word: u32) { MEMORY[at] = word; }
