// The driver of matmuls with packed matrices.
//
// An entry is one item of one row. Entries go in batches that use the same matrices, and a task is one batch times
// one tile of outputs. A thread prepares a batch's input once, and keeps it while its tasks stay in that batch.
// Where several threads would prepare each large batch, they share that work in a round of its own.
#pragma once
#include "experts.h"
#include "vector.h"

enum { FEWEST_ENTRIES = 48, MOST_FORMS = 32 };
enum { MOST_WEIGHTS = 4 << 20, MOST_SUMS = 32 << 10 }; // in the tiles that a thread takes together
enum { SHARED_INPUTS = 48 << 10 };                     // in a batch; preparing fewer costs about as much as a barrier

typedef struct {
    int32_t first, count, choice;
} batch;

// A batch's inputs, as the matrices of one format want them.
typedef struct {
    const lc_format *format;
    char *data;
    int64_t entry_bytes;
} form;

typedef struct {
    launch *at;
    const lc_matmul *kernel;
    int32_t *order; // the entries, grouped by their choice of matrix; unused if there is no choice
    float *input; // of one entry
    form forms[MOST_FORMS];
    int32_t form_count;
    int32_t shared; // whether the forms hold all batches, one after another
    float *sums;
} matmul;

LC_INLINE void visit(const matmul *p, int32_t index) {
    int32_t entry = p->kernel->choices ? p->order[index] : index, items = p->kernel->items;
    p->at->site.row = p->at->rows + (items == 1 ? entry : entry / items);
    p->at->site.item = items == 1 ? 0 : entry % items;
}

// Cuts a run of entries into even batches, and gives how many.
static int32_t cut(batch *out, int32_t first, int32_t count, int32_t choice, int32_t pieces) {
    int32_t size = (int32_t)lc_round_up(lc_pieces(count, lc_most(1, pieces)), LC_BATCH_STEP);
    int32_t made = 0;
    for (int32_t done = 0; done < count; done += size)
        out[made++] = (batch){first + done, (int32_t)lc_least(size, count - done), choice};
    return made;
}

// Every thread sorts the entries for itself, which costs less than a barrier.
static int32_t group_by_choice(const matmul *p, int32_t entries, int32_t most, int32_t *chosen, int32_t *ends,
                               batch *out) {
    const lc_matmul *kernel = p->kernel;
    lc_site *site = &p->at->site;
    memset(ends, 0, sizeof *ends * (size_t)kernel->choices);
    for (int32_t entry = 0; entry < entries; entry++) {
        site->row = p->at->rows + entry / kernel->items;
        site->item = entry % kernel->items;
        site->ports[0] = &chosen[entry];
        kernel->ids(site);
        ends[chosen[entry] = (int32_t)lc_clamp(chosen[entry], kernel->choices)]++;
    }
    int32_t made = 0;
    for (int32_t choice = 0, first = 0; choice < kernel->choices; choice++) {
        int32_t count = ends[choice];
        if (count) made += cut(out + made, first, count, choice, (int32_t)lc_pieces(count, most));
        ends[choice] = first;
        first += count;
    }
    for (int32_t entry = 0; entry < entries; entry++) p->order[ends[chosen[entry]]++] = entry;
    return made;
}

static void request_experts(const launch *at, const batch *batches, int32_t count, int32_t entries, int32_t choices) {
    const int first = is_first(at->self);
    if (first) begin_routing(at->site.step->readers, at->entry);
    for (int32_t index = 0; index < count; index++) request_routed(at->site.step, at->entry, batches[index].choice);
    // With this many entries, the next router will choose nearly every expert.
    if (first && entries >= 2 * choices) look_ahead(at->site.step, at->entry);
}

LC_INLINE char *inputs_of(const matmul *p, const form *f, batch entries) {
    return f->data + p->shared * entries.first * f->entry_bytes;
}

// Those of a batch's entries from `first` to before `end`.
static void prepare(const matmul *p, batch entries, int32_t first, int32_t end) {
    int32_t inputs = p->kernel->inputs;
    memset(p->input + inputs, 0, sizeof(float) * (size_t)(lc_round_up(inputs, 32) - inputs));
    for (int32_t i = first; i < end; i++) {
        visit(p, entries.first + i);
        p->at->site.ports[0] = p->input;
        p->kernel->vector(&p->at->site);
        for (const form *f = p->forms; f < p->forms + p->form_count; f++)
            f->format->prepare(p->input, inputs, i, entries.count, inputs_of(p, f, entries));
    }
}

// A task is a few neighbouring entries, because they are stored interleaved.
static void prepare_together(const matmul *p, const batch *batches, int32_t entries) {
    for (int64_t task; (task = next_task(p->at->self, lc_pieces(entries, LC_BATCH_STEP))) >= 0;) {
        const int32_t first = (int32_t)task * LC_BATCH_STEP, end = (int32_t)lc_least(first + LC_BATCH_STEP, entries);
        if (task == 0) ask_for_round(p->at->self);
        for (const batch *own = batches;; own++) {
            prepare(p, *own, (int32_t)lc_most(0, first - own->first), (int32_t)lc_least(own->count, end - own->first));
            if (own->first + own->count >= end) break;
        }
    }
}

// The index of a format's form, or the count of forms if it has none yet.
LC_INLINE int32_t form_of(const matmul *p, const lc_format *format) {
    int32_t index = 0;
    while (index < p->form_count && p->forms[index].format != format) index++;
    return index;
}

static int32_t tile_width(const lc_section *section) {
    int32_t width = 0;
    for (int m = 0; m < section->count; m++) width += (int32_t)lc_round_up(section->members[m].width, LC_PANEL);
    return width;
}

// `count` tiles side by side, from tile `part` on.
static void run_tiles(const matmul *p, batch entries, const lc_section *section, int64_t part, int32_t count) {
    lc_site *site = &p->at->site;
    int32_t stride = count * tile_width(section), offsets[LC_PORTS], offset = 0;
    for (int m = 0; m < section->count; m++) {
        lc_member member = section->members[m];
        const lc_matrix *matrix = &site->step->matrices[site->args[member.arg]];
        int64_t first = part * member.width;
        int64_t panels = lc_pieces(lc_least(count * member.width, member.outputs - first), LC_PANEL);
        const uint8_t *w = matrix->data + entries.choice * matrix->stack_bytes + first / LC_PANEL * matrix->panel_bytes;
        if (site->step->readers && entries.choice < matrix->expert_count)
            await_expert(site->step->readers, &matrix->experts[entries.choice]);
        const char *rows = inputs_of(p, &p->forms[form_of(p, matrix->format)], entries);
        matrix->format->multiply(w, matrix->panel_bytes, (int32_t)panels, p->kernel->inputs, rows, entries.count,
                                 p->sums + offset, stride);
        offsets[m] = offset;
        offset += count * (int32_t)lc_round_up(member.width, LC_PANEL);
    }
    for (int32_t i = 0; i < entries.count; i++) {
        visit(p, entries.first + i);
        for (int32_t tile = 0; tile < count; tile++) {
            site->part = part + tile;
            for (int m = 0; m < section->count; m++)
                site->ports[m] = p->sums + i * stride + offsets[m] + tile * section->members[m].width;
            section->epilogue(site);
        }
    }
}

static void run_matmul(launch *at, const lc_matmul *kernel) {
    matmul p = {at, kernel};
    int32_t entries = (int32_t)at->count * kernel->items, threads = at->self->pool->active, parts = 0, widest = 0;
    int64_t groups = lc_pieces(kernel->inputs, 32), entry_bytes = 0, outputs = 0;
    for (const lc_section *section = kernel->sections; section < kernel->sections + kernel->count; section++) {
        parts += section->parts, outputs += (int64_t)section->parts * tile_width(section);
        widest = (int32_t)lc_most(widest, tile_width(section));
        for (int m = 0; m < section->count; m++) {
            const lc_format *format = at->site.step->matrices[at->site.args[section->members[m].arg]].format;
            if (form_of(&p, format) < p.form_count) continue;
            p.forms[p.form_count++] = (form){format, NULL, groups * format->input_bytes};
            entry_bytes += groups * format->input_bytes;
        }
    }
    int64_t fitting = LC_BATCH_BYTES / entry_bytes / 24 * 24; // `cut` must not round past it
    int32_t most = (int32_t)lc_least(LC_BATCH_ROWS, lc_most(FEWEST_ENTRIES, fitting));
    int64_t held = lc_least(most, entries), sorted = kernel->choices ? entries : 0, used = 0, forms[MOST_FORMS];
    int32_t together = (int32_t)lc_most(1, lc_least(MOST_WEIGHTS / kernel->inputs, MOST_SUMS / held) / widest);
    int64_t locals = carve(&used, at->locals), input = carve(&used, 4 * 32 * groups);
    for (int32_t f = 0; f < p.form_count; f++) forms[f] = carve(&used, held * p.forms[f].entry_bytes);
    int64_t sums = carve(&used, 4 * held * widest * together), order = carve(&used, 4 * (2 * sorted + kernel->choices));
    int64_t list = carve(&used, (int64_t)sizeof(batch) * (entries / 8 + 1 + kernel->choices));
    char *base = scratch(at->self, used);
    if (!base) return;
    at->site.locals = base + locals;
    p.input = (float *)(base + input), p.sums = (float *)(base + sums), p.order = (int32_t *)(base + order);
    for (int32_t f = 0; f < p.form_count; f++) p.forms[f].data = base + forms[f];

    batch *batches = (batch *)(base + list);
    int32_t count = (int32_t)lc_pieces(entries, most);
    if (entries >= FEWEST_ENTRIES * threads) count = (int32_t)lc_round_up(count, threads);
    count = (int32_t)lc_most(count, lc_least(threads / parts, entries / LC_BATCH_STEP)); // for a matrix of few tiles
    if (kernel->choices) count = group_by_choice(&p, entries, most, p.order + sorted, p.order + 2 * sorted, batches);
    else count = cut(batches, 0, entries, 0, count);
    if (kernel->choices && at->site.step->readers && !at->self->round)
        request_experts(at, batches, count, entries, kernel->choices);
    // Tiles may differ in width, and even the widest that a thread takes together must not exceed its share.
    together = (int32_t)lc_least(together, lc_most(1, count * outputs / threads / widest));

    const int64_t mean = entries / count;
    if ((p.shared = 2 * count <= threads && mean >= 2 * LC_BATCH_STEP && mean * kernel->inputs >= SHARED_INPUTS)) {
        char *data = exchange(at->self, entries * entry_bytes + 64 * p.form_count);
        if (!data) return;
        for (form *f = p.forms; f < p.forms + p.form_count; data += lc_round_up(entries * f++->entry_bytes, 64))
            f->data = data;
        if (!at->self->round) return prepare_together(&p, batches, entries);
    }
    int64_t prepared = -1;
    for (tasks own; (own = next_tasks(at->self, (int64_t)count * parts, together)).first >= 0;) {
        for (int32_t tiles; own.first < own.end; own.first += tiles) {
            const batch current = batches[own.first / parts];
            if (!p.shared && own.first / parts != prepared) prepare(&p, current, 0, current.count);
            prepared = own.first / parts;
            const lc_section *section = kernel->sections;
            int64_t part = own.first % parts;
            for (; part >= section->parts; section++) part -= section->parts;
            tiles = (int32_t)lc_least(own.end - own.first, section->parts - part);
            run_tiles(&p, current, section, part, tiles);
        }
    }
}
