"""More operations for random programs: hashes, `einsum`, convolution and pooling."""

from math import prod

from random_operations import Operations
from random_values import MOST_ELEMENTS, count

OTHER_ROWS = "windows"


class Forms(Operations):
    def hash(self):
        """`i64` values stay inside it, so `wide` is off for a target that has none."""
        x = self.typed(self.some(lambda x: x.exact), "i32")
        a = f"i64({x.text})" if self.wide and self.chance(0.7) else x.text
        for _ in range(self.pick((1, 2, 4))):
            forms = ("A * K ^ B", "A & K | B", "~A + K", "A << B % 70 - 2", "A ^ A >> B % 70 - 2", "(A ^ B) * K % 1009")
            form = self.pick(forms).replace("K", str(self.random.getrandbits(64)))
            name = self.name("h")
            self.lines.append(f"{name} = {form.replace('A', a).replace('B', self.partner(x, 'i32').text)}")
            a = name
        shape = x.shape
        if x.fixed and all(x.fixed) and self.chance(0.4):
            a, shape = f"{self.pick(('sum', 'max', 'min', 'argmax'))}({a})", shape[:-1]
        self.let(f"i32({a} % 1013)", shape, "i32")

    def einsum(self):
        x = self.typed(self.tensor(), "f32")
        own = "t" * len(x.rows) + "abcde"[: len(x.fixed)]
        sizes = dict(zip(own, x.shape, strict=True)) | {label: self.pick((1, 2, 5, 32)) for label in "xy"}
        others = [self.random.sample(sorted(sizes), self.pick((1, 2, 2, 3))) for _ in range(self.pick((0, 1, 1, 2)))]
        terms = [own, *("".join(sorted(labels, key="t".__ne__)) for labels in others)]
        used = sorted(set("".join(terms)))
        output = sorted(self.random.sample(used, self.random.randint(0, min(4, len(used)))), key="t".__ne__)
        if count([sizes[label] for label in used]) > 8 * MOST_ELEMENTS:
            return
        operands = [x]
        for labels in terms[1:]:
            shape = tuple(sizes[label] for label in labels)
            operands.append(self.like(shape) if "t" in labels or self.chance(0.3) else self.stored(shape))
        summed = count([sizes[label] for label in used if label not in output])
        text = f'einsum("{",".join(terms)}->{"".join(output)}", {", ".join(x.text for x in operands)})'
        self.let(f"tanh({text} / {summed})", [sizes[label] for label in output])

    def windowed(self, channels, dilations):
        """An input, the sizes of its windows, the other arguments as text, and the result's shape but for channels."""
        rank, rows = self.pick((1, 1, 2)), self.some().rows
        lead = self.pick([(), (2,), rows])
        places = [self.pick((1, 4, 9)) for _ in range(rank)]
        if rows and not lead:
            places[0] = rows[0]
        sizes, strides, gaps, pads, counts = [], [], [], [], []
        for length in places:
            size, stride, gap = self.pick((1, 2, 3, 5)), self.pick((1, 1, 2, 3)), self.pick(dilations)
            span = (size - 1) * gap + 1
            before = self.random.randrange(size)
            after = max(self.random.randrange(size), span - before - (1 if isinstance(length, str) else length))
            spare = before + after - span
            counts.append(OTHER_ROWS if isinstance(length, str) else (length + spare) // stride + 1)
            sizes, strides, gaps, pads = [*sizes, size], [*strides, stride], [*gaps, gap], [*pads, [before, after]]
        options = f"stride = {strides}, padding = {pads}" + f", dilation = {gaps}" * (len(dilations) > 1)
        return self.like((*lead, *places, channels)), sizes, options, (*lead, *counts)

    def keep(self, text, shape):
        """A row count of its own would fit no other value, so those rows are reduced."""
        if shape[0] == OTHER_ROWS:
            text, shape = f"{self.pick(('mean', 'max'))}({text}, axis = 0)", shape[1:]
        self.let(text, shape)

    def convolution(self):
        groups, each, outputs = self.pick((1, 1, 2, 16)), self.pick((1, 1, 3, 16)), self.pick((1, 2, 17))
        x, sizes, options, shape = self.windowed(groups * each, (1, 1, 2))
        taps = (groups * outputs, each, *sizes)
        weight = self.like(taps) if self.chance(0.15) else self.stored(taps, terms=prod(taps[1:]))
        bias = self.pick(("none", self.stored(taps[:1]).text))
        text = f"tanh(conv{len(sizes)}d({x.text}, {weight.text}, {bias}, {options}, groups = {groups}))"
        self.keep(text, (*shape, groups * outputs))

    def pooling(self):
        x, sizes, options, shape = self.windowed(self.pick((1, 3, 32)), (1,))
        fn, more = self.pick((("max", ""), ("avg", ""), ("avg", ", count_include_pad = false")))
        self.keep(f"{fn}_pool{len(sizes)}d({x.text}, {sizes}, {options}{more})", (*shape, x.shape[-1]))
