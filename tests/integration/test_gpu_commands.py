"""The SLURM script and `make gpu-check`, on the CPU."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from support.helpers import FAST_TRAINING_ARGUMENTS, ROOT, format_flags, run_python, write_files

MOCK_SLURM_COMMANDS = {
    "scontrol": b"#!/bin/sh\nprintf '127.0.0.1\\n127.0.0.1\\n'\n",
    "srun": b'#!/bin/sh\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n',
}


def test_the_slurm_script_trains_on_two_machines(corpus, tmp_path):
    command_directory = tmp_path / "bin"
    write_files(command_directory, MOCK_SLURM_COMMANDS)
    for path in command_directory.iterdir():
        path.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {
        "PATH": os.pathsep.join([str(command_directory), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_NNODES": "2",
        "SLURM_GPUS_ON_NODE": "1",
        "MASTER_PORT": str(port),
    }
    output_directory = tmp_path / "my model"
    flags = format_flags(FAST_TRAINING_ARGUMENTS | {"use_cpu": True, "output_dir": output_directory})
    command = ["bash", ROOT / "examples/accelerate/pretrain.sbatch", corpus, *flags]
    subprocess.run(command, env=environment, check=True, timeout=240)
    record = json.loads((output_directory / "config.json").read_text())["pretraining"]
    assert record["settings"]["world_size"] == 2
    assert record["step"] == FAST_TRAINING_ARGUMENTS["max_steps"]


def test_the_small_gpu_check_prints_a_ratio_for_each_baseline(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    output = run_python(ROOT / "benchmarks/gpu.py", "--small", env=environment, cwd=tmp_path, timeout=900)
    rows = [line for line in output.splitlines() if line.startswith(("| tiny", "| Inference", "| Fine-tuning"))]
    assert [len(re.findall(r"\(\d+\.\d\dx\)", row)) for row in rows] == [2, 1, 1]
