// What every kernel is given. A workgroup runs one task, which its driver's `lc_task` describes.
//
// WGSL has no pointers, so an address is an offset into one of a few buffers; those in a row are in bytes. Whatever
// decides how often a barrier is reached comes from `launch`, `tables` or the workgroup's number, which are uniform.

@group(0) @binding(LC_BINDING_launch) var<uniform> launch: Launch;
@group(0) @binding(LC_BINDING_tables) var<storage, read> tables: array<i32>;
@group(0) @binding(LC_BINDING_constants) var<storage, read> constants: array<u32>;
@group(0) @binding(LC_BINDING_faults) var<storage, read_write> faults: array<atomic<u32>>;

// Where a block runs. Its ports lie one after another among the tiles.
struct Site {
    row: i32,
    item: i32,
    part: i32,
    block: i32,
    head: i32,
    query: i32,
    key: i32,
    ports: i32,
}

var<private> me: i32; // this thread, within its workgroup
var<private> own_scratch: i32;
var<workgroup> tiles: array<u32, select(1, TILE_WORDS, ON_CHIP)>;
var<workgroup> partials: array<vec4u, THREADS>; // what threads that split a reduction hand each other

fn lc_site(entry: i32, items: i32, part: i32, ports: i32) -> Site {
    return Site(launch.rows + entry / items * ROW_WORDS, entry % items, part, 0, 0, 0, 0, ports);
}

fn lc_arg(number: i32) -> i32 { return tables[launch.args + number]; }
fn lc_count(row: i32, domain: i32) -> i32 { return tables[(tables[row + COUNTS] >> 2) + domain]; }
fn lc_start(row: i32, domain: i32) -> i32 { return tables[(tables[row + STARTS] >> 2) + domain]; }
fn lc_page(row: i32, page: i32) -> i32 { return i32(state_word((tables[row + PAGES] >> 2) + 2 * page)); }

// Element `at` of an array of 8-bit or 16-bit elements: its word, its place there, and its bits.
fn lc_word_of(at: i32, bits: u32) -> i32 { return i32(u32(at) / (32u / bits)); }
fn lc_shift_of(at: i32, bits: u32) -> u32 { return (u32(at) * bits) & 31u; }
fn lc_field(word: u32, at: i32, bits: u32) -> u32 { return (word >> lc_shift_of(at, bits)) & ((1u << bits) - 1u); }

fn constants_word(at: i32) -> u32 { return constants[at]; }
fn constants_field(at: i32, bits: u32) -> u32 { return lc_field(constants[lc_word_of(at, bits)], at, bits); }

// A workgroup's tiles are in its own memory if they fit, and else in its part of `work`.
fn tiles_word(at: i32) -> u32 {
    if ON_CHIP { return tiles[at]; } else { return work_word(own_scratch + at); }
}

fn set_tiles_word(at: i32, word: u32) {
    if ON_CHIP { tiles[at] = word; } else { set_work_word(own_scratch + at, word); }
}

fn lc_tile(at: i32) -> f32 { return bitcast<f32>(tiles_word(at)); }
fn lc_set_tile(at: i32, value: f32) { set_tiles_word(at, bitcast<u32>(value)); }

fn lc_sync() {
    storageBarrier();
    workgroupBarrier();
}

// `faults` starts as zeros, so places and values are inverted: the largest is then the least.
fn lc_fail(row: i32, check: i32, value: i32) {
    let place = tables[row + CALL] * launch.checks + check;
    atomicMax(&faults[LC_FAULT_FIRST], ~u32(place));
    atomicMax(&faults[LC_FAULT_VALUES + place], ~bitcast<u32>(value));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    me = i32(thread);
    own_scratch = launch.scratch + i32(group.x) * TILE_WORDS;
    lc_task(launch.first + i32(group.x));

    // Mesa's software driver allows a thread 65,535 iterations of all its loops together, and then ends each loop after
    // one iteration. If that has happened, this one ends early too.
    var iterations = 0u;
    while iterations < launch.zero + 3u { iterations++; }
    if iterations != 3u { atomicMax(&faults[LC_FAULT_CUT], 1u); }
}
