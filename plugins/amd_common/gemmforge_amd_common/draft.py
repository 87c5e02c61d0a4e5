"""A candidate strategy in the making: the arithmetic by which both families derive its fields from its tile."""

import math
from typing import Any

from gemmforge.core.problem import Facts, Problem
from gemmforge.core.remainders import usual_modes
from gemmforge.core.strategy import Route, Strategy
from gemmforge.core.target import Atom, Target
from gemmforge_amd_common import narrow, small

LOOKAHEAD = 32  # VGPRs that addresses and the next fragments need beside the carried ones


class Draft:
    """Fills in the `fields` that are not given, starting with about as many `waves` as the family would like.

    The loop carries one step's fragments of B, and as many of A's as the registers allow.
    """

    def __init__(
        self, problem: Problem, facts: Facts, atom: Atom, fields: dict[str, Any], waves: tuple[int, int]
    ) -> None:
        self.problem, self.facts, self.atom, self.fields = problem, facts, atom, fields
        tile = fields["tile"]
        waves = fields.setdefault("waves", narrow.waves(problem, atom, tile, waves))
        self.waves: int = math.prod(waves) * fields.get("teams", 1)
        self.threads = atom.lanes * self.waves
        sizes = narrow.operand_bytes(problem, tile, self.threads)
        self.slot_bytes = sum(sizes)
        staged = (size for size, route in zip(sizes, fields["routes"], strict=True) if route == Route.STAGED)
        self.staging = sum(staged) // self.threads // 4  # VGPRs on their way to LDS
        self._atoms: list[int] = [side // count // atom.shape[0] for side, count in zip(tile[:2], waves, strict=True)]
        self._words = narrow.fragment_words(atom, fields["swap"])

    def ring(self, target: Target, direct: int, gaps: int = 0) -> int:
        """The stages, if they fit with these bytes of `gaps` in each: `direct` of them unless an operand is staged."""
        fields = self.fields
        wanted = direct if Route.STAGED not in fields["routes"] else 2 if self.facts.ordinary else 1
        fitting = small.ring_bytes(target, self.problem, fields) // (self.slot_bytes + gaps)
        stages: int = fields.setdefault("stages", max(1, fields.get("prefetch", 0), min(wanted, fitting)))
        fields.setdefault("prefetch", stages if self.facts.ordinary else 0)
        return stages

    def carries(self, room: int, a_parts: int = 1, b_parts: int = 1) -> bool:
        """Whether a wave's fragments divide into so many parts, and one of each operand fits `room` registers."""
        (down, across), (a_words, b_words) = self._atoms, self._words
        whole = down % a_parts == across % b_parts == 0
        return whole and down // a_parts * a_words + across // b_parts * b_words <= room

    def parts(self, room: int) -> int:
        """The fewest into which A's fragments have to go."""
        most = max(self._atoms[0], 1)
        return next((parts for parts in range(1, most) if self.carries(room, a_parts=parts)), most)

    def strategy(self, parts: int, halved: bool, **own: Any) -> Strategy:
        """With A's fragments in `parts`, or else B's `halved`, and the family's `own` choices."""
        m, n, _ = self.fields["tile"]
        usual: dict[str, Any] = {
            "atom": self.atom.name,
            "subtile": (0, n // 2) if halved else (m // parts if parts > 1 else 0, 0),
            "group": 4,
            "remainders": usual_modes(self.facts),
        }
        return Strategy(**(usual | own | self.fields))
