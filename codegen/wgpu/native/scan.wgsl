// The driver of scans. A task is one part of a sequence's rows, of which one launch runs STRETCH, in order.
// The launch's rows are the first of each sequence.

fn lc_task(task: i32) {
    var site = lc_site(task / PARTS, 1, task % PARTS, 0);
    let first = launch.calls + tables[site.row + CALL] * ROW_WORDS;
    let end = min(lc_count(site.row, 0), (launch.stretch + 1) * STRETCH);
    for (var turn = launch.stretch * STRETCH; turn < end; turn++) {
        site.row = first + turn * ROW_WORDS;
        lc_stages(site);
        lc_sync();
    }
}
