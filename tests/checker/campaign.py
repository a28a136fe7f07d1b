"""Gives each mutant to the checker, the emulator and exhaustive interleaving, and compares what they say."""

import functools
import random
import re
from dataclasses import dataclass
from itertools import chain

import numpy as np

import hocket as ct
from hocket import _core

from ..conftest import map_arrays
from .mutants import mutants_of
from .subjects import library_subjects, subjects
from .support import generate_code, kernel_of_machine_ir

EMULATOR_SEEDS = 4

LANES = "not harmless, but the emulator does not order the lanes of a warp"

# Why the emulator lets a mutant through: (changes, the checker's verdict, reason), and perhaps a part of its message.
REASONS = [
    (r"\w+ sync_warp", "refuted", LANES),
    (r"\w+ sync", "refuted", LANES, r"(in role .* \(warp \d+\)) races with .* \1"),
    (r"\w+ sync", "refuted", "not harmless, but needs a warp that falls a whole lap behind", "may let the ring lap"),
    (r"\w+ (fence shared|tma_commit)", "refuted", "not harmless, but needs a product with no terms", "_extent1 = 0\n"),
    (r"\w+ sync_warp", "proved", "each lane has waited for itself, and the meeting only helps ptxas"),
    (
        r".* (branch|loop|lap|await_\w+|mma_wait|tma_wait read|arrive|advance|tensor_\w+( after| stores)?)",
        "refuted",
        "not harmless, but needs other trip counts",
    ),
    (
        r"postpone await_barrier",
        "unknown",
        "not harmless, but needs a rare order, in a block after the first, which is all that a witness runs",
    ),
    (r"lengthen loop", "proved", "nobody reads the last slot, and its copy is drained"),
    (r"raise count of set_registers", "proved", "the pool has those registers to spare"),
    (r"remove mma_fence", "refuted", "no thread has touched those registers since the last fence"),
    (r"remove mma_commit", "refuted", "a later commit and wait take the product in before its registers are read"),
    (r"remove \w+_commit", "proved", "the next commit takes the work in"),
    (r"lower pending.*|repeat (\w+_commit|sync)", "proved", "it only waits longer"),
    (r"\w+ fence barriers", "proved", "that fence matters only to the other blocks of a cluster"),
    (r"\w+ fence shared", "proved", "the threads have only read the slot that TMA fills next"),
    (r".* (fence global|tma_wait)", "proved", "it orders global memory within one role, or after another kernel"),
    (r".* (await_\w+|sync|mma_wait|tma_wait read)", "proved", "another wait orders the same accesses"),
    (r"\w+ tensor_(fence|wait).*", "proved", "another does the same, or nothing in tensor memory needs it"),
    (r"hasten tensor_commit", "proved", "it covers no product that a later commit does not"),
    (r"misdirect arrive_at", "proved", "that is where it went before"),
    (r"remove sync_cluster", "unknown", "not harmless, but the emulator starts the blocks of a pair together"),
    (r"\w+ (advance|arrive|branch)", "proved", "nothing uses that cursor or that barrier afterwards"),
]


@dataclass(frozen=True)
class Finding:
    subject: str
    change: str
    line: int
    verdict: str  # the checker's
    emulator: str  # "fault", "other error", "wrong values" or "clean"
    interleaving: str  # "faulty", "sound" or "too many"
    message: str

    def __str__(self):
        return f"{self.subject}:{self.line} {self.change}: {self.verdict}, {self.emulator}, {self.interleaving}"

    def reason(self):
        """Why the emulator lets it through, if that is listed."""
        reasons = [each[:3] for each in REASONS if len(each) == 3 or re.search(each[3], self.message)]
        matching = (why for change, verdict, why in reasons if re.fullmatch(f"({change}) {verdict}", self._key))
        return next(matching, None)

    def disagreement(self):
        if self.verdict == "proved" and (self.emulator == "fault" or self.interleaving == "faulty"):
            return "proved, but it faults"
        if self.emulator == "clean" and self.reason() is None:
            return "not caught, and not listed"
        return None

    @property
    def _key(self):
        return f"{self.change} {self.verdict}"


@functools.cache
def original(name):
    """The subject, its mutants, and its machine IR."""
    subject = subjects().get(name) or library_subjects()[name]
    generated = generate_code(subject.kernel, subject.fresh_arguments(), subject.target)
    assert generated.verdict == "proved" and not generated.warnings, generated.warnings
    return subject, list(mutants_of(generated.machine)), generated.machine


@functools.cache
def expected(name):
    """For each seed, the arrays after a run."""
    subject = original(name)[0]
    return [emulated(subject, subject.kernel, seed) for seed in range(EMULATOR_SEEDS)]


def emulated(subject, kernel, seed):
    """The arrays after a run."""
    grid, arguments = subject.launch_for(seed)
    ct.emulate(grid, kernel, arguments, target=subject.target, sms=1, seed=seed)
    arrays = []
    map_arrays(arguments, arrays.append)
    return arrays


def agree(got, want):
    """Atomic sums of float32 are rounded in an order that depends on the seed."""
    if want.dtype == np.float32:
        return np.allclose(got, want, rtol=1e-5, atol=1e-5, equal_nan=True)
    return got.tobytes() == want.tobytes()


def emulate(name, text):
    subject = original(name)[0]
    kernel = kernel_of_machine_ir(subject.kernel, text)
    try:
        results = [emulated(subject, kernel, seed) for seed in range(EMULATOR_SEEDS)]
    except ct.TileProtocolError as error:
        return "fault", error.message
    except (ct.TileValueError, ct.TileRuntimeError) as error:
        return "other error", error.message
    same = all(map(agree, chain(*results), chain(*expected(name))))
    return ("clean" if same else "wrong values"), ""


def interleave(name, machine, verdict):
    """On the inputs of the refutation, if there is one. Else on one block of a few trips, and on two of one trip."""
    subject = original(name)[0]
    if subject.trips == 0:
        return "too many"
    counts = [(subject.trips, 1), (1, 2 if subject.trips > 1 else 1)]
    for inputs in [None] if verdict == "refuted" else [subject.small_inputs(*each) for each in set(counts)]:
        outcome = _core.interleave(machine, inputs)
        if outcome not in (None, _core.Interleavings.Sound):
            return "faulty" if outcome == _core.Interleavings.Faulty else "too many"
    return "sound"


def examine(job):
    name, number = job
    mutant = original(name)[1][number]
    machine = _core.parse(mutant.text)
    verdict = _core.check(machine)
    emulator, message = emulate(name, mutant.text)
    interleaving = interleave(name, machine, verdict.name)
    return Finding(
        name, mutant.change, mutant.line, verdict.name, emulator, interleaving, f"{verdict.message}\n{message}"
    )


def jobs(names, seed):
    """Every mutant of these subjects, in the seed's order."""
    found = [(name, number) for name in names for number in range(len(original(name)[1]))]
    random.Random(seed).shuffle(found)
    return found
