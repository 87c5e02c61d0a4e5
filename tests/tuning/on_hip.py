"""Run by test_tune.py: the command on the stand-in HIP runtime, which runs launches only when it is waited for."""

import sys
from types import SimpleNamespace

from scenarios import finish, start

from gemmforge import cli, registry
from gemmforge.tuning import race

runtime = start(sys.argv[1], "gfx950")
registry.is_installed = lambda: False  # the stand-in lives in this process
race.time = SimpleNamespace(perf_counter=lambda: len(runtime.launches) - len(runtime.queue))  # a second for each run
race._ROUNDS, race._QUEUED, race._MOST_SETS = (1, 1), 1, 2
try:
    cli.main(["tune", "--device", "hip:0", "--shape", "8x16x32", "--candidates", "2", "--json"])
finally:
    finish(runtime)
