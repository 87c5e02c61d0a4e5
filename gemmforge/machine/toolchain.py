"""Runs an assembler, and tells its verdict on the code from a fault of this machine, which no cache may remember."""

import os
import re
import signal
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gemmforge.errors import Unavailable

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGXFSZ, signal.SIGBUS)
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large")
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH2x")  # where the program and section headers start; their sizes and counts


def run(
    source: str, text: str, commands: Sequence[Sequence[str | os.PathLike[str]]], output: str
) -> tuple[bytes | None, str]:
    """Runs the commands in a new folder, in which the file `source` holds `text`.

    Returns the file `output`, or None if one of them rejects its input; and the last one's standard error.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="gemmforge-") as folder:
            Path(folder, source).write_text(text, "utf-8")
            for command in commands:
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
                if -done.returncode in _FROM_OUTSIDE:
                    raise OSError(f"it was stopped: {signal.strsignal(-done.returncode)}")
                if done.returncode and (full := _NO_ROOM.search(done.stderr)):
                    raise OSError(full[0])
                if done.returncode:
                    return None, done.stderr
            binary = Path(folder, output).read_bytes()
            if _cut_short(binary):  # ptxas ignores a write that fails
                raise OSError("its output is cut short")
    except OSError as error:
        cause = f"cannot run {Path(commands[0][0]).name} in a temporary folder ({error.strerror or error})"
        raise Unavailable(f"{cause}: if the disk is full, make room or set TMPDIR") from None
    return binary, done.stderr


def _cut_short(binary: bytes) -> bool:
    """Whether it is the start of a 64-bit ELF file, whose tables come last."""
    if not b"\x7fELF\x02".startswith(binary[:5]):
        return False
    if len(binary) < _ELF_TABLES.size:
        return True
    programs, sections, program, program_count, section, section_count = _ELF_TABLES.unpack_from(binary)
    return bool(max(programs + program * program_count, sections + section * section_count) > len(binary))
