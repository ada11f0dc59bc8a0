"""More operations for random programs: hashes."""

from random_operations import Operations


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
