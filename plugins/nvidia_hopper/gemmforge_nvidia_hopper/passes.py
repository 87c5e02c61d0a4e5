"""The launches before and after the GEMM."""

from gemmforge.core import ir
from gemmforge.core.kernel import Function
from gemmforge_nvidia_hopper import reduction, vectors
from gemmforge_nvidia_hopper.budget import SHARED
from gemmforge_nvidia_hopper.control import Control


class Pass(Control):
    def __init__(self, program: ir.Program) -> None:
        self.threads = program.threads or vectors.TRANSFER_THREADS
        super().__init__(program, self.threads)

    def function(self) -> Function:
        if self.program.scratch:
            self.writer.variables["shared"], self.scratch = self.writer.make("mov.u32", "shared"), SHARED
        self._follow_previous_launch()
        self.block(self.program.body)
        return self._function(self.threads, self.program.scratch)

    def operation(self, op: ir.Op) -> None:
        match op:
            case ir.Reduce():
                reduction.reduce(self, op)
            case ir.Transfer():
                vectors.transfer(self.writer, op, self.thread)
            case _:
                super().operation(op)
