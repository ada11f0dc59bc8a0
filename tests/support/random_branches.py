"""Seeded random programs with run-time branches, early returns, looped layers and replacements."""

import random
from contextlib import contextmanager

from random_programs import _Writer
from random_values import count

from lanec import PASSES

DEEPEST = 3


def switched_off(seed):
    return ((), random.Random(seed).sample(PASSES, 5), (), (), set(PASSES) - {"branches"})[seed % 5]


def random_branches(seed, large=False, wide=True):
    """`decode` for an odd seed, and else two named steps."""
    writer = _BranchWriter(seed, large, wide)
    if seed % 2:
        writer.decode_step(6)
    else:
        writer.named_step("first", 5)
        writer.named_step("second", 5)
    if "sigmoid(" in writer.program.text and writer.chance(0.5):
        writer.program.text += "replace fn sigmoid(x) { return sigmoid(x) if sum(ones([2])) > 1 else 1 - sigmoid(x) }\n"
    return writer.program


class _BranchWriter(_Writer):
    depth = 0

    def finish(self, header, length):
        for _ in range(3):
            self.pick((self.branch, self.branch, self.early_return, self.looped))()
            self.pick((self.product, self.write, self.unary))()
        super().finish(header, length)

    def condition(self):
        forms = [f"{self.like((), 'i32').text} % {self.pick((2, 3))} {self.pick(('==', '!='))} 0"] * 3
        forms += [f"{self.like((1,), exact=True).text} > 0"]
        if self.decoding:
            forms += ["(token + pos) % 2", "token % 3 == 1", "token > 3", "pos % 4 != 3", "pos >= 2", "token < 0"]
        return self.pick(forms)

    @contextmanager
    def block(self, head):
        """Values and state that are made inside are not used after it."""
        values, state = list(self.values), list(self.state)
        self.lines.append(head + " {")
        self.depth += 1
        choices = [self.product] * 4 + [self.write] * 3 + [self.unary, self.binary, self.gather, self.reduce]
        choices += [self.attention, self.check, self.recurrence, *[self.cache] * 3 * self.decoding]
        choices += [self.branch, self.early_return] * (self.depth < DEEPEST)
        for _ in range(self.pick((1, 2, 3))):
            self.pick(choices)()
        yield
        self.depth -= 1
        self.lines.append("}")
        self.values, self.state = values, state

    def result_shape(self):
        return self.some(lambda x: count(x.shape) < 2000 and all(x.shape)).shape

    def result(self, shape):
        """It depends on the block's last value."""
        last = self.typed(self.values[-1], "f32")
        return f"tanh({self.like(shape).text}) + tanh(sum({last.text}, axis = none) / {max(1, count(last.shape))})"

    def branch(self):
        shape, name = self.result_shape(), self.name("m")
        self.lines.append(f"{name} = {self.like(shape).text}")
        conditions = [self.condition() for _ in range(self.pick((1, 1, 2)))]
        heads = [f"if {conditions[0]}", *(f"else if {x}" for x in conditions[1:]), *["else"] * self.chance(0.4)]
        keys = self.name("keys") if self.decoding and self.chance(0.4) else ""  # a cache that several arms use
        self.lines += [f"tensor {keys}[context, 2, 16]"] * bool(keys)
        for head in heads:
            with self.block(head):
                if keys:
                    self.lines.append(f"{keys}[pos] := {self.like((2, 16)).text}")
                if keys and self.chance(0.7):
                    self.attend(keys, keys, 2, 16, 16, (), "pos")
                if self.chance(0.9):
                    self.lines.append(f"{name} = {name} / 2 + {self.result(shape)}")
        self.let(name, shape)

    def early_return(self):
        shape, name = self.result_shape(), self.name("f")
        with self.block(f"fn {name}()"):
            with self.block(f"if {self.condition()}"):
                nested = self.chance(0.4)
                line = f"return {self.result(shape)}"
                self.lines.append(f"if {self.condition()} {{ {line} }}" if nested else line)
            self.pick((self.product, self.write))()
            self.lines.append(f"return {self.result(shape)}")
        self.let(f"{name}()", shape)

    def looped(self):
        """Its weights are named by the layer's path, which an empty name leaves as it is."""
        shape, name, carried = self.result_shape(), self.name("f"), self.name("m")
        self.lines.append(f"{carried} = {self.like(shape).text}")
        self.let(carried, shape)
        argument = self.values[-1].text
        with self.block(f"layer {name}(name, {argument})"):
            self.lines.append(f"return {argument} / 2 + {self.result(shape)}")
        self.lines.append(f'for r in range(2) {{ instance "pass{{r}}" {{ {carried} = {name}("", {carried}) }} }}')
        self.let(carried, shape)
