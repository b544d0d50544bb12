"""Large GEMMs in the simulator, on one core against all cores, in wall time.

Each figure is the best of several runs, which take turns. It needs no GPU, but an idle machine, and
OMP_NUM_THREADS unset.

    python benchmarks/other_cores.py [--repeat 3]
"""

import argparse
import itertools
import os
import time

import torch

from tirx_sync import kernels, sim

M, N, K = 1024, 1024, 2048
PLANS = {"sm_90a": kernels.gemm_sm90_plan, "sm_100a": kernels.gemm_sm100_plan}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeat", type=int, default=3)
    repeat = parser.parse_args().repeat
    torch.set_num_threads(1)
    A, B = torch.randn(M, K).half(), torch.randn(N, K).half()
    expected = A.float() @ B.float().T
    cores = os.sched_getaffinity(0)
    print(f"{M} x {N} x {K} in fp16, on 1 core and on {len(cores)}")
    print(f"{'':<22}{'one core':>10}{'all cores':>11}{'ratio':>7}{'CPU time on workers':>21}")
    for arch, detect in itertools.product(PLANS, (True, False)):
        func, args = PLANS[arch](A, B, out_dtype=torch.float32)
        runs, results = ([], []), []
        for _, (times, allowed) in itertools.product(
            range(repeat), zip(runs, ({min(cores)}, cores), strict=True)
        ):
            os.sched_setaffinity(0, allowed)
            args[2].fill_(torch.nan)
            machine = sim.Machine(arch=arch, detect=detect)
            machine.launch(func, *args)
            wall, cpu, own = time.perf_counter(), time.process_time(), time.thread_time()
            machine.synchronize()
            share = 1 - (time.thread_time() - own) / (time.process_time() - cpu)
            times.append((time.perf_counter() - wall, share))
            results.append(args[2].clone())
        assert all(torch.equal(result, results[0]) for result in results)
        torch.testing.assert_close(results[0], expected, atol=1e-2, rtol=1e-3)
        (one, _), (every, share) = map(min, runs)
        label = f"{arch}, detect={detect}"
        print(f"{label:<22}{one:>8.2f} s{every:>9.2f} s{one / every:>7.2f}{share:>21.0%}")


if __name__ == "__main__":
    main()
