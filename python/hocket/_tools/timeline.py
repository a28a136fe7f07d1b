"""A recording in the terms that the summary, the trace and the picture share."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from hocket._core import Activity

# What `Dispatcher.record` gives: the Recording of runtime/recording.hpp, in the types of JSON.
Recording: TypeAlias = dict[str, Any]

# Each follows a role's name. {} is a channel.
PHRASES = {
    Activity.LOAD: "issues loads",
    Activity.MULTIPLY: "issues products",
    Activity.PRODUCTS: "waits for its products",
    Activity.COMPUTE: "computes",
    Activity.STORE: "stores",
    Activity.EMPTY_SLOT: "waits for a slot{} to be returned",
    Activity.FULL_SLOT: "waits for a slot{} to fill",
    Activity.STAGING: "waits for a staging buffer",
    Activity.COPIES: "waits for its copies",
    Activity.SYNC: "waits at a sync",
    Activity.TURN: "waits for its turn",
    Activity.PREVIOUS_GRID: "waits for the previous kernel",
}
WORK = {Activity.LOAD, Activity.MULTIPLY, Activity.COMPUTE, Activity.STORE}

# The GPU's timer moves in steps of up to a microsecond, so it cannot give the clock's rate over much less than this.
_SHORTEST_TIMED_NS = 10_000


@dataclass(frozen=True)
class Site:
    """One thing that a role does, at one place in the source."""

    activity: Activity
    channel: str
    file: str
    first_line: int
    last_line: int

    @property
    def phrase(self) -> str:
        return PHRASES[self.activity].format(f" of `{self.channel}`" if self.channel else "")

    @property
    def lines(self) -> str:
        return str(self.first_line) if self.first_line == self.last_line else f"{self.first_line}-{self.last_line}"

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.lines}"


class Span(NamedTuple):
    site: Site
    start: int
    end: int
    tensor_cycles: int  # that the wgmma which it issues need


@dataclass(frozen=True)
class Track:
    """One warp group of one block. Times are cycles since that block started.

    Attributes:
        spans: The first ones. There are fewer than `visits` counts if the probes ran out of room.
        block_ends: When each logical block of a persistent kernel ended, as far as `spans` go.
        cycles: Over the whole kernel, like `visits` and `tensor_cycles`.
    """

    block: int
    role: str
    label: str
    spans: list[Span]
    block_ends: list[int]
    cycles: collections.Counter[Site]
    visits: collections.Counter[Site]
    tensor_cycles: int
    end: int
    nanoseconds: int

    @property
    def is_cut_short(self) -> bool:
        return len(self.spans) < self.visits.total()


class Timeline:
    """One launch.

    Attributes:
        gpu: Its name, or "" for the emulator.
        blocks: The tracks of each recorded block.
        gigahertz: The rate of the clock, if it is known.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.kernel: str = recording["kernel"]
        self.gpu: str = recording["gpu"]
        self.spill_bytes: int = recording["spill_bytes"]
        self.notes: list[str] = recording["notes"]

        tracks = recording["tracks"]
        with_several_groups = {track["role"] for track in tracks if track["group"] > 0}
        self.tracks = [_track_of(track, recording["sites"], track["role"] in with_several_groups) for track in tracks]
        self.blocks: dict[int, list[Track]] = {}
        for track in self.tracks:
            self.blocks.setdefault(track.block, []).append(track)

        longest = max(self.tracks, key=lambda track: track.nanoseconds)
        is_timed = self.gpu and longest.nanoseconds >= _SHORTEST_TIMED_NS
        self.gigahertz = longest.cycles.total() / longest.nanoseconds if is_timed else None

    @property
    def unit(self) -> str:
        return "cycles" if self.gpu else "ticks"

    @property
    def device(self) -> str:
        return self.gpu or "the emulator"

    @property
    def roles(self) -> list[str]:
        """Those that feed others come first."""
        roles = dict.fromkeys(track.role for track in self.tracks)
        return sorted(roles, key=lambda role: not self.does(role, Activity.EMPTY_SLOT))

    def does(self, role: str, *activities: Activity) -> bool:
        return any(site.activity in activities for track in self.tracks_of(role) for site in track.visits)

    def tracks_of(self, role: str) -> Iterator[Track]:
        return (track for track in self.tracks if track.role == role)

    def cycles(self, role: str) -> collections.Counter[Site]:
        return sum((track.cycles for track in self.tracks_of(role)), collections.Counter())

    def visits(self, role: str) -> collections.Counter[Site]:
        return sum((track.visits for track in self.tracks_of(role)), collections.Counter())

    def shares(self, role: str) -> dict[Site, float]:
        """Of the role's time, the largest first."""
        cycles = self.cycles(role)
        return {site: count / cycles.total() for site, count in cycles.most_common()}

    def share(self, role: str, *activities: Activity) -> float:
        return sum(share for site, share in self.shares(role).items() if site.activity in activities)

    @property
    def block_cycles(self) -> float:
        """How long a recorded block ran, on average."""
        return sum(max(track.end for track in tracks) for tracks in self.blocks.values()) / len(self.blocks)

    @property
    def tensor_load(self) -> float | None:
        """The part of a block's time that its wgmma need at the peak rate. None without wgmma or a GPU."""
        needed = sum(track.tensor_cycles for track in self.tracks) / len(self.blocks)
        return needed / self.block_cycles if self.gpu and needed else None


def _track_of(track: dict[str, Any], probes: list[dict[str, Any]], numbered: bool) -> Track:
    sites = [Site(Activity[p["activity"]], p["channel"], p["file"], p["first_line"], p["last_line"]) for p in probes]
    cycles: collections.Counter[Site] = collections.Counter()
    visits: collections.Counter[Site] = collections.Counter()
    tensor_cycles = 0
    for site, probe, (times, spent) in zip(sites, probes, track["totals"], strict=True):
        if times > 0:
            cycles[site] += spent
            visits[site] += times
            tensor_cycles += times * probe["tensor_cycles"]
    events = track["events"]
    starts = [track["start"], *(end for _, end in events[:-1])]
    return Track(
        block=track["block"],
        role=track["role"],
        label=f"{track['role']} {track['group']}" if numbered else track["role"],
        spans=[
            Span(sites[probe], start, end, probes[probe]["tensor_cycles"])
            for start, (probe, end) in zip(starts, events, strict=True)
        ],
        block_ends=[end for probe, end in events if probes[probe]["ends_block"]],
        cycles=cycles,
        visits=visits,
        tensor_cycles=tensor_cycles,
        end=track["start"] + cycles.total(),
        nanoseconds=track["nanoseconds"],
    )
