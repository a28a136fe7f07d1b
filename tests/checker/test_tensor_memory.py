"""Each rule of order for tensor memory, on a few lines of machine IR."""

import re

import pytest

from hocket import _core

SUM = 'a_at = [0], acc_at = [0], b_at = [0], b_form = [32, 0, 256, 0, 0, 1024], first = 1, m = 128, types = "f16.f16"'
MOVE = '{count = 32, shape = "32x32b", words = 32}'

# A warp multiplies into a ring of sums, and a warp group reads them, and sometimes writes them back.
KERNEL = f"""machine kernel sums(%n: i32) {{shared_bytes = 2048, warps = 5}} {{
  %word_ring = buffer {{alignment = 16, offset = 1024, slot_bytes = 4, slots = 1}} : buffer
  %tile_ring = buffer {{alignment = 1024, offset = 0, slot_bytes = 1024, slots = 1}} : buffer
  %sum_full = barriers {{arrivals = 1, offset = 1040, slots = 2}} : buffer
  %sum_empty = barriers {{arrivals = 4, offset = 1056, slots = 2}} : buffer
  %word = slot %word_ring : slot
  %tile = slot %tile_ring : slot
  %warp = warp {{first = 0}} : i32
  %leads = elect : bool
  %is_first = eq %warp, i32(0) : bool
  if %is_first {{
    allocate_tensor %word {{columns = 128}}
    if %leads {{
      init_barriers %sum_full
      init_barriers %sum_empty
      store_shared %tile, i32(0), i32(0) {{count = 1, width = 1}}
      fence {{of = "shared"}}
      yield
    }} else {{
      yield
    }}
    yield
  }} else {{
    yield
  }}
  sync {{barrier = 0, warps = 5}}
  %base = tensor_base %word : i32
  %sum = tensor_buffer %base {{columns = 32, offset = 0, slots = 2}} : buffer
  %left_ring = tensor_buffer %base {{columns = 8, offset = 64, slots = 1}} : buffer
  role {{first_warp = 0, name = "reader", warps = 4}} {{
    %get = cursor {{slots = 2}} : cursor
    %place = mul %warp, i32(2097152) : i32
    for i32(0), %n, i32(1) (%i: i32) {{
      await_barrier %sum_full, %get
      tensor_fence {{after}}
      %cells = slot %sum, %get : slot
      %x = load_tensor %cells, %place {MOVE} : f32[32]
      tensor_wait
      %is_zero = eq %x, f32(0) : bool[32]
      %changes = any %is_zero : bool
      if %changes {{
        store_tensor %cells, %place, %x {MOVE}
        tensor_wait {{stores}}
        yield
      }} else {{
        yield
      }}
      tensor_fence
      sync_warp
      %empty = slot %sum_empty, %get : slot
      if %leads {{
        arrive %empty
        yield
      }} else {{
        yield
      }}
      advance %get
      yield
    }}
    sync {{barrier = 1, warps = 5}}
    if %is_first {{
      free_tensor %base {{columns = 128}}
      yield
    }} else {{
      yield
    }}
    yield
  }}
  role {{first_warp = 4, name = "multiplier", warps = 1}} {{
    %left = slot %left_ring : slot
    if %leads {{
      %put = cursor {{slots = 2}} : cursor
      for i32(0), %n, i32(1) (%j: i32) {{
        await_barrier %sum_empty, %put {{previous_lap}}
        tensor_fence {{after = 1}}
        %result = slot %sum, %put : slot
        tensor_mma %result, %left, %tile, bool(0) {{{SUM}, n = 32}}
        tensor_mma %result, %left, %tile, bool(1) {{{SUM}, n = 32}}
        %full = slot %sum_full, %put : slot
        tensor_commit %full
        advance %put
        yield
      }}
      yield
    }} else {{
      yield
    }}
    sync_warp
    sync {{barrier = 1, warps = 5}}
    yield
  }}
  yield
}}
"""
COPY = 'tensor_copy %left, %tile {form = [32, 0, 256, 0, 0, 1024], from_at = [0], shape = "128x256b", to_at = [0]}\n'
LOOP = "for i32(0), %n, i32(1) (%j"


def verdict_with(old, new):
    assert old in KERNEL
    return _core.check(_core.parse(KERNEL.replace(old, new, 1)))


def test_the_kernel_is_proved():
    verdict = verdict_with("", "")
    assert verdict.name == "proved", verdict.message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n = 32}\n        %full", "n = 16}\n%full", "the product into .* races with the product into"),
        ("%result = slot", f"{COPY}%result = slot", "the copy into .* races with the (copy|product)"),
        ("tensor_commit %full", "arrive %full", "the read of .* races with the product into"),
        ("tensor_wait\n", "", "the write to .* races with the read of"),
        ("tensor_wait {stores}", "", "races with the write to"),
        ("tensor_fence\n", "", "no tcgen05 fence before the signal"),
        ("tensor_fence {after}", "", "the read of .* no tcgen05 fence after the wait"),
        ("tensor_fence {after = 1}", "", "the product into .* no tcgen05 fence after the wait"),
        ('fence {of = "shared"}', "", "the product that reads .* no proxy fence"),
        ("mul %warp, i32(2097152)", "mul %warp, i32(0)", r"\(warp 1\) leaves that warp's lanes"),
        ("free_tensor %base {columns = 128}", "", "without freeing its tensor memory"),
        ("sync {barrier = 1, warps = 5}", "signal i32(1) {warps = 5}", "freeing tensor memory .* races with"),
    ],
)
def test_a_broken_rule_is_refuted(old, new, message):
    verdict = verdict_with(old, new)
    assert verdict.name == "refuted" and re.search(message, verdict.message), verdict.message


def test_a_product_follows_a_copy_in_order():
    copied = KERNEL.replace(LOOP, COPY + LOOP)
    verdict = _core.check(_core.parse(copied))
    assert verdict.name == "refuted" and "races with the copy" in verdict.message and "n = 0" in verdict.message
    asserted = copied.replace("  %word = ", '%some = lt i32(0), %n : bool\nassert %some {message = ""}\n%word = ')
    assert _core.check(_core.parse(asserted)).name == "proved"


def test_a_wait_that_a_warp_may_skip_ends_nothing_before_it():
    text = KERNEL.replace("tensor_wait\n", "").replace("store_tensor", "tensor_wait\nstore_tensor")
    verdict = _core.check(_core.parse(text))
    assert verdict.name == "refuted" and "races with the read of" in verdict.message


@pytest.mark.parametrize(
    ("old", "new"), [("offset = 64", "offset = 60"), ("offset = 64", "offset = 124"), ("a_at = [0]", "a_at = [4]")]
)
def test_columns_that_are_not_a_slots_own_have_no_proof(old, new):
    assert verdict_with(old, new).name == "unknown"
