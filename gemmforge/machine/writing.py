"""Collects a selector's instructions, in the order of the text, into the blocks of a program."""

from collections.abc import Callable, Iterable

from gemmforge.machine.program import Block, Instruction, Program

Item = Instruction | Block  # a block stands for its start


class Writer:
    """A program being written. `sink` gives the list that takes the next item. A subclass says what branches."""

    label_prefix = ""

    def __init__(self, name: str, sink: Callable[[], list[Item]]) -> None:
        self.name, self.sink = name, sink
        self.program = Program()
        self.labels: dict[object, Block] = {}

    def branch(self, instruction: Instruction) -> tuple[Block, bool] | None:
        """If it is a branch: its target, and whether it may fall through."""
        raise NotImplementedError

    def new_block(self, label: str = "block", comment: str = "") -> Block:
        """A block whose label can be branched to at once; `start` places it."""
        block = Block(f"{self.label_prefix}{self.name}_{label}_{len(self.labels)}", comment)
        self.labels[block.label] = block
        return block

    def start(self, block: Block | None = None) -> None:
        """No instruction is ever moved across the start of a block."""
        self.sink().append(block or self.new_block())

    def finish(self, items: Iterable[Item]) -> Program:
        blocks = self.program.blocks = [Block(self.name)]
        for item in items:
            if isinstance(item, Block):
                blocks.append(item)
            elif branch := self.branch(item):
                blocks[-1].branch, (blocks[-1].target, blocks[-1].falls_through) = item, branch
                blocks.append(self.new_block())
            else:
                blocks[-1].instructions.append(item)
        return self.program
