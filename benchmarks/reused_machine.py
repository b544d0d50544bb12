"""The CPU time of many launches on one ``sim.Machine``, against that of a tenth as many.

Each launch has arrays of its own, which the caller drops at once.
"""

import time

import numpy as np

from tirx_sync import sim

COPY = """
.version 8.0 .target sm_90 .address_size 64
.entry copy(.param .u64 from, .param .u64 to) {
  .reg .b64 a, b, v;
  ld.param.u64 a, [from]; ld.param.u64 b, [to]; ld.global.u64 v, [a]; st.global.u64 [b], v;
}
"""
LAUNCHES = 500


def seconds(launches: int, wait: str) -> float:
    machine = sim.Machine()
    streams = machine.stream(), machine.stream()
    start = time.process_time()
    for index in range(launches):
        stream = streams[index % 2]
        machine.launch_ptx(COPY, np.ones(1), np.zeros(1), grid=1, block=1, stream=stream)
        if wait == "the machine, each time":
            machine.synchronize()
        elif wait == "the other stream, each time":
            streams[1 - index % 2].synchronize()
    machine.synchronize()
    return time.process_time() - start


if __name__ == "__main__":
    for wait in "the machine, once", "the machine, each time", "the other stream, each time":
        few, many = seconds(LAUNCHES, wait), seconds(10 * LAUNCHES, wait)
        each = 1e6 * many / (10 * LAUNCHES)
        print(f"waiting for {wait}: {many / few:.1f} times as long, {each:.0f} us a launch")
