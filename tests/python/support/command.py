"""``tirx-sync run``, with the output of all its processes."""

import os
import subprocess
import sys


def tirx_sync_run(*args, cwd):
    command = "import sys; from tirx_sync.cli import main; sys.exit(main())"
    environment = os.environ | {"TRITON_DEFAULT_FP_FUSION": "1"}
    return subprocess.run(
        [sys.executable, "-c", command, "run", *map(str, args)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
    )
