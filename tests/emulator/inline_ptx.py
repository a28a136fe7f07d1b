"""Writes the inline assembly of wgmma, whose operand lists are too long to type."""


def wgmma(n, types, *, in_registers=False, accumulates, constraint="+f", transposes=("0", "0")):
    """One statement over the C++ names `d`, `a` and `b`. `accumulates` and `transposes` are C++ expressions."""
    count = n // 2
    depth = {"tf32": 8, "f16": 16, "bf16": 16}.get(types[0], 32)
    is_integer = types[0] in ("s8", "u8")

    def names(first, number):
        return "{" + ", ".join(f"%{first + i}" for i in range(number)) + "}"

    flags = "" if is_integer else ", 1, 1"
    if depth == 16:
        flags += f", %{count + 3}" if in_registers else f", %{count + 2}, %{count + 3}"
    a = names(count + 4, 4) if in_registers else f"%{count + 4}"
    inputs = ['"l"(b)', f'"r"(int({accumulates}))', *(f'"n"({flag})' for flag in transposes)]
    inputs += [f'"r"(a[{i}])' for i in range(4)] if in_registers else ['"l"(a)']
    outputs = [f'"{constraint}"(d[{i}])' for i in range(count)]
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{'s32' if is_integer else 'f32'}.{types[0]}.{types[1]}"
    return (
        f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; '
        f'{opcode} {names(0, count)}, {a}, %{count}, p{flags}; }}" : {", ".join(outputs)} : {", ".join(inputs)});'
    )
