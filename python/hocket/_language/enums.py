"""The options of operations."""

from enum import Enum


class RoundingMode(Enum):
    """How an inexact result is rounded."""

    RN = "nearest_even"
    RZ = "zero"
    RM = "negative_inf"
    RP = "positive_inf"
    RA = "nearest_away"
    FULL = "full"
    APPROX = "approx"
    RZI = "nearest_int_to_zero"


class PaddingMode(Enum):
    """What a load gives for elements past the edge of the array."""

    UNDETERMINED = "undetermined"
    ZERO = "zero"
    NEG_ZERO = "neg_zero"
    NAN = "nan"
    POS_INF = "pos_inf"
    NEG_INF = "neg_inf"


class MemoryOrder(Enum):
    """How an access is ordered against those of other blocks."""

    WEAK = "weak"
    RELAXED = "relaxed"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQ_REL = "acq_rel"


class MemoryScope(Enum):
    """Who is sure to observe the order of an access."""

    NONE = "none"
    BLOCK = "block"
    DEVICE = "device"
    SYS = "sys"


class Eviction(Enum):
    """A hint: how soon L2 should give up what an access touches, when it needs the room."""

    NORMAL = "normal"
    FIRST = "first"
    LAST = "last"
