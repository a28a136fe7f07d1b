"""Small changes to machine IR text: each wait, arrival, fence and count is removed or altered in turn."""

import re
from dataclasses import dataclass

WAITS = [
    "await_barrier",
    "await_signal",
    "await_copies",
    "sync",
    "sync_cluster",
    "await_cluster",
    "sync_warp",
    "tma_wait",
    "mma_wait",
    "tensor_wait",
]
SIGNALS = [
    "arrive",
    "arrive_at",
    "arrive_after_copies",
    "signal",
    "advance",
    "tma_commit",
    "mma_commit",
    "tensor_commit",
]
OTHERS = ["fence", "mma_fence", "init_barriers", "tma_load", "multicast", "store_async", "signal_cluster"]
OTHERS += ["tensor_fence", "free_tensor"]
ACCESSES = ["load_shared", "store_shared", "load_matrices", "store_matrices", "copy_async", "tma_store", "wgmma"]
ACCESSES += ["load_tensor", "store_tensor", "tensor_mma", "tensor_copy", "free_tensor"]
ARRIVALS = ["arrive", "arrive_at", "arrive_after_copies", "signal", "tensor_commit", "tma_load", "multicast"]

# The amounts by which each count of an op is altered.
COUNTS = {
    "barriers": {"arrivals": (-1, 1)},
    "arrive": {"bytes": (-16, 16)},
    "multicast": {"blocks": (-1, 1)},
    "tensor_commit": {"blocks": (-1, 1)},
    "sync": {"warps": (-1, 1)},
    "signal": {"warps": (-4, 4)},
    "await_signal": {"warps": (-4, 4)},
    "tma_wait": {"pending": (-1, 1)},
    "mma_wait": {"pending": (-1, 1)},
    "set_registers": {"count": (8,)},
}


@dataclass(frozen=True)
class Mutant:
    change: str  # such as "remove fence shared"
    line: int  # of the IR text
    text: str


def opcode(line):
    found = re.match(r"\s*(?:%.*? = )?([a-z_]+)\b", line) if " = " in line.partition("{")[0] else None
    return found[1] if found else next(iter(line.split()), "")


def label(line):
    kind = re.search(r'of = "(\w+)"', line) or re.search(r"\b(read|after|stores)( = 1|\})", line)
    return opcode(line) + (f" {kind[1]}" if kind else "")


def indent(line):
    return len(line) - len(line.lstrip())


def end_of(lines, first):
    """The line after the op that starts at `first`, with its regions."""
    end = first + 1
    while end < len(lines) and (indent(lines[end]) > indent(lines[first]) or lines[end].strip() == "} else {"):
        end += 1
    return end + 1 if lines[first].endswith("{") else end


def holds(lines, first, opcodes):
    return any(opcode(line) in opcodes for line in lines[first : end_of(lines, first)])


def altered_counts(line):
    for name, amounts in COUNTS.get(opcode(line), {}).items():
        found = re.search(rf"\b{name} = (\d+)", line)
        for amount in amounts if found else ():
            if int(found[1]) + amount >= (0 if name == "pending" else 1):
                altered = line.replace(found[0], f"{name} = {int(found[1]) + amount}")
                yield f"{'raise' if amount > 0 else 'lower'} {name} of {label(line)}", [altered]


def altered_control(line):
    if opcode(line) == "for":
        head, start, stop, tail = re.fullmatch(r"(.*?\bfor )(\S+), (\S+)(, .*)", line).groups()
        dtype = re.search(r"\(%\S+: (\w+)", tail)[1]
        step = re.match(r", ([^\s,(]+)", tail)[1]
        for change, op in ("lengthen", "add"), ("shorten", "sub"):
            yield f"{change} loop", [f"%mutant = {op} {stop}, {step} : {dtype}", f"{head}{start}, %mutant{tail}"]
        yield "delay loop", [f"%mutant = add {start}, {step} : {dtype}", f"{head}%mutant, {stop}{tail}"]
    elif opcode(line) == "if":
        for change, truth in ("force", 1), ("skip", 0):
            yield f"{change} branch", [re.sub(r"\bif \S+", f"if bool({truth})", line, count=1)]


def replacements(lines, at):
    line = lines[at]
    name = opcode(line)
    if name in WAITS + SIGNALS + OTHERS:
        yield f"remove {label(line)}", []
    if name in [*SIGNALS, "sync", "await_signal"]:
        yield f"repeat {label(line)}", [line, line]
    if name == "await_barrier":
        bare = re.sub(r" \{previous_lap( = 1)?\}", "", line)
        yield "flip lap", [bare if bare != line else re.sub(r"(, \S+)", r"\1 {previous_lap}", line, count=1)]
    if name == "arrive_at":
        yield "misdirect arrive_at", [re.sub(r"(arrive_at \S+), \S+", r"\1, i32(0)", line)]
    yield from altered_counts(line)
    if holds(
        lines,
        at,
        ["await_barrier", "arrive", "arrive_at", "advance", "signal", "await_signal", "init_barriers", "tensor_commit"],
    ):
        yield from altered_control(line)


def postponed(lines, at):
    """The lines with a wait or a fence moved past the next op of its region that touches shared memory or signals."""
    after = at + 1
    while indent(lines[after]) == indent(lines[at]) and opcode(lines[after]) not in ("yield", "role"):
        end = end_of(lines, after)
        if holds(lines, after, [*ACCESSES, *ARRIVALS, *(["sync"] if opcode(lines[at]).startswith("tensor") else [])]):
            return lines[:at] + lines[at + 1 : end] + [lines[at]] + lines[end:]
        after = end
    return None


def hastened(lines, at):
    """The lines with a commit or a fence moved before the last op of its region that it has to follow."""
    before = at - 1
    while indent(lines[before]) >= indent(lines[at]):
        if (
            indent(lines[before]) == indent(lines[at])
            and opcode(lines[before]) != "}"
            and holds(lines, before, [*WAITS, "tensor_mma", "tensor_copy"])
        ):
            # A commit takes along the slot of its barrier.
            moved = [i for i in range(before, at) if lines[i].split()[0] in lines[at].split()[1:2]] + [at]
            return (
                lines[:before]
                + [lines[i] for i in moved]
                + [x for i, x in enumerate(lines) if i >= before and i not in moved]
            )
        before -= 1
    return None


def mutants_of(text):
    lines = text.splitlines()
    for at, line in enumerate(lines[1:-1], 1):
        for change, new in replacements(lines, at):
            yield Mutant(change, at + 1, "\n".join(lines[:at] + new + lines[at + 1 :]))
        if opcode(line) in [*WAITS, "fence", "tensor_fence"] and (moved := postponed(lines, at)):
            yield Mutant(f"postpone {label(line)}", at + 1, "\n".join(moved))
        if opcode(line) in ["tensor_commit", "tensor_fence"] and (moved := hastened(lines, at)):
            yield Mutant(f"hasten {label(line)}", at + 1, "\n".join(moved))
