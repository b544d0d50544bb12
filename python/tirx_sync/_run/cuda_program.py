"""The process of a CUDA C++ program: ``python cuda_program.py NVCC_FLAGS PROGRAM.cu [ARGS...]``."""

import sys

if __name__ == "__main__":
    from tirx_sync._run import member

    assert member.current, "tirx-sync run starts this"
    device = member.current.ensure_device()

    from tirx_sync.sim.emulation.cuda import program

    program.main(device, *sys.argv[1:])
