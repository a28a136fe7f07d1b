"""The block's place in its grid, printing and assertions."""

from __future__ import annotations

from hocket._context import builder, operation
from hocket._core import Opcode
from hocket._errors import TileTypeError
from hocket._language import text
from hocket._language.arrays import Array
from hocket._language.tile import Tile, TileLike
from hocket._language.values import as_tuple, constant_int, constant_str, describe, operand, operands


@operation
def bid(axis: int) -> Tile:
    """The int32 index of this block along axis 0, 1 or 2 of the grid."""
    return Tile(builder().grid_query(Opcode.BlockId, constant_int(axis, "axis")))


@operation
def num_blocks(axis: int) -> Tile:
    """The int32 extent of the grid along axis 0, 1 or 2."""
    return Tile(builder().grid_query(Opcode.NumBlocks, constant_int(axis, "axis")))


@operation
def grid_dependency_control_wait(*, settled: Array | tuple[Array | None, ...] | None = None) -> None:
    """Waits until the previous kernel of the stream has ended and its writes can be seen.

    Args:
        settled: Arrays that no kernel which may still be running writes, such as a served model's weights. Loads from
            them need not wait, wherever they stand in the kernel. A None is passed over.
    """
    for array in as_tuple(settled):
        if isinstance(array, Array):
            builder().promise_settled(array._base._value)
        elif array is not None:
            raise TileTypeError(f"settled takes arrays, not {describe(array)}")
    builder().effect(Opcode.AwaitPreviousGrid)


@operation
def grid_dependency_control_launch_dependents() -> None:
    """Lets the next kernel of the stream start early. It publishes no writes."""
    builder().effect(Opcode.LaunchNextGrid)


@operation
def printf(format: str, *args: TileLike) -> None:
    """Prints once for each block, as C's printf does. A conversion applies to each element of its tile."""
    builder().print_formatted(constant_str(format, "format"), operands(args, "a printed value"))


@operation
def print(*args: object, sep: str = " ", end: str = "\n") -> None:
    """Prints once for each block. It takes tiles, f-strings, tuples, dataclasses and constants."""
    line = text.as_text(
        text.join([text.join(map(text.to_str, args), constant_str(sep, "sep")), constant_str(end, "end")])
    )
    printf(line.format, *line.values)


@operation
def assert_(cond: TileLike, /, message: str | None = None) -> None:
    """Stops the kernel unless every element of `cond` is true."""
    builder().assert_that(operand(cond, "cond"), "" if message is None else constant_str(message, "message"))
