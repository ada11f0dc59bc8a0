// The driver of generated stages. A task is one part of one row.

fn lc_task(task: i32) { lc_stages(lc_site(task / PARTS, 1, task % PARTS, 0)); }
