"""What a timeline says, in words.

Not every wait is a loss. A role that waits for its own products has the tensor cores working, and one that only loads
is meant to run ahead until its ring is full. So the limit is looked for in the role that the others feed: in what it
does most, and if that is to wait for a slot, in the role that fills the slot.
"""

from __future__ import annotations

from collections.abc import Iterator

from hocket._core import Activity
from hocket._tools.tensor_cores import idle_shares
from hocket._tools.timeline import WORK, Site, Timeline

_TENSOR_CORES = Activity.MULTIPLY, Activity.PRODUCTS, Activity.TURN
_SLOTS = Activity.FULL_SLOT, Activity.EMPTY_SLOT

# With the tensor cores this busy, a role's other waits are hidden behind products in flight.
_SATURATED = 0.85
_SMALLEST_SHOWN = 0.001


def summary_of(timeline: Timeline) -> str:
    return "\n".join(_lines(timeline))


def heading_of(timeline: Timeline) -> str:
    count = len(timeline.blocks)
    text = f"{count} block{'s' * (count > 1)} recorded, {timeline.block_cycles:,.0f} {timeline.unit} on average"
    if timeline.gigahertz:
        text += f" ({timeline.block_cycles / timeline.gigahertz / 1000:,.1f} us at {timeline.gigahertz:.2f} GHz)"
    return text


def findings_of(timeline: Timeline) -> list[str]:
    if not timeline.gpu:
        return ["ticks count instructions, and say nothing of a GPU's speed", "run it on a GPU to see what limits it"]
    return [f"costliest wait: {_costliest_wait(timeline)}", f"limited by: {_limit(timeline)}"]


def leading_role(timeline: Timeline) -> str:
    """The role that sets the pace: of those that feed no other, the one that waits least for slots."""
    return min(timeline.roles, key=lambda r: (timeline.does(r, Activity.EMPTY_SLOT), timeline.share(r, *_SLOTS)))


def _lines(timeline: Timeline) -> Iterator[str]:
    yield f"== {timeline.kernel} on {timeline.device}: {heading_of(timeline)}"
    for role in timeline.roles:
        yield from _table(timeline, role)
    if timeline.tensor_load is not None:
        yield f"tensor cores: busy for {timeline.tensor_load:.0%} of a block's time; time is exposed when they are idle"
    yield from findings_of(timeline)
    if any(track.is_cut_short for track in timeline.tracks):
        yield "note: the timeline ends early, though these totals are of the whole kernel; --events keeps more"
    if timeline.spill_bytes:
        yield f"warning: with its probes, the kernel spills {timeline.spill_bytes} bytes for each thread"
    for note in timeline.notes:
        yield f"warning: with the probes, ptxas says {note}"


def _table(timeline: Timeline, role: str) -> Iterator[str]:
    cycles, visits = timeline.cycles(role), timeline.visits(role)
    tracks = len(list(timeline.tracks_of(role)))
    yield f"{role}:"
    idle = None if timeline.tensor_load is None else idle_shares(timeline, role)
    yield f"  {'time':>6}{'' if idle is None else ' exposed'} {'times':>8} {timeline.unit + ' each':>12}"
    shown = {site: share for site, share in timeline.shares(role).items() if share >= _SMALLEST_SHOWN}
    width = max((len(site.place) for site in shown), default=0)
    for site, share in shown.items():
        exposed = "" if idle is None else f" {idle[site]:7.1%}"
        numbers = f"{share:6.1%}{exposed} {max(visits[site] / tracks, 1):8,.0f} {cycles[site] / visits[site]:12,.0f}"
        yield f"  {numbers}  {site.place:{width}}  {site.phrase}"


def _is_loss(timeline: Timeline, role: str, site: Site) -> bool:
    if site.activity == Activity.EMPTY_SLOT:
        return timeline.does(role, Activity.MULTIPLY) or not timeline.does(role, Activity.LOAD)
    return site.activity not in WORK and site.activity != Activity.PRODUCTS


def _costliest_wait(timeline: Timeline) -> str:
    multiplies = timeline.tensor_load is not None
    losses = [
        (share, role, site)
        for role in timeline.roles
        for site, share in (idle_shares(timeline, role) if multiplies else timeline.shares(role)).items()
        if _is_loss(timeline, role, site)
    ]
    if not losses:
        return "none"
    share, role, site = max(losses, key=lambda loss: loss[0])
    return _sentence(timeline, role, site) + (f" ({share:.1%} with the tensor cores idle)" if multiplies else "")


def _limit(timeline: Timeline) -> str:
    if timeline.tensor_load is not None and timeline.tensor_load >= _SATURATED:
        return f"the tensor cores, which are busy for {timeline.tensor_load:.0%} of the time"
    role = leading_role(timeline)
    kinds = [_TENSOR_CORES, *((activity,) for activity in Activity if activity not in _TENSOR_CORES)]
    kind = max(kinds, key=lambda activities: timeline.share(role, *activities))
    if kind == _TENSOR_CORES:
        return f"its products: {role} issues or awaits them for {timeline.share(role, *kind):.0%} of its time"
    site = next(site for site in timeline.shares(role) if site.activity in kind)
    if site.activity == Activity.FULL_SLOT:
        return _why_starved(timeline, site.channel)
    if site.activity not in WORK:
        return f"a wait: {_sentence(timeline, role, site)}"
    if timeline.does(role, Activity.LOAD):  # an ordinary load holds a warp up only where its result is first used
        return f"its own work, or the memory that it loads: {_sentence(timeline, role, site)}"
    return f"its own work: {_sentence(timeline, role, site)}"


def _why_starved(timeline: Timeline, channel: str) -> str:
    def fills(site: Site) -> bool:
        return site.activity == Activity.EMPTY_SLOT and site.channel == channel

    filler = next((role for role in timeline.roles if any(map(fills, timeline.visits(role)))), None)
    if filler is None:
        return f"whatever fills `{channel}`"
    if timeline.share(filler, Activity.EMPTY_SLOT) >= 0.5:
        return f"the loads into `{channel}`: both of its ends wait, so memory is the limit or the ring is too shallow"
    site = next(site for site in timeline.shares(filler) if site.activity != Activity.EMPTY_SLOT)
    return f"the role that fills `{channel}`: {_sentence(timeline, filler, site)}"


def _sentence(timeline: Timeline, role: str, site: Site) -> str:
    return f"{role} {site.phrase} at {site.place}, for {timeline.shares(role)[site]:.1%} of its time"
