// The driver of matmuls with packed matrices.
//
// An entry is one item of one row. A task is one tile of outputs for up to ENTRIES entries, which share each chunk of
// weights. SPLITS threads take one output at a time, and neighbours among them read neighbouring chunks.
//
// Tiles: inputs[ENTRIES][PADDED] from 0, and sums[ENTRIES][WIDEST] from AT_SUMS.

const SPLITS = 8;

// A column of a tile.
struct Output {
    matrix: i32,
    row: i32,
    rows: i32, // in each matrix of a stack
}

fn lc_four(at: i32) -> vec4f { return vec4f(lc_tile(at), lc_tile(at + 1), lc_tile(at + 2), lc_tile(at + 3)); }

fn lc_choice(entry: i32) -> i32 {
    if CHOICES == 0 { return 0; }
    lc_ids(lc_site(entry, ITEMS, 0, AT_CHOICE));
    lc_sync();
    return lc_clamp(bitcast<i32>(tiles_word(AT_CHOICE)), CHOICES);
}

// This thread's part of an output's sum, for each entry.
fn lc_partial_sums(output: Output, choice: i32, entries: i32) -> vec4f {
    var totals = vec4f();
    let chunks = select(0, PADDED / 8, output.row < output.rows);
    for (var chunk = me % SPLITS; chunk < chunks; chunk += SPLITS) {
        let weights = lc_weights(output.matrix, choice * output.rows + output.row, chunk);
        for (var entry = 0; entry < entries; entry++) {
            let at = entry * PADDED + 8 * chunk;
            totals[entry] += dot(weights.low, lc_four(at)) + dot(weights.high, lc_four(at + 4));
        }
    }
    return totals;
}

fn lc_task(task: i32) {
    let part = task % PARTS;
    let first = task / PARTS * ENTRIES;
    let entries = min(ENTRIES, launch.count * ITEMS - first);
    let choice = lc_choice(first);
    for (var entry = 0; entry < entries; entry++) {
        if me < PADDED - INPUTS { lc_set_tile(entry * PADDED + INPUTS + me, 0.0); }
        lc_vector(lc_site(first + entry, ITEMS, 0, entry * PADDED));
        lc_sync();
    }

    let width = lc_width(part);
    for (var done = 0; done < width; done += THREADS / SPLITS) {
        let column = done + me / SPLITS;
        partials[me] = bitcast<vec4u>(lc_partial_sums(lc_output(part, column), choice, entries));
        lc_sync();
        let entry = me % SPLITS;
        if entry < entries && column < width {
            var total = 0.0;
            for (var other = 0; other < SPLITS; other++) { total += bitcast<f32>(partials[me - entry + other][entry]); }
            lc_set_tile(AT_SUMS + entry * WIDEST + column, total);
        }
        lc_sync();
    }

    for (var entry = 0; entry < entries; entry++) {
        lc_epilogue(lc_site(first + entry, ITEMS, part, AT_SUMS + entry * WIDEST));
        lc_sync();
    }
}
