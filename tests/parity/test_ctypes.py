import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from command import EXECUTABLE, launch


def test_ctypes_drives_two_halves_of_a_job_twice_and_mpi_stays_usable(tmp_path):
    library = EXECUTABLE.parents[1] / "lib/libfsdp.so"
    launch(5, [sys.executable, Path(__file__).with_name("ctypes_rank.py"), library, tmp_path])
    # Ranks 0, 2 and 4, and ranks 1 and 3, both have a mean of 2. Each of six steps halves the distance to it.
    optimum = 2 * torch.arange(301.0)
    for half in "01":
        torch.testing.assert_close(load_file(tmp_path / half / "model.safetensors")["w"], optimum + (1 - optimum) / 64)
        assert (tmp_path / half / "step-6").is_dir()
