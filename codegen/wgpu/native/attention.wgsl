// The driver of attention. A task is one query position and one key head. It walks the keys a block at a time, and
// keeps a running softmax for each of the GROUP query heads.
//
// Tiles: queries[GROUP][FEATURES] from 0, then the largest scores, which start as the sinks. At AT_BLOCK lie a block's
// keys[FEATURES][KEY_BLOCK], and later its values[KEY_BLOCK][VALUE_STRIDE].

var<workgroup> extent: vec3i;

// The query's position, the first key that it sees, and the one after the last. No sum here can overflow.
fn lc_seen(site: Site) -> vec3i {
    lc_extent(site);
    lc_sync();
    if me == 0 {
        let pos = bitcast<i32>(tiles_word(site.ports));
        var end = max(0, bitcast<i32>(tiles_word(site.ports + 1)));
        if CAUSAL && pos < end { end = pos + 1; }
        if WINDOW > 0 && end > 0 && pos < end - WINDOW { end = pos + WINDOW; }
        extent = vec3i(pos, select(0, pos - WINDOW + 1, WINDOW > 0 && pos >= WINDOW), end);
    }
    return workgroupUniformLoad(&extent);
}

fn lc_is_masked(score: f32) -> bool { return bitcast<u32>(score) == 0xff800000u; }

// These three take the keys first..end - 1 of a block, so that what is not seen is never read.
fn lc_find_scores(site: Site, first: i32, end: i32) {
    for (var pair = me; pair < GROUP * KEY_BLOCK; pair += THREADS) {
        let head = pair / KEY_BLOCK;
        let key = pair % KEY_BLOCK;
        if key < first || key >= end { continue; }
        var total = 0.0;
        for (var feature = 0; feature < FEATURES; feature++) {
            total += lc_tile(head * FEATURES + feature) * lc_tile(AT_BLOCK + feature * KEY_BLOCK + key);
        }
        lc_set_tile(AT_SCORES + pair, total * lc_scaling());
        var own = site;
        own.head = site.part * GROUP + head;
        own.key = site.block * KEY_BLOCK + key;
        own.ports = AT_SCORES + pair;
        lc_score(own);
    }
}

// Turns scores into weights, and finds by how much the sums so far must fade.
fn lc_soften(first: i32, end: i32) {
    for (var head = me; head < GROUP; head += THREADS) {
        if !SOFTMAX {
            lc_set_tile(AT_FADES + head, 1.0);
            continue;
        }
        let scores = AT_SCORES + head * KEY_BLOCK;
        let before = lc_tile(AT_LARGEST + head);
        var largest = before;
        for (var key = first; key < end; key++) { largest = lc_maximum_f32(largest, lc_tile(scores + key)); }
        let shift = select(largest, 0.0, lc_is_masked(largest));
        let fade = lc_exp(before - shift);
        var total = lc_tile(AT_TOTALS + head) * fade;
        for (var key = first; key < end; key++) {
            let weight = lc_exp(lc_tile(scores + key) - shift);
            lc_set_tile(scores + key, weight);
            total += weight;
        }
        lc_set_tile(AT_LARGEST + head, largest);
        lc_set_tile(AT_FADES + head, fade);
        lc_set_tile(AT_TOTALS + head, total);
    }
}

fn lc_mix(first: i32, end: i32) {
    for (var at = me; at < GROUP * WIDTH; at += THREADS) {
        let head = at / WIDTH;
        var total = lc_tile(AT_MIXED + at) * lc_tile(AT_FADES + head);
        for (var key = first; key < end; key++) {
            total += lc_tile(AT_SCORES + head * KEY_BLOCK + key) * lc_tile(AT_BLOCK + key * VALUE_STRIDE + at % WIDTH);
        }
        lc_set_tile(AT_MIXED + at, total);
    }
}

fn lc_task(task: i32) {
    var site = lc_site(task / KEY_HEADS, ITEMS, task % KEY_HEADS, AT_EXTENT);
    let seen = lc_seen(site);
    site.query = seen.x;
    site.ports = 0;
    lc_query(site);
    lc_sync();
    for (var head = me; head < GROUP; head += THREADS) {
        lc_set_tile(AT_TOTALS + head, f32(!lc_is_masked(lc_tile(AT_LARGEST + head))));
    }
    for (var at = me; at < GROUP * WIDTH; at += THREADS) { lc_set_tile(AT_MIXED + at, 0.0); }

    site.ports = AT_BLOCK;
    for (var key = seen.y; key < seen.z; key += KEY_BLOCK - key % KEY_BLOCK) {
        site.block = key / KEY_BLOCK;
        let end = min(KEY_BLOCK, seen.z - site.block * KEY_BLOCK);
        lc_keys(site);
        lc_sync();
        lc_find_scores(site, key % KEY_BLOCK, end);
        lc_sync();
        lc_values(site);
        lc_soften(key % KEY_BLOCK, end);
        lc_sync();
        lc_mix(key % KEY_BLOCK, end);
        lc_sync();
    }

    lc_sync();
    for (var at = me; at < GROUP * WIDTH; at += THREADS) {
        let total = lc_tile(AT_TOTALS + at / WIDTH);
        lc_set_tile(AT_MIXED + at, lc_tile(AT_MIXED + at) / select(total, 1.0, total == 0.0));
    }
    lc_sync();
    site.ports = AT_MIXED;
    lc_result(site);
}
