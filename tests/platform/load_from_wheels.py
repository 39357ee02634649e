"""Usage: load_from_wheels.py MODULE LIBRARY...

Loads the CUDA module, has NVRTC compile a kernel inside it, and has cuDNN open its parts. It fails unless every file of
cuBLAS, cuDNN, NCCL and NVRTC that is then in memory lies beside one of the given libraries. The loader's cache may
offer other copies, so a load that merely succeeds shows nothing. scripts/test-wheels runs this.
"""

import ctypes
import re
import sys
from pathlib import Path

# These are opened at run time, by NVRTC's caller and by cuDNN, so the module's RUNPATH does not find them.
OPENED_LATER = ["libnvrtc-builtins.so", "libcudnn_graph.so", "libcudnn_ops.so", "libcudnn_cnn.so"]


def loaded_nvidia_files() -> set[Path]:
    maps = Path("/proc/self/maps").read_text()
    return {Path(name) for name in re.findall(r" (/.*/lib(?:cublas|cudnn|nccl|nvrtc)[^/\n]*)$", maps, re.MULTILINE)}


def main() -> None:
    module = ctypes.CDLL(str(Path(sys.argv[1]).resolve()))
    libraries = {Path(name).resolve() for name in sys.argv[2:]}
    module.fsdp_load_nvrtc()
    for check in (module.cudnnGraphVersionCheck, module.cudnnOpsVersionCheck, module.cudnnCnnVersionCheck):
        if status := check():
            sys.exit(f"error: {check.__name__} returned {status}")

    loaded = loaded_nvidia_files()
    print(*sorted(loaded), sep="\n")
    folders = {library.parent for library in libraries}
    if strays := [str(file) for file in loaded if file.parent not in folders]:
        sys.exit(f"error: these are not from the wheels: {', '.join(strays)}")
    expected = OPENED_LATER + [library.name for library in libraries]
    if absent := [name for name in expected if not any(file.name.startswith(name) for file in loaded)]:
        sys.exit(f"error: these were not loaded: {', '.join(absent)}")


if __name__ == "__main__":
    main()
