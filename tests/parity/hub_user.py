"""A user of the command with a home folder of their own, whose Hub is a mock."""

import os
import shlex
import subprocess
import time
from pathlib import Path

from command import EXECUTABLE, MPI_ENVIRONMENT
from mock_hub import NAME

TRAIN = f"train --model {NAME} --data text.txt --out run --steps 2 --global-batch 2 --device cpu --threads 1"
MPIRUN = "mpirun --oversubscribe --bind-to none"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class User:
    def __init__(self, folder, hub):
        self.folder = folder
        self.cache = folder / "hf/hub"
        self.repository = self.cache / ("models--" + NAME.replace("/", "--"))
        foreign = ("HF_", "HUGGING", "TRANSFORMERS_", "SSL_CERT", "CURL_CA", "REQUESTS_CA")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and "proxy" not in k.lower()}
        own = {"HF_HOME": str(folder / "hf"), "HF_ENDPOINT": hub.url, "FSDP_CACHE": str(folder / "tokens")}
        self.environment = inherited | MPI_ENVIRONMENT | own
        (folder / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 20)

    def start(self, words, launcher="", program=EXECUTABLE, stderr=subprocess.PIPE, **variables):
        """Signals to the result reach the program, through the timeout that it runs under."""
        return subprocess.Popen(
            ["timeout", "--kill-after=10", "100", *shlex.split(launcher), program, *words.split()],
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def finish(self, process, status=0):
        self.output, self.log = process.communicate()
        assert process.returncode == status, self.log
        return self.log

    def run(self, words, **options):
        """Returns the log."""
        return self.finish(self.start(words, **options))

    def fail(self, words, *parts, **options):
        [line] = [line for line in self.finish(self.start(words, **options), 1).splitlines() if "] error: " in line]
        assert all(part in line for part in parts), line

    def download(self, **options):
        self.run(f"download {NAME}", **options)
        return Path(self.output.removesuffix("\n"))

    def commit(self):
        return (self.repository / "refs/main").read_text()

    def cached(self):
        snapshot = self.repository / "snapshots" / self.commit()
        return {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*") if path.is_file()}

    def incomplete_bytes(self):
        return sum(path.stat().st_size for path in self.repository.glob(f"blobs/{'?' * 64}.incomplete"))
