"""A random program as a tree of statements, which prints as a module and can be made smaller."""

import dataclasses
import re
from dataclasses import dataclass, field


@dataclass
class Statement:
    """`stand_in` is a simpler statement that defines the same name. One that is `needed` keeps the program valid."""

    text: str
    stand_in: str | None = None
    needed: bool = False
    body: list["Statement"] | None = None


@dataclass
class Program:
    grid: tuple[int, int, int]
    hints: str = ""
    parameters: dict[str, object] = field(default_factory=dict)
    body: list[Statement] = field(default_factory=list)

    def source(self):
        """A module that defines `kernel`, `GRID` and `ARGUMENTS`."""
        body = "\n".join(lines(self.body, 1))
        words = set(re.findall(r"\w+", body))
        used = {name: value for name, value in self.parameters.items() if name in words}
        arguments = "".join(f"    {value!r},\n" for value in used.values())
        return (
            f"import hocket as ct\n\nGRID = {self.grid}\nARGUMENTS = [\n{arguments}]\n\n\n"
            f"@ct.kernel({self.hints})\ndef kernel({', '.join(used)}):\n{body}\n"
        )

    def shrunk(self, still_fails):
        """Simplifies one statement at a time, for as long as `still_fails` holds of the result."""
        best = self
        while True:
            before = best
            for path in reversed(list(paths(best.body))):
                candidates = (dataclasses.replace(best, body=body) for body in simplified(best.body, path))
                best = next(filter(still_fails, candidates), best)
            if best is before:
                return best


def lines(body, depth):
    for statement in body or [Statement("pass")]:
        yield "    " * depth + statement.text
        if statement.body is not None:
            yield from lines(statement.body, depth + 1)


def paths(body):
    for index, statement in enumerate(body):
        yield (index,)
        yield from ((index, *inner) for inner in paths(statement.body or []))


def simplified(body, path):
    """Each body in which the statement at `path` is gone or simpler."""
    index, *inner = path
    statement = body[index]
    if inner:
        choices = [[dataclasses.replace(statement, body=new)] for new in simplified(statement.body, inner)]
    else:
        choices = [] if statement.needed else [[]]
        if statement.stand_in:
            choices.append([Statement(statement.stand_in)])
        if statement.body and statement.text.startswith("if "):
            choices.append(statement.body)
    return [body[:index] + choice + body[index + 1 :] for choice in choices]
