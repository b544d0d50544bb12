"""What ``make demo`` shows: a Blackwell kernel compiled, read and run, with or without a GPU."""

import re

import mma
import tmem_round_trip

import tirx_sync
from tirx_sync.testing import find_device

SYNCHRONIZATION = re.compile(r"\b(?:tcgen05|mbarrier|fence|bar)\.[\w.:]+")


def run_splitk_gemv() -> None:
    import torch

    if not torch.cuda.is_available():
        print("splitk_gemv is left out: this build of torch has no CUDA.")
        return
    W = torch.randn(256, 65536, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(65536, device="cuda", dtype=torch.bfloat16)
    y = tirx_sync.kernels.splitk_gemv(W, x)
    torch.testing.assert_close(y.double(), W.double() @ x.double(), rtol=2**-8, atol=1e-2)
    print(f"splitk_gemv matches torch, on {torch.cuda.get_device_name()}.")


def main() -> None:
    code = tirx_sync.emit(mma.mma, "sm_100a")
    print(f"examples/mma.py assembles for sm_100a, in {code.resources.registers} registers.")
    print("Its synchronization instructions:\n")
    for instruction in SYNCHRONIZATION.findall(code.ptx):
        print("   ", instruction)
    print()
    tmem_round_trip.main()
    mma.main()
    if not find_device("sm_80").simulated:
        run_splitk_gemv()


if __name__ == "__main__":
    main()
