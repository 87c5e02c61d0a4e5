"""A plugin: the host CPU of `new-plugin`, with a clock of its own and planted faults, each chosen by the tile."""

import os
import signal
import time

from gemmforge_tunechip.device import Cpu

from gemmforge import device
from gemmforge.device import DeviceFamily
from gemmforge.hookspecs import hookimpl
from gemmforge.tuning import race

SECONDS = {"64x64x16": 2e-3, "32x32x16": 4e-3, "16x64x16": 8e-3}


class Rigged(Cpu):
    """RIGGED has words such as `wrong:64x64x16`. RIGGED_LOG gets a line for each launch."""

    now, inputs = 0.0, []

    def __init__(self, name):
        super().__init__(name)
        race._ROOM = 1 << 20
        if "hang" in os.environ.get("RIGGED", ""):
            race._LIMIT = 3

    def launch(self, handle, launch, stream=0):
        device.perf_counter = lambda: Rigged.now
        tile = next(tile for tile in SECONDS if tile in launch.launch.function)
        words = os.environ.get("RIGGED", "").split()
        call = {argument.name: value for argument, value in zip(launch.launch.arguments, launch.values, strict=True)}
        if log := os.environ.get("RIGGED_LOG"):
            with open(log, "a") as file:
                print(os.getpid(), file=file)
        if f"crash:{tile}" in words:
            os.kill(os.getpid(), signal.SIGKILL)
        if f"hang:{tile}" in words:
            time.sleep(60)
        if f"wrong:{tile}" not in words:
            super().launch(handle, launch, stream)
        if f"stray:{tile}" in words:
            self.copy_in(call["d"] - 2, call["d"], 2)
        seconds = SECONDS["32x32x16"] / 1.005 if f"close:{tile}" in words else SECONDS[tile]
        Rigged.now += seconds
        Rigged.inputs.append(call["a"])


@hookimpl
def gemmforge_devices():
    return [DeviceFamily("rigged", lambda: ["rigged:0"], Rigged)]
