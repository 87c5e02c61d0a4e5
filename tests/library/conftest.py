import ctypes
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from gemmforge.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def succeed():
    def run(*command, **keywords):
        command = [sys.executable, "-m", *command] if command[0] == "gemmforge" else command
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **keywords)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


class Linked:
    """A generated library on the stand-in HIP runtime. A call is a mapping of its fields, and may hold arrays."""

    def __init__(self, report, shared):
        arch, header = report["kernels"][0]["arch"], Path(report["library"]["header"])
        self.runtime = runpy.run_path(HERE.parent / "hip" / "standin.py")["Runtime"](shared, [arch])
        self.runtime.sources = {
            Path(x["binary"]).read_bytes(): Path(x["assembly"]).read_text() for x in report["kernels"]
        }
        self.name, self.handle, self.draw = header.stem, (ctypes.c_int64 * 1024)(), np.random.default_rng(0)
        self.addresses = {}
        members = re.sub(r"(?s)/\*.*?\*/", "", header.read_text()).rpartition("typedef struct {")[2].partition("}")[0]
        fields = [
            (name, ctypes.c_double if "double" in member else ctypes.c_int64)
            for member in members.split(";")
            for name in re.findall(r"(\w+)\s*(?:,|$)", member)
        ]
        self.fields, self.struct = dict(fields), type("Call", (ctypes.Structure,), {"_fields_": fields})
        assert self.function("load")(self.handle) == 0

    def function(self, name, result=ctypes.c_int):
        function = getattr(self.runtime.library, f"{self.name}_{name}")
        function.restype = result
        return function

    def array(self, shape, dtype, values=(-3, -2, -1, 0, 1, 2, 3)):
        pointer, size = ctypes.c_void_p(), int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.runtime.library.hipMalloc(ctypes.byref(pointer), ctypes.c_int64(max(size, 1)))
        array = self.runtime.blocks[pointer.value][1][:size].view(dtype).reshape(shape)
        array[...] = self.draw.choice(values, shape)
        self.addresses[id(array)] = pointer.value, array
        return array

    def address(self, array):
        return self.addresses[id(array)][0]

    def _call(self, call):
        assert call.keys() <= self.fields.keys()
        return ctypes.byref(self.struct(**{x: self.address(y) if np.ndim(y) else y for x, y in call.items()}))

    def kernel(self, call):
        return (self.function("kernel_name", ctypes.c_char_p)(self.handle, self._call(call)) or b"").decode()

    def launch(self, call):
        size = self.function("workspace", ctypes.c_size_t)(self.handle, self._call(call))
        call = call | {"workspace": self.array((size,), np.uint8, [255]), "workspace_bytes": size}
        status = self.function("launch")(self.handle, self._call(call), None)
        assert self.runtime.library.hipDeviceSynchronize() == 0, self.runtime.complaints
        return status

    def unload(self):
        return self.function("unload")(self.handle)


@pytest.fixture(scope="session")
def linked(succeed):
    def link(report):
        source = Path(report["library"]["launcher"])
        options = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", HERE / "stand_ins"]
        succeed("cc", *options, "-c", source, "-o", built := source.with_suffix(".o"))
        succeed("cc", "-shared", "-fPIC", built, HERE.parent / "hip" / "standin.c", "-o", source.with_suffix(".so"))
        return Linked(report, source.with_suffix(".so"))

    return link
