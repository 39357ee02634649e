"""Runs clang-tidy on the build's batches of files, skipping those that have already passed with the same inputs."""

import argparse
import functools
import hashlib
import json
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE_LIFETIME_S = 30 * 24 * 3600


@dataclass(frozen=True)
class Compilation:
    source: Path
    files: list[Path]  # The source, or those that it includes if it is a batch.
    directory: Path
    compiler: str
    flags: list[str]


def files_of(unit: Path) -> list[Path]:
    """The files of a batch, which CMake makes by including them, or else the file itself."""
    if unit.parent.name != "Unity":
        return [unit.resolve()]
    return [Path(name).resolve() for name in re.findall(r'^#include "(.*)"$', unit.read_text(), flags=re.M)]


def read_compilations(build: Path, by_file: bool) -> list[Compilation]:
    """The host compiler's commands. They include the .cu files, which the GPU emulator builds."""
    compilations = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *flags = shlex.split(entry["command"])
        if Path(compiler).name == "nvcc":
            continue
        output = flags.index("-o")
        del flags[output : output + 2]
        # Compiler warnings are the build's business, so FSDP_WERROR must not change the verdict.
        flags = [flag for flag in flags if flag not in ("-c", "-Werror", entry["file"])]
        unit = Path(entry["file"])
        for source in files_of(unit) if by_file else [unit]:
            compilations[source] = Compilation(source, files_of(source), Path(entry["directory"]), compiler, flags)
    return list(compilations.values())


def run(command: list[str | Path], directory: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version(tool: str) -> str:
    """Without the line that names this machine's processor."""
    return re.sub(r".*Host CPU.*", "", run([tool, "--version"], ROOT).stdout)


@functools.cache
def own_headers(compiler: str) -> str:
    """For omp.h, where clang has none."""
    return run([compiler, "-print-file-name=include"], ROOT).stdout.strip()


def fingerprint(job: Compilation, tool: str) -> str | None:
    """Covers all that decides the verdict, and not where the checkout is. None if the file cannot be preprocessed."""
    rule = run([job.compiler, *job.flags, "-M", "-MT", "inputs", job.source], job.directory)
    if rule.returncode != 0:
        return None
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.stdout)[1:]
    inputs = [job.directory / re.sub(r"\\(.)", r"\1", word).replace("$$", "$") for word in words]
    # Naming rules come from the configuration nearest to each header, so every folder on the way counts.
    folders = {folder for path in inputs if path.is_relative_to(ROOT) for folder in path.parents}
    inputs += sorted(config for folder in folders if (config := folder / ".clang-tidy").exists())
    # A batch holds nothing but the full paths of its files.
    contents = [f"{path} {digest(path)}" for path in inputs if path.parent.name != "Unity"]
    parts = [tool_version(tool), digest(Path(__file__)), *job.flags, *contents]
    return hashlib.sha256(
        re.sub(rf"{re.escape(str(ROOT))}(?=/|\"|$)", "", "\n".join(parts), flags=re.M).encode()
    ).hexdigest()


def configuration(job: Compilation) -> Path:
    """That of the files' own folder, which clang-tidy would not find from a batch in the build's."""
    return next(config for folder in job.files[0].parents if (config := folder / ".clang-tidy").exists())


def lint(job: Compilation, tool: str, cache: Path) -> tuple[bool, str | None]:
    """Returns whether the cache answered, and the findings if there are any."""
    key = fingerprint(job, tool)
    cached = key is not None and (cache / key).exists()
    if not cached:
        flags = [*job.flags, "-idirafter", own_headers(job.compiler)]
        result = run([tool, "--quiet", f"--config-file={configuration(job)}", job.source, "--", *flags], job.directory)
        if result.returncode != 0:
            return False, result.stdout + result.stderr
    if key is not None:
        (cache / key).touch()
    return cached, None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build/test", help="holds compile_commands.json")
    parser.add_argument("--tool", default="clang-tidy")
    parser.add_argument("--cache", type=Path, required=True, help="gets an empty file for each clean result")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--by-file", action="store_true", help="check each file of a batch by itself")
    parser.add_argument("sources", type=Path, nargs="+")
    options = parser.parse_args()

    options.cache.mkdir(parents=True, exist_ok=True)
    for entry in options.cache.iterdir():
        if re.fullmatch("[0-9a-f]{64}", entry.name) and entry.stat().st_mtime < time.time() - CACHE_LIFETIME_S:
            entry.unlink(missing_ok=True)

    wanted = {path.resolve() for path in options.sources}
    compilations = read_compilations(options.build, options.by_file)
    # The CPU's kernels are headers, which only generated files include.
    jobs = [job for job in compilations if wanted.intersection(job.files) or job.source.parent.name == "generated"]
    built = {file for job in jobs for file in job.files}
    if unbuilt := [str(path) for path in options.sources if path.resolve() not in built]:
        print("Left out, since the host compiler does not build them in this configuration:", *unbuilt)

    hits = failures = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for future in as_completed(pool.submit(lint, job, options.tool, options.cache) for job in jobs):
                cached, findings = future.result()
                hits += cached
                if findings is not None:
                    failures += 1
                    print(findings, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"{len(built)} files in {len(jobs)} parts: {hits} unchanged, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
