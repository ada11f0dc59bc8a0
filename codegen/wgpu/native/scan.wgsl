// The driver of scans. A task is one part of a sequence's rows, of which one launch runs CHUNK_ROWS, in order.
// The launch's rows are the first of each sequence.

fn lc_task(task: i32) {
    var site = lc_site(task / PARTS, 1, task % PARTS, 0);
    let first = launch.calls + tables[site.row + CALL] * ROW_WORDS;
    let end = min(lc_count(site.row, LC_CALLS), (launch.chunk + 1) * CHUNK_ROWS);
    for (var row = launch.chunk * CHUNK_ROWS; row < end; row++) {
        site.row = first + row * ROW_WORDS;
        lc_stages(site);
        lc_sync();
    }
}
