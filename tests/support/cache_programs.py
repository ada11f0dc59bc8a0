"""Ways to use a cache, each in several spellings. Each body makes `y` from `x`, as in `state_programs`."""

from dataclasses import replace

from state_programs import PROJECT, program_of

CONTEXT = 100
CACHES = "tensor keys[context, 2, 32]; tensor values[context, 2, 32]; "
WRITE = "keys[pos] := k; values[pos] := v; "
HEADS = CACHES + PROJECT + WRITE + "i = arange(context); seen = i <= pos; "
SCORES = HEADS + "s = matvec(transpose(keys, 0, 1), q) / 6; by_head = transpose(values, 0, 1); "  # [2, context]
FLAT = "tensor keys[context, 64]; tensor values[context, 64]; q = wq @ x / 8; keys[pos] := wk @ x; "
FLAT += "values[pos] := wv @ x; i = arange(context); seen = i <= pos; "
# Scores that no rounding can reorder.
INDEX = "tensor marks[context, 2]; marks[pos] := f32([(token * 7 + pos * 5) % 13, pos % 3]); "
INDEX += "rank = marks @ f32([1, token % 4]); "
RING = (
    "tensor keys[{0}, 2, 32]; tensor values[{0}, 2, 32]; " + PROJECT + "keys[pos % {0}] := k; values[pos % {0}] := v; "
)
POOLED = "tensor keys[(context + {0} - 1) // {0}, 2, 32]; tensor values[(context + {0} - 1) // {0}, 2, 32]; " + PROJECT
OVERWRITE = POOLED + "keys[pos // {0}] := k; values[pos // {0}] := v; "
ACCUMULATE = POOLED + "keys[pos // {0}] := keys[pos // {0}] + k / {0}; values[pos // {0}] := values[pos // {0}] + v; "
CLOSE = POOLED + "last = pos % {0} == {0} - 1; keys[pos // {0}] := where(last, k, keys[pos // {0}]); "
CLOSE += "values[pos // {0}] := where(last, v, values[pos // {0}]); "
GATES = "tensor gates[context, 2]; gate = -softplus(q[:, 0]); "
FORGET = "fn forget(s, head, at, key) { return s + gates[at, head] - gates[key, head] }; "
FORGET += "y = attention(q, keys, values, pos, score = forget)"

# These become the `attention` op.
SPELT = {
    "relu": FLAT + "y = where(seen, relu(keys @ q), 0) @ values",
    "softmax": FLAT + "y = softmax(where(seen, keys @ q, -inf)) @ values",
    "a finite fill": SCORES + "y = vecmat(softmax(where(i > pos, -1e9, s)), by_head)",
    "an added mask": SCORES + "y = vecmat(softmax(s + (1 - seen) * -1e30), by_head)",
    "a mask as a factor": SCORES + "y = vecmat(sigmoid(s - 2) * (f32(i) < pos + 1), by_head)",
    "products and sums": HEADS + "w = softmax(where(seen[:, none], sum(keys * q) / 6, -inf), axis = 0); "
    "y = sum(w[..., none] * values, axis = 0)",
    "divided last": SCORES + "s = where(seen, s, -inf); e = exp(s - max(s, keepdims = true)); "
    "y = vecmat(e, by_head) / sum(e, keepdims = true)",
    "masked after exp": SCORES + "e = exp(s) * seen; y = vecmat(e / sum(e, keepdims = true), by_head)",
    "linear": SCORES + "w = where(seen, s * s, 0); y = vecmat(w, by_head) / (sum(w, keepdims = true) + 1)",
    "decay": SCORES + "y = vecmat(where(seen, s * [[0.9], [0.7]] ** f32(maximum(pos - i, 0)), 0), by_head)",
    "a window": SCORES + "y = vecmat(softmax(where(seen and pos - i < 37, s, -inf)), by_head)",
    "chunks": SCORES + "y = vecmat(softmax(where(i > pos or i // 24 != pos // 24, -inf, s)), by_head)",
    "grouped": HEADS + "s = matvec(transpose(keys, 0, 1)[:, none], stack([q, v], 1)); "
    "w = softmax(where(seen, reshape(s, [4, context]) / 6, -inf)); "
    "y = reshape(w, [2, 2, -1]) @ transpose(values, 0, 1)",
    "repeated": HEADS + "s = matvec(transpose(repeat(keys, 2, 1), 0, 1), concat([q, v], 0)); "
    "y = vecmat(softmax(where(seen, s / 6, -inf)), transpose(repeat(values, 2, 1), 0, 1))",
    "before the write": "tensor c[context, 64]; s = c @ (wq @ x) / 8; "
    "y = softmax(where(arange(context) < pos, s, -inf)) @ c; c[pos] := wk @ x",
    "gated": SCORES
    + GATES
    + "gates[pos] := gate; y = vecmat(softmax(where(seen, s + transpose(gates), -inf)), by_head)",
    "a slice": FLAT + "y = softmax(keys[:pos + 1] @ q) @ values[:pos + 1]",
    "a slice by heads": HEADS + "own = transpose(keys[:pos + 1], 0, 1); s = matvec(own, q) / 6; "
    "y = vecmat(tanh(s - 0.1 * (pos - arange(len(keys[:pos + 1])))), transpose(values, 0, 1)[:, :pos + 1])",
    "a sliding slice": FLAT + "y = softmax(keys[pos - 39:pos + 1] @ q) @ values[pos - 39:pos + 1]",
    "a ring by hand": RING.format(40) + "s = matvec(transpose(keys, 0, 1), q) / 6; "
    "y = vecmat(softmax(where(arange(40) <= pos, s, -inf)), transpose(values, 0, 1))",
    "compressed by hand": ACCUMULATE.format(2) + "s = matvec(transpose(keys, 0, 1), q) / 6; "
    "y = vecmat(softmax(where(2 * arange(len(keys)) <= pos, s, -inf)), transpose(values, 0, 1))",
    "chosen by hand": FLAT + INDEX + "best, ids = top_k(where(seen, rank, -inf), 40); "
    "y = softmax(where(best > -inf, keys[ids] @ q, -inf)) @ values[ids]",
}
SWEPT = {
    "max": SCORES + "y = max(where(seen, s, -inf))",
    "min and a fill": SCORES + "y = min(where(seen, abs(s), 0.3)) + mean(where(seen, s, 2))",
    "a mean of rows": HEADS + "y = sum(where(seen[:, none, none], values, 0), axis = 0) / (pos + 1)",
    "joined to a slice": FLAT + "y = sum(concat([keys[:pos], q[none]], axis = 0) @ q)",
    "two axes": SCORES + "y = sum(where(seen, s * s, 0), axis = none)",
    "log-sum-exp": SCORES + "s = where(seen, s, -1e4); top = max(s, keepdims = true); y = log(sum(exp(s - top))) + top",
    "entropy": SCORES + "p = softmax(where(seen, s, -inf)); y = sum(where(seen, p * log(p), 0))",
    "distances": HEADS
    + "d = sum(abs(keys - q)); y = vecmat(softmax(where(seen, -transpose(d) / 8, -inf)), transpose(values, 0, 1))",
    "normalised keys": FLAT + "y = softmax(where(seen, rms_norm(keys, 1e-6) @ q, -inf)) @ values",
    "two dot products": SCORES + "y = vecmat(softmax(where(seen, s + matvec(by_head, k) / 6, -inf)), by_head)",
    "nothing seen at first": SCORES + "y = vecmat(softmax(where(i < pos, s, -1e9)), by_head)",
    "a count": HEADS + INDEX + "y = sum(seen and rank > 6)",
    "argmax": HEADS + INDEX + "y = values[argmax(where(seen, rank, -inf))]",
    "top_k": HEADS + INDEX + "best, ids = top_k(where(seen, rank, -1), 5); y = concat([best, f32(ids)])",
    "top_k of a window": HEADS + INDEX + "best, ids = top_k(where(seen and i > pos - 9, [rank, -rank], 3), 36); "
    "y = concat([best, f32(ids)])",
    "a score among them": SCORES + "y = softmax(where(seen, s, -inf))[:, pos // 2]",
    "a mask from top_k": SCORES + INDEX + "_, ids = top_k(where(seen, rank, -inf), 6); "
    "y = vecmat(softmax(where(seen and sum(i[:, none] == ids) > 0, s, -1e9)), by_head)",
    "a sliced mean": FLAT + "y = mean(values[:pos + 1], axis = 0) + max(keys[pos // 2:pos + 1], axis = 0)",
    "a sliced top_k": HEADS
    + INDEX
    + "best, ids = top_k(rank[:pos + 1], 3); y = maximum(best, -1) + ids + rank[:pos + 1][-1]",
    "every third": FLAT + "y = sum(tanh(keys[1:pos:3] @ q)) + sum(values[:pos + 1][::-2, 0])",
    "pooled blocks": FLAT + "pooled = mean(reshape(keys, [-1, 2, 64]), axis = 1); "
    "y = max(where(arange(len(pooled)) < (pos + 1) // 2, pooled @ q, -9))",
    "running sums": SCORES + GATES + "gates[pos] := gate; total = transpose(cumsum(gates, axis = 0)); "
    "y = vecmat(softmax(where(seen and i > pos - 40, s + total[:, pos, none] - total, -inf)), by_head)",
    "stick-breaking": FLAT + "z = keys[:pos + 1] @ q; used = softplus(z); "
    "y = exp(z - used - sum(used) + cumsum(used)) @ values[:pos + 1]",
    "pooled windows": FLAT + "y = sum(where(arange(context - 2) < pos - 1, max_pool1d(keys, 3, stride = 1) @ q, 0))",
    "compressed": ACCUMULATE.format(3)
    + "y = sum(where(arange(len(keys))[:, none] <= pos // 3, tanh(sum(keys * q)), 0), axis = 0)",
}
ATTENDED = {
    "sliced": HEADS + "y = attention(q, keys[:pos + 1], values[:pos + 1])",
    "chosen": HEADS + INDEX + "_, ids = top_k(where(seen, rank, -inf), 40); "
    "y = attention(q, keys[ids], values[ids], length = pos + 1)",
    "chosen, with the future": HEADS
    + INDEX
    + "_, ids = top_k(where(seen, rank, -inf), 8); y = attention(q, keys[ids], values[ids])",
    "chosen for each head": HEADS + "ids = (arange(5)[:, none] * (token + 1) + arange(2)) % context; "
    "y = attention(q, keys[ids, arange(2)], values[ids, arange(2)])",
    "recent rows": HEADS + "ids = maximum(pos - arange(7), 0); y = attention(q, keys[ids], values[ids])",
    "forget gates": HEADS + GATES + "tensor total[2]; total := total + gate; gates[pos] := total; " + FORGET,
    "forget gates from the cache": HEADS + GATES + "gates[pos] := gates[maximum(pos - 1, 0)] + gate; " + FORGET,
    "the past, before the write": CACHES + PROJECT + "y = attention(q, keys, values, pos - 1); " + WRITE,
    "one too far": HEADS + "y = attention(q, keys, values, pos + 1)",
    "one too far, by hand": FLAT + "y = softmax(where(i <= pos + 1, keys @ q, -inf)) @ values",
    "one too far, swept": FLAT + "y = sum(where(i <= pos + 1, exp(keys @ q), 0))",
    "overwritten": OVERWRITE.format(4) + "y = attention(q, keys, values, pos // 4)",
    "accumulated": ACCUMULATE.format(2) + "y = attention(q, keys, values, pos // 2)",
    "closed blocks": ACCUMULATE.format(3) + "y = attention(q, keys, values, length = (pos + 1) // 3)",
    "written as they close": CLOSE.format(4) + "y = attention(q, keys, values, length = (pos + 1) // 4)",
    "written in a branch": POOLED.format(3)
    + "if (pos + 1) % 3 == 0 { keys[(pos + 1) // 3 - 1] := k; values[pos // 3] := v }; "
    "y = attention(q, keys, values, length = (pos + 1) // 3)",
    "long blocks": ACCUMULATE.format(48) + "y = attention(q, keys, values, pos // 48)",
    "chosen blocks": ACCUMULATE.format(4)
    + "ids = (arange(6) * (token + 2)) % 25; y = attention(q, keys[ids], values[ids])",
    "a window and blocks": ACCUMULATE.format(4) + "tensor near[context, 2, 32]; near[pos] := v; "
    "both = concat([near[maximum(pos - arange(8), 0)], keys], axis = 0); "
    "y = attention(q, both, both, length = 8 + (pos + 1) // 4)",
    "a ring": RING.format(32) + "y = attention(q, keys, values, length = minimum(pos + 1, 32))",
    "a short ring": RING.format(5) + "y = attention(q, keys, values, pos)",
    "a whole ring": RING.format(12) + "fn aged(s, head, at, key) { return s - 0.1 * ((pos - key) % 12) }; "
    "y = attention(q, keys, values, score = aged)",
    "a ring, before the write": "tensor c[8, 2, 32]; y = attention(heads(wq @ x), c, c, length = pos); "
    "y = y + c[pos % 8]; c[pos % 8] := heads(wk @ x)",
    "heads first": "tensor c[2, context, 32]; tensor d[2, 32, context]; "
    + PROJECT
    + "c[:, pos] := k; d[..., pos] := v; "
    "y = attention(q, transpose(c, 0, 1), transpose(transpose(d), 0, 1), pos); "
    "y = y + vecmat(softmax(matvec(c[:, :pos + 1], q)), c[:, :pos + 1])",
    "part of a ring": RING.format(12) + "y = attention(q, keys, values, pos % 12) + keys[(pos + 1) % 12]",
}
FAST = SPELT | SWEPT | ATTENDED
# Between them, these use each part of a target's kernels.
SAMPLE = ["relu", "top_k of a window", "log-sum-exp", "chosen", "forget gates from the cache", "overwritten", "a ring"]

# Right, and reported on the last line.
SLOW = {
    "no mask": FLAT + "y = relu(keys @ q) @ values",
    "a fill with a weight": FLAT + "y = softmax(where(seen, keys @ q, 0)) @ values",
    "the future": FLAT + "y = sum(where(i >= pos, exp(keys @ q), 0))",
    "a bound from state": FLAT + "tensor n[]: i32; n := n + token % 2; y = max(where(i <= n, keys @ q, -inf))",
    "a result for each key": FLAT + "y = where(seen, keys @ q, 0)",
    "attention to all": HEADS + "y = attention(q, keys, values)",
    "summed backwards": FLAT + "y = sum(cumsum(values[::-1], 0)[pos])",
}


def cache_program(bodies, tokens=75):
    program = program_of(bodies)
    return replace(program, context=CONTEXT, tokens=[(n * n + 3 * n) % 11 for n in range(tokens)])
