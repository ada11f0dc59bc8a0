// The best k of what a sweep offers, among the tiles: how many there are, and from word 4 on their ranks and ids.

fn lc_entry(at: i32, place: i32) -> vec2i {
    return bitcast<vec2i>(vec2u(tiles_word(at + 4 + 2 * place), tiles_word(at + 5 + 2 * place)));
}

fn lc_set_entry(at: i32, place: i32, entry: vec2i) {
    set_tiles_word(at + 4 + 2 * place, bitcast<u32>(entry.x));
    set_tiles_word(at + 5 + 2 * place, bitcast<u32>(entry.y));
}

// One thread inserts an entry. The list has room for the one that drops out.
fn lc_offer(at: i32, k: i32, entry: vec2i) {
    var place = i32(tiles_word(at));
    set_tiles_word(at, u32(min(place + 1, k)));
    for (; place > 0 && lc_before(entry, lc_entry(at, place - 1)); place--) {
        lc_set_entry(at, place, lc_entry(at, place - 1));
    }
    lc_set_entry(at, place, entry);
}

// The value (part 0) or the id in one place.
fn lc_ranked(at: i32, part: i32, place: i32) -> f32 {
    let entry = lc_entry(at, place);
    return select(bitcast<f32>(u32(abs(entry.x)) | (bitcast<u32>(entry.x) & 0x80000000u)), f32(entry.y), part == 1);
}
