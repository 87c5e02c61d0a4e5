"""The cost model: each candidate's time on a shape, from its tile, its edge strategies and the target's constants."""

import functools
from collections.abc import Sequence

import numpy as np

from gemmforge.core.edges import Choice
from gemmforge.core.lanes import PASS_THREADS
from gemmforge.core.orders import folded
from gemmforge.core.problem import LINE, SECTOR, VECTOR, Problem, Shape
from gemmforge.core.results import function_operations
from gemmforge.core.splitting import filling, pairs, reduces, streamed
from gemmforge.core.strategy import Lowering, Route, Strategy
from gemmforge.core.target import Target
from gemmforge.core.tiling import atom_shape

LANE_ACCESS = 0.25  # cycles for each element of a tile that lanes load from C or an input, or scatter
LANES, SPECIAL_LANES = 128, 16  # results a cycle in a compute unit: of arithmetic, and of exp2 and the like
STREAM_DOUBT = 0.03  # of the loop's time: runs of steps start anywhere in K, and so share less in the cache
# These three are typical of GPUs, and not measured.
TRIP = 1000  # cycles from a load that misses the caches to its data
PASS_WORKGROUP = TRIP / 8  # the least that a pass's workgroup takes of a compute unit, with seven others beside it
WAVES_PER_UNIT = 4  # that a compute unit keeps for each of its matrix units, if their workgroups are small
POINTLESS = 100  # factor that ranks last a split which leaves K whole: it would only add a launch and a workspace


class CostModel:
    """Holds what does not depend on the shape as arrays over the candidates, so ranking is a few array calls."""

    def __init__(
        self,
        target: Target,
        problem: Problem,
        candidates: Sequence[tuple[Strategy, Sequence[Choice]]] | dict[str, np.ndarray],
    ) -> None:
        """Of these candidates, or from another model's `features`."""
        if not isinstance(candidates, dict):
            rows = [_features(target, problem, strategy, choices) for strategy, choices in candidates]
            candidates = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
        self.costs, self.problem, self.features = target.costs, problem, candidates
        self.streams = bool(self.features["stream"].any())

    def seconds(self, shape: Shape, units: int, count: int = 1) -> np.ndarray:
        found = self.estimate(shape, units, count)
        pointless = (self.features["split"] == 0) & (found["parts"] == 1) & (self.features["summing"] > 0)
        return np.asarray(found["total"] * np.where(pointless, POINTLESS, 1) / self.costs.clock)

    def estimate(self, shape: Shape, units: int, count: int = 1) -> dict[str, np.ndarray]:
        """The `total` cycles for `count` products or groups, and the counts and cycles that lead to it."""
        costs, problem, f = self.costs, self.problem, self.features
        sizes = {name: max(size, 1) for name, size in shape._asdict().items()}
        m, n, k = sizes.values()
        down, across = np.ceil((m + f["back_m"]) / f["span_m"]), np.ceil((n + f["back_n"]) / f["span_n"])
        stacked = {"a": count, "b": count * (1 + problem.epilogue.gated), "d": count}
        if problem.batching.groups:  # whose sizes are taken to be exponentially distributed
            used = count * -np.expm1(-m / count)
            down, count = used / -np.expm1(-f["span_m"] * used / m), 1
            stacked = {"a": 1, "b": used * (1 + problem.epilogue.gated), "d": 1}
        if problem.triangle:
            order = 1 if problem.triangle == "lower" else -1
            thickness, length = (f[name].astype(int) for name in ("span_m", "span_n")[::order])
            lines, longest = (down, across)[::order]
            down, across = folded(lines, longest, thickness, length, np.minimum)
        tiles = np.ceil(down * across) * f["tiles_in_span"] * count
        steps = np.ceil((k + f["back_k"]) / f["depth"])
        room = np.maximum(units // f["members"] * f["members"], f["members"])
        places = room * f["resident"]
        parts = np.where(f["split"] > 0, f["split"], filling(places // tiles, steps, np.minimum, np.maximum))
        summed, tiles, steps = tiles, tiles * parts, np.ceil(steps / parts)
        rounds = np.ceil(tiles / room)
        busy = np.minimum(tiles / rounds / units, 1)
        sums, later = stacked["d"] * m * n * problem.accumulate.size * parts, f["apart"]
        if self.streams:  # the last round shrinks to a run of steps, which ends in up to two stores of sums
            rest, run = streamed(tiles, places, steps, np.minimum, np.maximum)
            shared, runs = (f["stream"] > 0) & (rest > 0), np.ceil(rest * steps / run / room)
            rounds, summed = np.where(shared, (tiles - rest) / room + runs, rounds), np.where(shared, rest, summed)
            steps, busy = np.where(shared, steps - (steps - run) * runs / rounds, steps), np.where(shared, 1, busy)
            sums, later = np.where(shared, (places + rest) * f["sums"], sums), np.maximum(later, shared)

        def traffic(name: str) -> np.ndarray:
            row = sizes[problem.dimensions(name)[1]] * problem.dtype(name).bits // 8
            off = f[f"off_line_{name}"] * (row % LINE > 0) + f[f"off_sector_{name}"] * (row % SECTOR > 0)
            return np.asarray(f[f"bytes_{name}"] * (f[f"traffic_{name}"] + off))

        filled = {"a": np.minimum(m / f["rows"], 1), "b": np.minimum(n / f["columns"], 1)}  # of a tile larger than D
        copies, store = sum(traffic(x) * share for x, share in filled.items()), traffic("d") / costs.store
        intake = sum(f[f"intake_{x}"] * share + f[f"unfilled_{x}"] * (1 - share) for x, share in filled.items())
        # Workgroups that share a compute unit hide each other's waits, and use the matrix units that one leaves idle.
        crowd = np.minimum(f["crowd"], rounds)
        spread = np.minimum(crowd, f["spread"])
        multiply, latency = f["multiply"] / spread, f["latency"] / crowd
        step = _overlapped(multiply, f["shared"], latency, copies / costs.cache, intake)
        step = step + f["step"] / spread + copies * costs.copy_energy
        between = f["tile"] + f["turns"] * costs.turn_store * store
        item = np.maximum(steps * step + between / spread, (f["waits"] + (steps - 1) * f["stalls"] + step) / crowd)
        finish = f["turns"] * (f["function"] + store)  # beside the next tile's steps
        item = np.maximum(item, (item + finish) / 2)
        # Deferred stores count in full: on a chip they gain under 2%, and as often lose.
        unthrottled = rounds * item + np.where(f["turns"], finish, rounds * store)
        loop = unthrottled * (1 - costs.throttle * (1 - busy * multiply / step))
        a, b, d = (
            sizes[rows] * sizes[columns] * problem.dtype(name).bits / 8 * stacked[name]
            for name, (rows, columns) in (("a", ("m", "k")), ("b", ("n", "k")), ("d", ("m", "n")))
        )
        passes = f["passes_a"] * a + f["passes_b"] * b
        prepare, batching = costs.launch if costs.prepare is None else costs.prepare, problem.batching
        copied = (count - 1) * (np.sign(f["passes_a"]) + np.sign(f["passes_b"]))  # a workgroup or more for each
        before = np.maximum(passes / costs.memory, copied * PASS_WORKGROUP / units) + (passes > 0) * prepare
        before = before + batching.groups * (prepare + TRIP) + batching.gather * (prepare + 2 * a / costs.memory)
        launch = costs.launch + costs.cluster * (f["members"] > 1) + costs.first_step * intake
        adding = np.maximum(sums / costs.reduce_bandwidth * f["rereads"], summed * f["summing"] / units)
        after = later * (costs.reduce + parts * costs.reduce_part + adding) + f["doubt"] * loop
        moved = a + b + d + costs.reread * (a * (across > 1) + b * (down > stacked["b"] * batching.groups + 1))
        waiting = _overlapped(loop, moved / costs.memory, moved / (costs.draw * busy * units)) - loop
        total = before + launch + after + loop + waiting * (1 - costs.serial)
        counts = {"tiles": tiles, "parts": parts, "rounds": rounds, "steps": steps}
        looping = {
            "multiply": multiply,
            "latency": latency,
            "step": step,
            "copies": np.maximum(copies / costs.cache, intake),
            "unthrottled": unthrottled,
        }
        return counts | looping | {"before": before, "launch": launch, "loop": loop, "after": after, "total": total}


def _overlapped(*times: np.ndarray | float) -> np.ndarray:
    """The time of things that run side by side: the longest, and somewhat more if another comes close to it."""
    return np.asarray(sum(np.power(time, 8.0) for time in times) ** (1 / 8))


@functools.lru_cache(maxsize=64)
def _function(target: Target, problem: Problem) -> float:
    """The cycles that the epilogue's function takes for one result."""
    ops = function_operations(target, problem)
    return max(len(ops) / LANES, sum(op in ("rcp", "exp2", "log2", "sqrt", "tanh") for op in ops) / SPECIAL_LANES)


def _features(target: Target, problem: Problem, strategy: Strategy, choices: Sequence[Choice]) -> dict[str, float]:
    atom, costs, cluster = target.atom(strategy.atom), target.costs, strategy.cluster
    m, n, depth = strategy.tile
    atom_m, atom_n, atom_k = atom_shape(atom, strategy)
    waves, overheads = strategy.waves[0] * strategy.waves[1] * strategy.teams, [choice.overhead for choice in choices]
    paired, sums = pairs(target, problem, strategy, choices[1].edge.halves), m * n * problem.accumulate.size
    halved = problem.epilogue.gated and not paired
    merging = 2 * sums * (strategy.teams - 1) / costs.shared
    gathered = bool(problem.c) + sum(each.along == "mn" for each in problem.epilogue.inputs) + problem.batching.scatter
    function = m * n / (1 + paired) * (_function(target, problem) + gathered * LANE_ACCESS * strategy.turns)
    multiply = m * n * depth / (atom_m * atom_n * atom_k) * atom.cycles / min(waves, costs.matrix_units)
    turns = strategy.turns > 1
    steps = [choice.access.step for choice in choices[:2]]
    tile_bytes = (m * depth * problem.a.bits / 8, n * depth * problem.b.bits / 8)
    shared = 0.0
    for axis, route in enumerate(strategy.routes):
        # A fragment is read once by each wave that uses it; a tile that the atom reads in place, once for each atom.
        readers = (n // atom_n, m // atom_m)[axis] if route == Route.SHARED else strategy.waves[1 - axis]
        shared += tile_bytes[axis] * readers * overheads[axis].reads * (route != Route.REGISTERS)
    ring = sum(size for size, route in zip(tile_bytes, strategy.routes, strict=True) if route != Route.REGISTERS)
    fitting = min(WAVES_PER_UNIT * costs.matrix_units // waves, target.shared_bytes // max(ring * strategy.stages, 1))
    # An item waits to learn where its matrices are, and for its first tiles unless a producer has run ahead.
    # Too few waves for the matrix units have too little work to cover their later loads either.
    skewed = strategy.lowering == Lowering.SKEWED
    trips = (problem.batching.groups or problem.batching.pointers) + skewed
    stalls = (skewed and waves < costs.matrix_units) / max(strategy.prefetch, *strategy.lookahead, 1)
    features = {
        "rows": m,
        "columns": n // (1 + paired),
        "span_m": m * steps[0] * cluster[0],
        "span_n": n * steps[1] * cluster[1] // (1 + paired),
        "tiles_in_span": steps[0] * steps[1] * cluster[0] * cluster[1] * (1 + halved),
        "members": cluster[0] * cluster[1],
        "resident": max(strategy.resident, 1),
        "crowd": strategy.resident or max(fitting, 1),
        "spread": max(costs.matrix_units / waves, 1),
        "waits": trips * TRIP,
        "stalls": stalls * TRIP,
        "depth": depth,
        "split": strategy.split,
        "stream": strategy.stream,
        "apart": strategy.split != 1 or halved,
        "sums": sums,
        "summing": -(-sums // (PASS_THREADS * VECTOR)) * PASS_WORKGROUP * (not reduces(target, problem, strategy)),
        "rereads": 0.5 if strategy.atomic else 1 + halved,
        "doubt": STREAM_DOUBT * strategy.stream,
        "multiply": multiply,
        "shared": shared / costs.shared,
        "step": costs.step * (not turns) + sum(overhead.step for overhead in overheads),
        "latency": costs.latency + sum(overhead.latency for overhead in overheads),
        "tile": costs.tile + sum(each.tile for each in overheads) + merging + function * (not turns),
        "turns": turns,
        "function": function,
        "bytes_a": tile_bytes[0] / cluster[1],
        "bytes_b": tile_bytes[1] / cluster[0],
        "bytes_d": m * n * choices[2].access.dtype.bits / 8 / (1 + paired),
    } | dict.fromkeys(("back_m", "back_n", "back_k"), 0)
    for choice, overhead in zip(choices, overheads, strict=True):
        name, grain = choice.access.name, choice.access.grain
        features |= {f"{key}_{name}": getattr(overhead, key) for key in ("traffic", "off_line", "off_sector", "passes")}
        if name != "d":
            features[f"intake_{name}"] = tile_bytes[name == "b"] / costs.intake
            features[f"unfilled_{name}"] = depth * costs.unfilled * (not choice.access.k_major)
        if grain:
            features[f"back_{problem.dimensions(name)[1]}"] = grain * 8 // choice.access.dtype.bits - 1
    return features
