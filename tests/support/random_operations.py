"""The operations that random programs are made of."""

from math import prod

from random_values import MOST_ELEMENTS, Values, along, count, dims


class Operations(Values):
    """Each method adds one operation on the values so far."""

    def unary(self):
        x = self.typed(self.some(), "f32")
        smooth = ["tanh(@)", "sigmoid(@)", "silu(@)", "gelu(@)", "gelu_tanh(@)", "softplus(@)", "sin(@)", "cos(@)"]
        smooth += ["exp(-abs(@))", "log(1 + @ * @)", "sqrt(1 + abs(@))", "erf(@)", "@ * 0.7 + 0.1", "tanh(@) ** 2"]
        exact = ["-@", "--@", "abs(@)", "relu(@)", "@ * 1", "@ + 0", "@", "clamp(@, -1, 1)"]
        exact += ["floor(@)", "ceil(@)", "round(@)", "f16(@)", "bf16(@)", "@ % 0.75", "@ // 1.5"] * x.exact
        form = self.pick(smooth + exact)
        self.let(form.replace("@", x.text), x.shape, exact=x.exact and form in exact)

    def binary(self):
        x = self.some()
        if x.dtype == "bool":
            form, y, dtype = self.pick(("A and B", "A or not B", "A == B")), self.partner(x, "bool"), "bool"
        elif x.exact and self.chance(0.25):
            form, y, dtype = self.pick(("A < B", "A >= B", "A != B")), self.partner(x, x.dtype, True), "bool"
        elif x.dtype == "i32":
            forms = ("A + B", "A - B", "A * B", "A // (B % 5 + 1)", "A % (B % 3 - 4)", "maximum(A, B)", "-A * 3 + 1")
            form, y, dtype = self.pick(forms), self.partner(x, "i32"), "i32"
        else:
            forms = ("A + B", "(A - B) / 2", "A * tanh(B)", "A / (1 + B * B)", "minimum(A, B)", "silu(B) * tanh(A)")
            form, y, dtype = self.pick(forms), self.partner(x, "f32"), "f32"
        self.let(form.replace("A", x.text).replace("B", y.text), x.shape, dtype)

    def where(self):
        x = self.some()
        test, y = self.partner(x, "bool"), self.partner(x, x.dtype)
        self.let(f"where({test.text}, {x.text}, {y.text})", x.shape, x.dtype, x.exact and y.exact)

    def convert(self):
        self.typed(self.some(lambda x: x.exact), self.pick(("f32", "i32", "bool")))

    def axis(self, x):
        return self.random.randrange(len(x.rows), len(x.shape))

    def view(self):
        x = self.tensor()
        axis, other, kind = self.axis(x), self.axis(x), self.random.randrange(6)
        before = ":, " * axis
        if kind == 0:
            shape = along(along(x.shape, axis, x.shape[other]), other, x.shape[axis])
            text = f"transpose({x.text}, {axis}, {other})"
        elif kind == 1:
            first = self.pick([n for n in range(1, 65) if prod(x.fixed) % n == 0])
            shape = (*x.rows, *self.pick(((first, prod(x.fixed) // first), (prod(x.fixed),), x.fixed[::-1])))
            text = f"reshape({x.text}, {dims(shape)})"
        elif kind == 2:
            text, shape = f"{x.text}[{before}{self.random.randrange(x.shape[axis])}]", along(x.shape, axis)
        elif kind == 3 and len(x.shape) < 4:
            text, shape = f"{x.text}[{before}none]", along(x.shape, axis, 1, x.shape[axis])
        else:
            part, size = self.slice(x.shape[axis])
            text, shape = f"{x.text}[{before}{part}]", along(x.shape, axis, size)
        self.let(text, shape, x.dtype, x.exact)

    def across_rows(self):
        x = self.some(lambda x: x.rows == ("T",))
        if not x.rows:
            return
        forms = [("@[0]", ()), ("@[-1]", ()), ("@[::-1]", ("T",)), ("concat([@, @], axis = 0)", ("2 * T",))]
        forms += [("concat([@[0][none], @], axis = 0)", ("T + 1",)), ("@[::2]", ("(T + 1) // 2",))]
        forms += [("concat([@[1:], @[0][none]], axis = 0)", ("T",))]
        if x.fixed and all(x.fixed) and self.chance(0.2):
            shape = (f"{x.fixed[0]} * T", *x.fixed[1:])
            if 1 < x.fixed[0] < 4:
                self.let(f"reshape({x.text}, {dims(shape)})", shape, x.dtype, x.exact)
            return
        form, rows = self.pick(forms)
        self.let(form.replace("@", x.text), (*rows, *x.fixed), x.dtype, x.exact)

    def concat(self):
        x = self.some(lambda x: x.fixed)
        axis = self.axis(x)
        sizes = [self.pick((x.shape[axis], x.shape[axis], 0, 1, 3)) for _ in range(self.pick((1, 1, 2, 4)))]
        parts = [x, *(self.like(along(x.shape, axis, size), x.dtype) for size in sizes)]
        self.random.shuffle(parts)
        shape = along(x.shape, axis, x.shape[axis] + sum(sizes))
        text = f"concat({dims(part.text for part in parts)}, axis = {axis})"
        self.let(text, shape, x.dtype, all(part.exact for part in parts))

    def gather(self):
        x = self.stored((self.pick(self.sizes), 32 + self.pick(self.sizes))) if self.chance(0.2) else self.tensor()
        axis = self.random.randrange(len(x.shape))
        if self.chance(0.25) and x.fixed and not (x.rows and axis == 0):
            shape = along(x.shape, axis, self.pick((1, 2, 5)))
            text = f"take_along({x.text}, {self.ids(shape, x.shape[axis])}, axis = {axis})"
        else:
            picks = self.pick([(), (), (1,), (3,), (2, 2), *[self.some().rows] * (axis == 0)])
            text, shape = f"{x.text}[{':, ' * axis}{self.ids(picks, x.shape[axis])}]", along(x.shape, axis, *picks)
        if len(shape) <= 5:
            self.let(text, shape, x.dtype, x.exact)

    def reduce(self):
        x = self.some(lambda x: x.shape and x.dtype != "bool")
        axis, keep = self.random.randrange(len(x.shape)), self.chance(0.5)
        size = x.shape[axis]
        name = self.pick(["sum", *["max", "min", *["argmax"] * x.exact] * (size != 0)])
        text = f"{name}({x.text}, axis = {axis}, keepdims = {str(keep).lower()})"
        if name == "sum" and x.dtype == "f32":
            text += f" / {size or 1 if isinstance(size, int) else 4}"
        dtype = "i32" if name == "argmax" else x.dtype
        self.let(text, along(x.shape, axis, *[1] * keep), dtype, x.exact and name != "sum")

    def along_an_axis(self):
        x = self.tensor()
        axis = self.random.randrange(len(x.shape))
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        if x.exact and x.dtype != "bool" and self.chance(0.4):
            k, which = self.random.randint(1, min(size, 5)), self.pick((0, 1))
            self.lines.append(f"ranked0, ranked1 = top_k({x.text}, {k}, axis = {axis})")
            self.let(f"ranked{which}", along(x.shape, axis, k), (x.dtype, "i32")[which], True)
        elif x.dtype == "i32":
            self.let(f"cumsum({x.text}, axis = {axis})", x.shape, "i32")
        elif self.chance(0.08):
            self.lines.append(f"real, imaginary = rfft({self.typed(x, 'f32').text})")
            self.let(f"(real + imaginary) / {x.shape[-1]}", (*x.shape[:-1], x.shape[-1] // 2 + 1))
        else:
            forms = (f"cumsum(@, axis = #) / {size}", "softmax(@, #)", "rms_norm(@, 0.5, #)", "layer_norm(@, 0.5, #)")
            self.let(self.pick(forms).replace("@", self.typed(x, "f32").text).replace("#", str(axis)), x.shape)

    def product(self):
        x = self.typed(self.tensor(), "f32")
        *lead, k = x.shape
        n = self.pick([n for n in (*self.sizes, k) if n * k <= 300_000 and count(lead) * n <= 4 * MOST_ELEMENTS] or [1])
        if count(lead) * n * k > 3_000_000:
            return
        made = [self.let(self._product(x, lead, n, k), (*lead, n)) for _ in range(self.pick((1, 1, 2, 3)))]
        if len(made) > 1 and self.chance(0.5):
            self.let(f"silu({made[0].text}) * tanh({made[1].text})", (*lead, n))

    def _product(self, x, lead, n, k):
        def w(*shape):
            return self.stored(shape, terms=k).text

        kind = self.random.randrange(11)
        if kind == 0:
            return f"{x.text} @ {w(k, n)}"
        if kind == 1:
            return f"matvec({w(n + 3, 2 * k)}[2:{n + 2}, {self.pick(('::2', f':{k}'))}], {x.text})"
        if kind == 2:
            scale = self.pick(("0.5", self.stored((n, 1)).text, self.like((k,)).text, self.stored((n, k)).text))
            return f"matvec({w(n, k)} * {scale}, {x.text})"
        if kind == 3:
            return f"sum({w(n, k)} * {x.text}[..., none, :])"
        if kind in (4, 5):
            ids = self.ids(tuple(lead) if self.chance(0.7) else (), 3)
            return f"matvec({w(3, n, k)}[{ids}], {x.text})" if kind == 4 else f"vecmat({x.text}, {w(3, k, n)}[{ids}])"
        if kind == 6 and n * k <= MOST_ELEMENTS:
            return f"matvec({self.like((n, k)).text}, {x.text}) / {k}"
        if kind == 7:
            self.lines.append(f"joint = matvec({w(2 * n, k)}, {x.text}) + {self.stored((2 * n,)).text}")
            first, second = self.pick(((f":{n}", f"{n}:"), ("::2", "1::2")))
            return f"joint[..., {first}] * sigmoid(joint[..., {second}])"
        if kind == 8 and lead and isinstance(lead[-1], int) and lead[-1] < 9:
            return f"matvec({w(lead[-1], n, k)}, {x.text})"
        return f"matvec({w(n, k)}, {x.text})"

    def rope(self):
        x = self.typed(self.some(lambda x: len(x.fixed) >= 2 and x.shape[-1] >= 2 and all(x.shape)), "f32")
        if x.shape[-1] >= 2:
            freqs = self.stored((self.pick((x.shape[-1] // 2, max(1, x.shape[-1] // 4))),))
            pos, interleaved = self.like(self.pick(((), x.shape[:-2])), "i32"), self.pick(("true", "false"))
            self.let(f"rope({x.text}, {pos.text} % 9, {freqs.text}, {interleaved}) * 0.7", x.shape)

    def attend(self, keys, values, key_heads, d, dv, lead, pos):
        heads = key_heads * self.pick((1, 1, 2, 3))
        options = [f"pos = {pos}"] * bool(pos)
        if self.chance(0.3):
            options.append(f"window = {self.pick((1, 2, 7, 33))}")
        if self.chance(0.2):
            options.append(f"length = {self.like((), 'i32').text} % 50")
        if self.chance(0.2):
            options.append(f"sink = {self.like((heads,)).text}")
        if self.chance(0.3):
            bias, score = self.like((heads, 4)).text, self.name("score")
            forms = ("tanh(s) * 2", f"s + {bias}[h, (i - j) % 4]", "where(j % 3 == 1, -inf, s)", "s - abs(i - j) / 16")
            self.lines.append(f"fn {score}(s, h, i, j) {{ return {self.pick(forms)} }}")
            options += [f"score = {score}", "scale = 0.1"]
        arguments = [self.like((*lead, heads, d)).text, keys, values, *options]
        self.let(f"attention({', '.join(arguments)})", (*lead, heads, dv))

    def head_sizes(self):
        return self.pick((1, 2, 3)), self.pick((1, 4, 16, 32, 64)), self.pick((1, 5, 16, 32))

    def attention(self):
        key_heads, d, dv = self.head_sizes()
        slots = self.some().rows or (self.pick((1, 3, 32, 45, 150)),)
        keys, values = self.like((*slots, key_heads, d)), self.like((*slots, key_heads, dv))
        lead = self.pick(((), (2,), self.some().rows))
        pos = f"{self.like(self.pick((lead, ())), 'i32').text} % 160 - 1" if self.chance(0.6) else ""
        self.attend(keys.text, values.text, key_heads, d, dv, lead, pos)

    def check(self):
        self.lines.append(
            f'assert {self.like((), "i32").text} % {self.pick((19, 19, 997))} != 17, "{self.name("unlucky")}"'
        )
