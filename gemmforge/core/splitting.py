"""K split among workgroups: which steps of which tile each item of a walk takes.

Parts leave their sums in the workspace, and a later launch adds them up in a fixed order (see `partial_sums`). So
no workgroup waits for another, and no state outlives the call.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from gemmforge.core import ir
from gemmforge.core.epilogue import Epilogue
from gemmforge.core.expr import Expr, Level, argument, bounded, ceil_div, maximum, minimum, select, wrap
from gemmforge.core.layout import COLUMN
from gemmforge.core.problem import NOTHING, Batching, Facts, Problem
from gemmforge.core.scaling import Output, promotion, zero_groups
from gemmforge.core.state import State
from gemmforge.core.strategy import Mode, Overlap, Route, Strategy, Wishes
from gemmforge.core.target import Target
from gemmforge.core.tiling import accumulator_layout, fragment_rows, granules
from gemmforge.core.types import F32, DType
from gemmforge.errors import Refusal

MIN_STEPS = 4  # in each part, when the launch chooses their number
MAX_ITEMS = ir.MAX_TILES // 4


def stored_type(problem: Problem, strategy: Strategy) -> DType:
    """Of what the workgroups that multiply store."""
    return problem.d if strategy.split == 1 else problem.accumulate


def filling(room: Any, steps: Any, minimum: Any, maximum: Any) -> Any:
    """The parts of K that fill a chip with `room` for that many times the tiles: on expressions, or on arrays."""
    return maximum(minimum(room, steps // MIN_STEPS), 1)


def streamed(
    tiles: Any, room: Any, steps: Any, minimum: Any, maximum: Any, bound: Any = lambda steps: steps
) -> tuple[Any, Any]:
    """The tiles that whole rounds leave over, and how many of their steps each workgroup takes; likewise."""
    rest = tiles % room
    return rest, maximum((bound(rest * steps) + room - 1) // room, minimum(steps, MIN_STEPS))


def reduces(target: Target, problem: Problem, strategy: Strategy) -> bool:
    """Whether the target's own Reduce adds up the parts."""
    own = "reduce" in target.operations and problem.plain and not problem.accumulate.integer
    return own and strategy.split != 1 and not strategy.atomic


def pairs(target: Target, problem: Problem, strategy: Strategy, halves: bool) -> bool:
    """Whether a tile holds both of a gated product's values, given whether B's edge strategy `halves`.

    Otherwise each value has tiles of its own, and the launch that adds up parts of K brings them together.
    """
    if not (problem.epilogue.gated and halves) or strategy.split != 1 or problem.batching.scatter or problem.triangle:
        return False
    if zero_groups(problem):
        return False
    atom = target.atom(strategy.atom)
    piece = fragment_rows(strategy)[1] if strategy.routes[1] == Route.REGISTERS else granules(atom, strategy)[1]
    if atom.asynchronous:  # it reads the whole tile in place, so the halves need only leave each lane its own columns
        spread = accumulator_layout(atom, strategy)
        digits = (each for name in ("lane", "wave") for each in spread.digits(name) if each.axis == COLUMN)
        piece = max((each.size * each.stride for each in digits), default=1)
    return not (strategy.tile[1] % (2 * piece) or (promotion(problem, atom.promote) and not target.promotes))


def check(target: Target, problem: Problem, strategy: Strategy) -> None:
    """Refuses a way of sharing out the work that does not suit the problem."""
    parted, fixed = strategy.split != 1, [mode in (Mode.IGNORE, Mode.KNOWN) for mode in strategy.remainders]
    if (fixed[0] and problem.batching.groups) or (fixed[1] and problem.epilogue.gated):
        raise Refusal("the remainders of groups and of gated products are not those of the shape")
    if problem.batching != Batching() and "stacks" not in target.operations:
        raise Refusal(f"{target.name} multiplies one pair of matrices in a launch")
    uneven = parted or strategy.stream or strategy.teams > 1 or problem.batching.groups or problem.triangle
    if strategy.overlap != Overlap.NONE and not strategy.resident:
        raise Refusal("only a persistent workgroup has a next tile to overlap with")
    if strategy.turns > 1 and (strategy.teams > 1 or problem.output.amax):
        raise Refusal("waves that take turns share no scratch memory, which teams and amax need")
    if strategy.overlap == Overlap.DEFERRED and uneven:
        raise Refusal("stores can be deferred only where all tiles have the same steps, and are stored whole")
    if problem.epilogue.custom and (uneven or strategy.overlap != Overlap.NONE or problem.scale != problem.accumulate):
        raise Refusal("a caller's own tile IR needs all of a tile's sums in one team's accumulator")
    if strategy.tile[2] % (granules(target.atom(strategy.atom), strategy)[2] * strategy.teams):
        raise Refusal(f"a step of {strategy.tile[2]} along k is not whole atoms for each of {strategy.teams} teams")
    if strategy.teams > 1 and "teams" not in target.operations:
        raise Refusal(f"{target.name} does not split K among a workgroup's waves")
    adds = {"lanes", "stacks"} <= target.operations and not problem.accumulate.complex
    if (parted or strategy.stream) and not (adds or reduces(target, problem, strategy)):
        raise Refusal(f"{target.name} cannot add up parts of K in {problem.accumulate}")
    if problem.batch_invariant and (strategy.split == 0 or strategy.stream or strategy.atomic):
        raise Refusal("these parts of K depend on m, which batch_invariant forbids")
    if strategy.stream and (parted or not strategy.resident):
        raise Refusal("stream-K needs persistent workgroups, and no other split")
    if strategy.atomic and problem.deterministic:
        raise Refusal("atomic updates come in any order, so they need deterministic=False")
    linear = (problem.epilogue, problem.output) == (Epilogue(), Output())  # each part goes through both by itself
    if strategy.atomic and not (parted and problem.d == problem.accumulate == F32 and linear):
        raise Refusal("atomic updates add parts of a split K to an f32 result without an epilogue or scales of its own")


def variants(target: Target, problem: Problem, facts: Facts, offered: list[Strategy], wishes: Wishes) -> list[Strategy]:
    """A plugin's candidates, and each with K split in the other ways, unless the plugin offers splits of its own."""
    own = any(each.split != 1 or each.stream for each in offered) or "reduce" in target.operations

    def others(strategy: Strategy) -> Iterator[Strategy]:
        if own or facts == NOTHING or strategy.overlap != Overlap.NONE or wishes.keys() & {"split", "stream"}:
            return
        yield attrs.evolve(strategy, split=0)  # the longest K has rows too far apart to be ordinary
        if facts.ordinary:
            yield attrs.evolve(strategy, stream=True, resident=strategy.resident or 1)

    def serves(strategy: Strategy) -> bool:
        try:
            check(target, problem, attrs.evolve(strategy, **wishes))
        except Refusal:
            return False
        return True

    if wishes.get("stream"):
        offered = [attrs.evolve(each, resident=each.resident or 1) for each in offered]
    found = [*offered, *filter(serves, (other for each in offered for other in others(each)))]
    if (problem.batching.groups or problem.epilogue.gated) and "stream" not in wishes:
        found = [each for each in found if not each.stream]  # the cost model cannot tell when those gain
    atomic = (attrs.evolve(each, atomic=True) for each in found if not problem.deterministic and each.split != 1)
    return [*found, *filter(serves, atomic)]


class Item(NamedTuple):
    tile: Expr  # its number
    part: Expr  # counted through all that leave sums in the workspace
    first: Expr  # step
    steps: Expr | None  # at most; None for all
    direct: Expr  # whether it has all of K, and stores the result itself
    exists: Expr = wrap(1)


class Whole:
    """An item for each tile. With `apart`, each leaves its sums in the workspace all the same."""

    def __init__(self, tiles: Expr, apart: bool) -> None:
        self.tiles, self.apart = tiles, apart
        self.items = self.parts = tiles  # in the walk, and in the workspace
        self.first_summed = wrap(0) if apart else tiles  # the tiles from here on are finished by a later launch
        self.summed = tiles - self.first_summed  # at most
        self.per_tile = wrap(1)

    def item(self, state: State, index: Expr, name: str) -> Item:
        return Item(index, index, wrap(0), None, wrap(not self.apart))

    def parts_of(self, state: State, tile: Expr) -> tuple[Expr, Expr]:
        """The first, and how many."""
        return tile * self.per_tile, self.per_tile


class Even(Whole):
    """Every tile in the same number of parts, which are neighbours in the walk unless they are `layered`."""

    def __init__(self, state: State, tiles: Expr, room: Expr, steps: Expr, layered: bool) -> None:
        super().__init__(tiles, apart=True)
        self.per_tile = wrap(state.strategy.split or filling(maximum(room, 0) // tiles, steps, minimum, maximum))
        self.steps, self.layered = ceil_div(steps, self.per_tile), layered
        if not layered:
            state.require(tiles * self.per_tile <= MAX_ITEMS)
            self.per_tile = argument(bounded(self.per_tile, 1, MAX_ITEMS))
        self.items = self.parts = argument(bounded(tiles * self.per_tile, 1, MAX_ITEMS))

    def item(self, state: State, index: Expr, name: str) -> Item:
        if self.layered:
            tile, part = index % self.tiles, state.declare(f"{name}_part", index // self.tiles)
            index = part
        else:
            tile = state.declare(f"{name}_number", index // self.per_tile)
            part = bounded(index - tile * self.per_tile, 0, self.per_tile.hi)
        return Item(tile, index, part * argument(self.steps), argument(self.steps), wrap(0))


class Stream(Whole):
    """Whole rounds of whole tiles; then each workgroup takes an equal run of the steps that are left.

    A run is no longer than a tile, so it is two items: the end of one tile, and perhaps the start of the next.
    """

    def __init__(self, state: State, tiles: Expr, used: Expr, room: Expr, steps: Expr, apart: bool) -> None:
        """`used` of the `tiles` are in the walk. With groups, only the device knows how many."""
        super().__init__(tiles, apart)
        self.used, self.room, self.steps = used, argument(maximum(room, 1)), argument(maximum(steps, 1))
        state.require(self.room * self.steps <= MAX_ITEMS)
        on_host = used.level == Level.HOST
        known = argument if on_host else wrap
        rest, run = streamed(used, self.room, self.steps, minimum, maximum, wrap if on_host else _item)
        self.run, self.whole = known(bounded(run, 1, MAX_ITEMS)), known(_item(used - rest))
        self.stop = known(self.whole + select(rest > 0, 2 * self.room, 0))
        self.items = self.stop if on_host else argument(tiles + 2 * self.room)
        most = rest if on_host else minimum(tiles, self.room - 1)  # that are left over
        self.parts = argument(select(most > 0, self.room + most, 0) + tiles * int(apart))
        self.first_summed, self.summed = (
            (wrap(0), tiles) if apart else (self.whole, tiles - self.whole if on_host else most)
        )
        self.earlier = self.whole * int(apart)  # parts that precede those of the runs

    def item(self, state: State, index: Expr, name: str) -> Item:
        whole, late = index < self.whole, maximum(index - self.whole, 0)
        second = late >= self.room
        runner = late - second * self.room
        start = state.declare(f"{name}_run", _item(runner * self.run))
        number = state.declare(f"{name}_left", start // self.steps + second)
        offset = state.declare(f"{name}_into", bounded(start - number * self.steps, -MAX_ITEMS, MAX_ITEMS))
        first = maximum(offset, 0)
        steps = minimum(offset + self.run, self.steps) - first
        exists = whole | ((steps > 0) & (self.whole + number < self.used))
        tile = select(whole, index, minimum(self.whole + number, self.tiles - 1))
        part = select(whole & int(self.apart), index, self.earlier + runner + number)
        direct = whole & int(not self.apart)
        return Item(tile, part, select(whole, 0, first), select(whole, self.steps, steps), direct, exists)

    def parts_of(self, state: State, tile: Expr) -> tuple[Expr, Expr]:
        number = maximum(tile - self.whole, 0) if self.apart else tile - self.whole
        ends = (_item(number * self.steps + each) for each in (0, self.steps - 1))
        first, last = (_quotient(state, each, self.run, self.room.hi) for each in ends)
        whole = (tile < self.whole) & int(self.apart)
        return select(whole, tile, self.earlier + first + number), select(whole, 1, last - first + 1)


def _item(value: Expr) -> Expr:
    return bounded(value, 0, MAX_ITEMS)


def _quotient(state: State, value: Expr, divisor: Expr, most: int) -> Expr:
    """By long division, if the host cannot make a reciprocal."""
    if divisor.level == Level.HOST:
        return value // divisor
    found, divisor = wrap(0), state.declare(state.unique("divisor"), divisor)
    for weight in (1 << power for power in reversed(range(most.bit_length()))):
        value = state.declare(state.unique("left"), value)
        fits = value // weight >= divisor
        value = _item(value - _item(select(fits, divisor, 0) * weight))
        found = state.declare(state.unique("quotient"), found + select(fits, weight, 0))
    return found
