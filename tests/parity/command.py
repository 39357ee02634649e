"""Runs the real executable, under mpirun or by itself."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

EXECUTABLE = Path(os.environ.get("FSDP_EXECUTABLE", Path(__file__).parents[2] / "build/test/bin/fsdp")).absolute()
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def spell(options):
    """{"min_lr": 0, "betas": (1, 2), "json": True} is --min-lr 0 --betas 1 2 --json. A list repeats its option."""
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None:
                yield "--" + name.replace("_", "-")
            if each is not None and each is not True:
                yield from map(str, each if isinstance(each, tuple) else [each])


def launch(ranks, program, timeout_s=120, stdin=b""):
    """Returns the finished process. With `ranks` of None the program runs by itself, as one rank that needs no MPI."""
    words = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none", *program] if ranks else program
    # Unlike subprocess's own timeout, this one lets mpirun end its ranks before it is killed.
    limit = ["timeout", "--verbose", "--kill-after=10", str(timeout_s)]
    environment = os.environ | MPI_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}  # A wrong path must not become a download.
    result = subprocess.run(limit + words, env=environment, input=stdin, capture_output=True, check=False)
    assert result.returncode == 0, f"{' '.join(map(str, words))}\n{result.stderr.decode(errors='replace')}"
    return result


def launch_fsdp(command, ranks, timeout_s=120, stdin=b"", **options):
    """The device is the CPU unless the options name another, so a machine's GPU changes no test's precision."""
    assert EXECUTABLE.exists(), f"{EXECUTABLE} is missing. Run scripts/test --parity, or set FSDP_EXECUTABLE"
    return launch(ranks, [EXECUTABLE, command, *spell({"device": "cpu", "threads": 1, **options})], timeout_s, stdin)


def fsdp(command, ranks, **options):
    """Returns the bytes on standard output."""
    return launch_fsdp(command, ranks, **options).stdout


def write_tokens(path, tokens, dtype="<u2", header=None):
    """`header` is llm.c's magic number and version."""
    words = [*header, len(tokens), *[0] * 253] if header else []
    path.write_bytes(np.array(words, "<i4").tobytes() + np.array(tokens, dtype).tobytes())
    return path


@dataclass(frozen=True)
class Run:
    folder: Path
    log: str

    @property
    def model(self):
        return self.folder / "model"

    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def weights(self):
        return load_file(self.model / "model.safetensors")


def train(model, data, out, recipe, ranks, **options):
    options = {"param_dtype": "fp32", "dropout": 0, "no_shuffle": True} | vars(recipe) | options
    return Run(out, launch_fsdp("train", ranks, model=model, data=data, out=out, **options).stderr.decode())


def export(checkpoint, out, **options):
    subprocess.run([EXECUTABLE, "export", checkpoint, out, *spell(options)], check=True, timeout=600)
    return out


def evaluate(model, data, ranks, **options):
    return json.loads(fsdp("eval", ranks, model=model, data=data, json=True, **options))
