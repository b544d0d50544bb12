"""Record what a GPU gives for the copy and matrix cases.

From tests/python, on an H100: ``python -m differential.record_tensor differential``.
"""

import argparse
import hashlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from . import copy_cases, image_cases, mma_cases, wgmma_cases, wmma_cases
from .driver_maps import driver_tensor_map

CASES = copy_cases.CASES | image_cases.CASES
CASES |= mma_cases.CASES | wgmma_cases.CASES | wmma_cases.CASES
RECORDING = "h100_tensor.json"
FAULT = "fault"


def digest(result):
    return FAULT if result is FAULT else hashlib.sha256(result.tobytes()).hexdigest()[:16]


def _run_on_gpu(name):
    from support import cuda_driver

    return CASES[name](cuda_driver.run_ptx, driver_tensor_map)


def _device_name():
    from support import cuda_driver

    return cuda_driver.device_name()


def run_all():
    """The GPU's name, and each case's result, which may be ``FAULT``."""

    def start():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    worker, results = start(), {}
    device = worker.submit(_device_name).result()
    for name in CASES:
        try:
            results[name] = worker.submit(_run_on_gpu, name).result()
        except RuntimeError as error:  # A fault on the GPU spoils the process that caused it.
            print(f"{name}: {error}", flush=True)
            results[name] = FAULT
            worker.shutdown()
            worker = start()
    worker.shutdown()
    return device, results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help=f"where to write {RECORDING}")
    parser.add_argument("--bytes", type=Path, help="also save the results, to study a mismatch")
    options = parser.parse_args()
    device, results = run_all()
    recording = {"device": device, "sha256": {name: digest(r) for name, r in results.items()}}
    (options.folder / RECORDING).write_text(json.dumps(recording, indent=0) + "\n")
    if options.bytes:
        np.savez_compressed(options.bytes, **results)


if __name__ == "__main__":
    main()
