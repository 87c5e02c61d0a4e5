"""A stand-in for the generator and a chip, so that the runtime's own logic is tested on thousands of calls."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from gemmforge import registry
from gemmforge.core import planner
from gemmforge.core.expr import variable, wrap
from gemmforge.core.interpreter import interpret
from gemmforge.core.kernel import Kernel, Module
from gemmforge.core.launch import Argument, Entry, Launch
from gemmforge.core.planner import Ranking
from gemmforge.core.problem import ALIGNED, NOTHING, Problem
from gemmforge.core.strategy import Strategy
from gemmforge.core.target import Costs, Target
from gemmforge.core.types import BF16, F16, F32, F64, I8, I32, dtype
from gemmforge.device import Device, DeviceFamily
from gemmforge.emulation.memory import poisoned
from gemmforge.errors import Refusal
from gemmforge.hookspecs import hookimpl
from gemmforge.runtime import dispatch, parts

ARGUMENTS = (
    *(Argument(name, "i64", variable(name, hi=1 << 57)) for name in sorted(parts.integers(Problem()))),
    *(Argument(name, "f32", name) for name in parts.SCALES[:2]),
)
SUMS = {BF16: F32, F16: F32, F32: F32, F64: F64, I8: I32}


class Planner:
    """Prefers the tile nearest to m, and refuses the one of 32 rows."""

    attempts = staticmethod(planner.attempts)

    def __init__(self):
        self.built = []

    def rank(self, backend, problem, facts, wishes, units, surveyor=None):
        tiles = sorted((16, 32, 64, 128), key=lambda rows: abs(rows - problem.shape.m))
        strategies = [attrs.evolve(Strategy((rows, 8, 8), (1, 1), "toy"), **wishes) for rows in tiles]
        return Ranking(strategies, np.arange(4), {})

    def requirement(self, backend, problem, facts, strategy):
        return wrap(1)

    def build_entry(self, backend, problem, facts, strategy):
        self.built.append(strategy)
        if strategy.tile[0] == 32:
            raise Refusal("out of registers")
        launch = Launch("toy", wrap(1), 64, ARGUMENTS)
        entry = Entry("toy", facts, strategy, facts.condition(problem), wrap(256), (launch,))
        types = " ".join(str(problem.dtype(name)) for name in ("a", "b", "c", "d", "bias"))
        text = f"{problem.layout} {types}\n{facts}\n{strategy}\n"
        return Kernel(problem, "toy", (entry,), Module(text, text.encode(), {"toy": {}}, (".s", ".hsaco")))

    def build_kernel(self, backend, problem, wishes):
        strategy = attrs.evolve(Strategy((16, 8, 8), (1, 1), "toy"), **wishes)
        fast, total = (self.build_entry(backend, problem, facts, strategy) for facts in (ALIGNED, NOTHING))
        return attrs.evolve(fast, entries=fast.entries + total.entries)


class Chip(Device):
    """Computes a launch with numpy, a row at a time, from nothing but its arguments."""

    name, arch, units, emulated = "toy:0", "toy", 2, True

    def __init__(self):
        self.calls, self.loads, self.held, self.error = [], 0, [], 0

    def load(self, module):
        self.loads += 1
        return module.assembly.splitlines()[0].split()

    def launch(self, handle, launch, stream=0):
        call = {argument.name: value for argument, value in zip(ARGUMENTS, launch.values, strict=True)}
        self.calls.append(call | {"layout": handle[0]})
        types = dict(zip(("a", "b", "c", "d", "bias"), handle[1:], strict=True))

        def matrix(name, rows, columns, letter):
            kind = dtype(types[name]).numpy
            if not rows * columns:
                return np.zeros((rows, columns), kind)
            strides = (call.get(f"ld{name}", 0) * kind.itemsize, kind.itemsize)[:: 1 if letter == "r" else -1]
            where = {"data": (call[name], False), "shape": (rows, columns), "strides": strides, "version": 3}
            assert call[name] % kind.itemsize == 0
            return np.asarray(SimpleNamespace(__array_interface__=where | {"typestr": f"|V{kind.itemsize}"})).view(kind)

        (m, n, k), (a, b, d) = (call[size] for size in "mnk"), handle[0]
        for row in range(m):
            total = matrix("a", m, k, a)[row].astype(float) @ matrix("b", k, n, b).astype(float) * call["alpha"]
            if call["reads_c"]:
                total += call["beta"] * matrix("c", m, n, d)[row].astype(float)
            if types["bias"] != "None":
                total += matrix("bias", 1, n, "r")[0].astype(float)
            matrix("d", m, n, d)[row] = total + self.error

    def allocate(self, size):
        self.held.append((256, None))
        return 256

    def upload(self, array, writable=False):
        assert min(array.strides, default=0) >= 0 or 1 in array.shape
        self.held.append((array.ctypes.data, array))
        return array.ctypes.data

    def download(self, address, array):
        pass

    def free(self, address):
        del self.held[[start for start, _ in self.held].index(address)]


class Plugin:
    def __init__(self):
        self.target = Target("toy", "toy", 2, 0, 0, (), Costs(1, 1, 1, 1, 1), aliases=("Toy9000",))
        self.chip, self.planner = Chip(), Planner()
        self.assembler = SimpleNamespace(version="1", check=lambda module: [])

    @hookimpl
    def gemmforge_targets(self):
        return [self.target]

    @hookimpl
    def gemmforge_instruction_selector(self, target):
        return print if target is self.target else None

    @hookimpl
    def gemmforge_register_allocator(self, target):
        return print if target is self.target else None

    @hookimpl
    def gemmforge_assembler(self, target):
        return self.assembler if target is self.target else None

    @hookimpl
    def gemmforge_devices(self):
        return [DeviceFamily("toy", lambda: ["toy:0"], lambda name: self.chip)]

    def restart(self):
        """Forgets what a new process would not know."""
        for memory in (dispatch._built, dispatch._handles, dispatch._prepared):
            memory.clear()


class Memory:
    """The process's address space as an array. numpy takes no null pointer, so its own starts at 4096."""

    def __init__(self, kind=np.uint8):
        space = {"data": (4096, False), "shape": (1 << 56,), "typestr": "|u1", "version": 3}
        self.items = np.asarray(SimpleNamespace(__array_interface__=space)).view(kind)
        self.first, self.view = 4096 // self.items.itemsize, Memory

    def __getitem__(self, places):
        assert (places >= self.first).all(), "a null pointer"
        return self.items[places - self.first]

    def __setitem__(self, places, values):
        self.items[places - self.first] = values

    def __array_ufunc__(self, function, method, _, addresses, values):
        """For `function.at`."""
        places, which = np.unique(addresses, return_inverse=True)
        function.at(held := self[places], which.reshape(addresses.shape), values)
        self[places] = held


class Interpreter(Chip):
    """Runs the core's own tile IR on the host's memory: it has every feature, and builds an entry in milliseconds."""

    attempts = staticmethod(planner.attempts)

    def __init__(self):
        super().__init__()
        core = runpy.run_path(str(Path(__file__).parents[1] / "core" / "test_work.py"))
        atoms = [attrs.evolve(core["PLAIN"], name=str(each), types=(each, each, sums)) for each, sums in SUMS.items()]
        self.target = attrs.evolve(core["TARGET"], atoms=tuple(atoms))
        self.strategies = [attrs.evolve(core["BASE"], atom=each.name, edges=("zeros",) * 3) for each in atoms]
        self.backend = attrs.evolve(core["BACKEND"], target=self.target, strategies=self.offered)
        self.programs, self.built = [], []

    def offered(self, problem, facts, wishes):
        return [each for each in self.strategies if each.atom == problem.a.name == problem.b.name]

    def rank(self, backend, problem, facts, wishes, units, surveyor=None):
        return planner.rank(self.backend, problem, facts, {"split": 1, "stream": False} | wishes, units)

    def requirement(self, backend, *arguments):
        return planner.requirement(self.backend, *arguments)

    def build_entry(self, backend, problem, facts, strategy):
        entry, programs = planner.write(self.backend, problem, facts, strategy)
        arguments = [Argument(name, "i64", variable(name, hi=1 << 57)) for name in parts.integers(problem)]
        launch = Launch("toy", wrap(1), 64, (*arguments, *(Argument(name, "f64", name) for name in ("alpha", "beta"))))
        self.built.append(problem)
        self.programs.append(programs)
        module = Module(str(len(self.programs) - 1), b"", {"toy": {}}, (".s", ".hsaco"))
        return Kernel(problem, "toy", (attrs.evolve(entry, launches=(launch,)),), module)

    def build_kernel(self, backend, problem, wishes):
        return planner.first_built(
            self.backend, problem, NOTHING, wishes, lambda each: self.build_entry(backend, problem, NOTHING, each)
        )

    def load(self, module):
        return self.programs[int(module.assembly)]

    def launch(self, handle, launch, stream=0):
        call = {argument.name: value for argument, value in zip(launch.launch.arguments, launch.values, strict=True)}
        self.calls.append(call)
        interpret(handle, call, Memory())

    def allocate(self, size):
        return self.upload(poisoned(size))


@pytest.fixture
def interpreter(toy, monkeypatch):
    """`toy:0` with batches, groups, epilogues and scales."""
    toy.chip = chip = Interpreter()
    toy.target = chip.target
    registry.unregister("toy")
    registry.register(toy, "toy")
    monkeypatch.setattr(dispatch, "planner", chip)
    return chip


@pytest.fixture
def toy(monkeypatch, tmp_path):
    plugin = Plugin()
    monkeypatch.setenv("GEMMFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(dispatch, "planner", plugin.planner)
    for memory in ("_built", "_handles", "_prepared"):
        monkeypatch.setattr(dispatch, memory, {})
    registry.register(plugin, "toy")
    yield plugin
    registry.unregister("toy")
    assert not plugin.chip.held
