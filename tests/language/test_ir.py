"""What the IR of plain kernels looks like, since every pass starts from it."""

import re


def ops_of(text):
    return re.findall(r"^ +(?:%[^=\n]* = )?([a-z_]+)", text, re.MULTILINE)


def test_a_product_loop_is_one_for_that_carries_only_its_accumulator(ir_of):
    body = """
        acc = ct.zeros((1, 16, 16), ct.float32)
        scale, unused = 2, 0
        for k in range(n):
            if A.ndim == 3:
                scale = 3
            unused += 1
            a = ct.load(A, (0, k), (16, 8))
            acc = ct.mma(a[None], ct.load(A, (k, 0), (8, 16), order="F"), acc)
        ct.store(A, (0, 0), acc.reshape((16, 16)) * scale)
    """
    text = ir_of(body)
    assert text == ir_of(body)
    assert re.search(r"%acc\.\d+ = for .*\(%k: i32, %acc\.\d+: f32\[1, 16, 16\]\)", text)
    assert re.search(r"%a = load .*axes = \[0, 1\].* : f32\[16, 8\]", text)
    assert re.search(r"load .*axes = \[1, 0\].* : f32\[8, 16\]", text)
    assert re.search(r"mma %a, .* : f32\[16, 16\]", text)
    assert not {"if", "while", "add"} & set(ops_of(text))


def test_an_early_return_is_one_branch_without_results(ir_of):
    text = ir_of("if n == 0:\n    return\nct.store(V, 0, n)")
    assert [op for op in ops_of(text) if op != "constant"] == ["eq", "not", "if", "view", "store"]


def test_continue_leaves_a_for_with_one_branch(ir_of):
    body = """
        total = ct.zeros(8, ct.int32)
        for i in range(n):
            if i % 3 == 0:
                continue
            total += ct.load(V, i, 8)
        ct.store(V, 0, total)
    """
    ops = ops_of(ir_of(body))
    assert (ops.count("for"), ops.count("if"), ops.count("broadcast")) == (1, 1, 1)


def test_a_while_carries_no_flag(ir_of):
    text = ir_of("i = 0\nwhile i < n:\n    i += 2\nct.store(V, 0, i)")
    assert re.search(r"%i = while .* : i32 \(%i\.1: i32\)", text)
    assert "if" not in ops_of(text)
