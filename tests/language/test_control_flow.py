"""Random programs of branches, loops, calls and early exits, against Python itself."""

import random
import textwrap

import numpy as np
import pytest

import hocket as ct

VARIABLES = ("a", "b", "c")


class Writer:
    """Writes functions of three integers that end, and that mean the same in Python and in a kernel."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = 0
        self.helpers = []

    def atom(self):
        return self.random.choice([*VARIABLES, *VARIABLES, str(self.random.randrange(5))])

    def expression(self):
        forms = [
            "{0}",
            "{0}",
            "({0} + {1}) % 97",
            "({0} * 3 - {1}) % 89",
            "{0} if {2} else {1}",
            "({0} > 2 or {1} < 2) + {1}",
        ]
        forms += [f"{helper}({{0}}, {{1}}, c)[0]" for helper in self.helpers]
        return self.random.choice(forms).format(self.atom(), self.atom(), self.condition())

    def condition(self):
        forms = ["{0} < {1}", "{0} % 2", "{0} % 3 == 0", "{0} < {1} <= {2}", "not {0} or {1} > {2}", "{0} in (1, {1})"]
        return self.random.choice(forms).format(self.atom(), self.atom(), self.atom())

    def block(self, depth, loops):
        statements = [self.statement(depth, loops) for _ in range(self.random.randint(1, 3))]
        return textwrap.indent("\n".join(statements), "    ")

    def statement(self, depth, loops):
        kinds = [self.assignment] * 3 + [self.exit] + [self.branch, self.branch, self.loop] * (depth < 3)
        return self.random.choice(kinds)(depth + 1, loops)

    def assignment(self, depth, loops):
        first, second = self.random.sample(VARIABLES, 2)
        forms = [
            f"{first} = {self.expression()}",
            f"{first}, {second} = {second}, {self.expression()}",
            f"note({first})",
        ]
        return self.random.choice(forms)

    def exit(self, depth, loops):
        exits = ["break", "continue"] * bool(loops) + [f"return {self.atom()}, b, c"] * ("for" not in loops)
        statement = self.random.choice(exits)
        return statement if self.random.random() < 0.3 else f"if {self.condition()}:\n    {statement}"

    def branch(self, depth, loops):
        otherwise = f"\nelse:\n{self.block(depth, loops)}" if self.random.random() < 0.5 else ""
        return f"if {self.condition()}:\n{self.block(depth, loops)}{otherwise}"

    def loop(self, depth, loops):
        self.counters += 1
        i, bound = f"i{self.counters}", f"{self.atom()} % 5"
        if self.random.random() < 0.4:
            counter = self.random.choice([i, *VARIABLES])
            header = f"for {counter} in range(1, {bound} + 1, {self.random.randint(1, 2)}):"
            return f"{header}\n{self.block(depth, [*loops, 'for'])}"
        body = self.block(depth, [*loops, "while"])
        if self.random.random() < 0.5:
            return f"{i} = 0\nwhile {i} < {bound}:\n    {i} += 1\n{body}"
        header = f"{i} = 0\nwhile True:\n    {i} += 1\n    last{i} = a\n    if {i} > {bound}:\n        break"
        return f"{header}\n{body}\nb = last{i}"

    def program(self):
        functions = []
        for name in ("helper", "main"):
            functions.append(f"def {name}(a, b, c):\n{self.block(0, [])}\n{self.block(0, [])}\n    return a, b, c\n")
            self.helpers.append(name)
        return "def program(a, b, c, note):\n" + textwrap.indent("".join(functions) + "return main(a, b, c)\n", "    ")


def check(launch, module_of, seed):
    source = Writer(seed).program()
    program = module_of(source)["program"]

    @ct.kernel
    def kernel(inputs, out):
        row = ct.bid(0)

        def note(value):
            ct.store(out, (row, 3), (ct.load(out, (row, 3), ()) * 7 + value) % 1009)

        arguments = tuple(ct.load(inputs, (row, i), ()) for i in ct.static_iter(range(3)))
        ct.store(out, (row, 0), ct.astile((program(*arguments, note),), dtype=ct.int32))

    inputs, out = np.random.default_rng(seed).integers(0, 9, (12, 3), np.int32), np.zeros((12, 4), np.int32)
    launch((len(inputs),), kernel, inputs, out)
    for arguments, result in zip(inputs.tolist(), out.tolist(), strict=True):
        notes = []
        expected = program(*arguments, notes.append)
        digest = sum(value * pow(7, age, 1009) for age, value in enumerate(reversed(notes))) % 1009
        assert result == [*expected, digest], f"seed {seed}, arguments {arguments}:\n{source}"


@pytest.mark.backends("interpreter")
def test_many_random_programs(launch, module_of):
    for seed in range(100, 250):
        check(launch, module_of, seed)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(launch, module_of, seed):
    check(launch, module_of, seed)


def test_tiles_pass_through_every_exit(launch):
    def step(x, i):
        if i > 2:
            return x * 2
        return x + 1

    @ct.kernel
    def kernel(out, count):
        if ct.bid(0) > 0:
            return
        x = ct.arange(64, dtype=ct.int32)
        for i in range(count):
            if i == 1:
                continue
            x = step(x, i)
            if i == 4:
                break
        ct.store(out, 0, x)

    for count, expected in [(0, np.arange(64)), (3, np.arange(64) + 2), (2**31 - 1, (np.arange(64) + 2) * 4)]:
        out = np.zeros(64, np.int32)
        launch((2,), kernel, out, count)
        np.testing.assert_array_equal(out, expected)


def test_a_counter_near_the_largest_integer_does_not_wrap(launch):
    @ct.kernel
    def kernel(out, start, stop):
        trips = 0
        for _ in range(start, stop, 7):
            trips += 1
            if trips == 5:
                break
        ct.store(out, 0, trips)

    out = np.zeros(1, np.int32)
    launch((1,), kernel, out, 2**31 - 11, 2**31 - 1)
    assert out[0] == 2
