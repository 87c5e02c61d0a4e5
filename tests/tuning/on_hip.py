"""Run by test_tune.py: the command on the stand-in HIP runtime, where each launch takes a second."""

import sys

from scenarios import finish, start

from gemmforge import cli, registry
from gemmforge.tuning import race

runtime = start(sys.argv[1], "gfx950")
registry.is_installed = lambda: False  # the stand-in lives in this process
race._ROUNDS, race._ROOM = (1, 1), 1
try:
    cli.main(["tune", "--device", "hip:0", "--shape", "8x16x32", "--candidates", "2", "--json"])
finally:
    finish(runtime)
