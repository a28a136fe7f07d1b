"""Counts the machine instructions in a step of a kernel's main loop, with NVIDIA's disassembler."""

import re
import subprocess
import tempfile

from cuda.pathfinder import find_nvidia_binary_utility


def disassembled(cubin):
    """The text of each instruction, and the place that each label marks."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", "--no-dataflow", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code, labels = [], {}
    for label, instruction in re.findall(r"^(\S+):$|^\s+/\*\w+\*/\s+(.*?)\s*;", listing, re.M):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    return code, labels


def step_length(code, labels, product=r"GMMA|UTC.MMA"):
    """The instructions in the shortest step of any innermost loop with such products, or 0 if there is none.

    A step branches past whatever it can, except for products. That leaves out what only some steps do, such as masking
    or a deferred store, and the retries of waits.
    """
    jumps = {at: labels[found[1]] for at, text in enumerate(code) if (found := re.search(r"BRA\b.*`\((.+)\)", text))}
    is_product = [bool(re.search(product, text)) for text in code]
    is_conditional = {at: code[at].startswith("@") or "," in code[at] for at in jumps}
    end = max(at for at, text in enumerate(code) if text.endswith("EXIT"))  # retries lie beyond, and jump back
    loops = [(head, at) for at, head in jumps.items() if head < at < end and any(is_product[head:at])]

    def length(head, tail):
        best = {head: (0, 0)}  # the way to each place with the most products, and then the fewest instructions
        for at in range(head, tail):
            if at in best:
                onward = best[at][0] - is_product[at], best[at][1] + 1
                for place in [at + 1] if at not in jumps else [jumps[at]] + [at + 1] * is_conditional[at]:
                    if place > at:
                        best[place] = min(best.get(place, onward), onward)
        return best[tail][1] + 1

    innermost = (a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops))
    return min((length(*loop) for loop in innermost), default=0)


def _written(instruction):
    """The numbers of the registers that it writes."""
    found = re.match(r"(?:@\S+ )?(?!ST|RED|BAR|NANOSLEEP|SYNCS|.SETP|R2UR)(\S+) (?:!?P\w+, )?R(\d+)", instruction)
    if not found:
        return range(0)
    name, first = found[1], int(found[2])
    if "GMMA" in name:
        return range(first, first + int(name.split("x")[1]) // 2)
    return range(
        first, first + (4 if re.search(r"\.128|\.4$", name) else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1)
    )


def kept_operands(code, labels):
    """For each wgmma of a loop whose left operand is in registers from before the loop: whether the loop spares them.

    A rotated loop does not, since each step makes the operand of the next.
    """
    end = max(at for at, text in enumerate(code) if text.endswith("EXIT"))
    verdicts = []
    for tail, text in enumerate(code[:end]):
        jump = re.search(r"BRA\b.*`\((.+)\)", text)
        step = [_written(each) for each in code[labels[jump[1]] : tail]] if jump else []
        for at, each in enumerate(code[tail - len(step) : tail]):
            operand = re.search(r"GMMA\S+ R\d+, R(\d+),", each)
            if operand and not any(int(operand[1]) in written for written in step[:at]):
                verdicts.append(not any(int(operand[1]) in written for written in step))
    return verdicts
