"""Estimates when the tensor cores were busy, and so which waits were losses.

Products run on after they are issued, so a role may wait for a third of its time and lose nothing. No probe can see the
tensor cores. But a recording has the moment at which each group of wgmma was issued, and the cycles that it needs at
the peak rate. Serving the groups in turn gives the busy times. What a role did outside them held the kernel up.
"""

from __future__ import annotations

import bisect
import collections
import itertools

from hocket._tools.timeline import Site, Timeline, Track


class BusyTimes:
    """Of one block. `intervals` are in order, and do not overlap."""

    def __init__(self, tracks: list[Track]) -> None:
        issued = sorted((span.start, span.tensor_cycles) for track in tracks for span in track.spans)
        self.intervals = [(0, 0)]
        for start, cycles in issued:
            first, end = self.intervals[-1]
            if start <= end:
                self.intervals[-1] = first, end + cycles
            elif cycles > 0:
                self.intervals.append((start, start + cycles))
        self._before = list(itertools.accumulate((end - start for start, end in self.intervals), initial=0))

    def idle_between(self, start: int, end: int) -> int:
        return end - start - (self._busy_until(end) - self._busy_until(start))

    def _busy_until(self, time: int) -> int:
        last = bisect.bisect(self.intervals, time, key=lambda interval: interval[0]) - 1
        start, end = self.intervals[last]
        return self._before[last] + min(time, end) - start


def idle_shares(timeline: Timeline, role: str) -> dict[Site, float]:
    """The share of a role's time that it spent at each site with the tensor cores idle, as far as the spans go."""
    idle: collections.Counter[Site] = collections.Counter()
    total = 0
    for tracks in timeline.blocks.values():
        busy = BusyTimes(tracks)
        horizon = min((track.spans[-1].end for track in tracks if track.is_cut_short), default=None)
        for span in (span for track in tracks if track.role == role for span in track.spans):
            if horizon is None or span.end <= horizon:
                idle[span.site] += busy.idle_between(span.start, span.end)
                total += span.end - span.start
    return {site: idle[site] / max(total, 1) for site in timeline.shares(role)}
