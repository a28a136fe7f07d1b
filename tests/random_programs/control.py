"""Branches and loops."""

import contextlib

from .accesses import any_tile, store_value, tile_of
from .draft import MAX_DEPTH, NUMBERS, kind

CARRIED_BOUND = 50


def variable(draft):
    """A name that may be assigned again, with values within one bound."""
    start = draft.fit(draft.among(any_tile(draft), NUMBERS), CARRIED_BOUND)
    return draft.let(start.like(start.text, bound=CARRIED_BOUND))


def update(draft, variables):
    """Some statements, and then new values for the variables, which depend on the old ones."""
    known = len(draft.values)
    draft.statements(draft.between(1, 2))
    for old in variables:
        step = draft.fit(tile_of(draft, old.shape, old.dtype), CARRIED_BOUND)
        total = old.like(f"({old} + {step})", bound=2 * CARRIED_BOUND)
        draft.emit(f"{old} = {draft.fit(total, CARRIED_BOUND)}")
    store_unused(draft, known)


def store_unused(draft, first=0):
    for value in draft.values[first:]:
        if value.text in draft.unused:
            store_value(draft, value)


@contextlib.contextmanager
def loop_of(draft, stop, most):
    """Writes a loop whose counter stays below the expression `stop`, which is at most `most`."""
    counter = draft.name("k")
    if draft.chance(0.85):
        start = draft.choose(("", "", "", "", f"{draft.scalar(0, 1)}, "))
        step = draft.maybe(0.5, ", 2") if start else ""
        bounds = f"{start}{stop}{step}"
        steps = f"ct.range({bounds}, unroll={draft.between(1, 4)})" if draft.chance(0.2) else f"range({bounds})"
        with draft.inside(f"for {counter} in {steps}:", trips=most, counter=counter):
            yield counter
        return
    draft.emit(f"{counter} = ct.int32(-1)")
    with draft.inside(f"while {counter} + 1 < {stop}:", trips=most, counter=counter):
        draft.emit(f"{counter} += 1", needed=True)
        yield counter


def maybe_jump(draft, probability):
    if draft.chance(probability):
        draft.emit(f"if {draft.condition()}: {draft.choose(('break', 'continue'))}")


@kind(3)
def loop(draft):
    if draft.depth >= MAX_DEPTH:
        return
    variables = [variable(draft) for _ in range(draft.between(1, 2))]
    with loop_of(draft, draft.scalar(0, 4) if draft.chance(0.7) else draft.between(0, 4), 4):
        maybe_jump(draft, 0.25)
        update(draft, variables)
    for value in variables:
        draft.offer(value)


@kind(2)
def branch(draft):
    if draft.depth >= MAX_DEPTH:
        return
    result = variable(draft)
    for header in [f"if {draft.condition()}:", "else:"][: draft.between(1, 2)]:
        with draft.inside(header):
            update(draft, [result])
    draft.offer(result)


@kind(0.3)
def early_return(draft):
    if draft.depth == 0:
        draft.emit(f"if block == {draft.between(1, 3)}: return")
