"""A stand-in for NVIDIA's driver, which runs PTX on the CPU. See README.md."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parent


class Unavailable(Exception):
    """This machine lacks something that the stand-in needs."""


def _files(package):
    try:
        return importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        return None


def build(folder):
    """Compile the driver into `folder`. Returns the environment in which a process finds it."""
    if sys.platform != "linux" or not shutil.which("cc"):
        raise Unavailable("the stand-in GPU needs Linux and a C compiler")
    if _files("cuda-bindings") is None:
        raise Unavailable("the stand-in GPU needs cuda-bindings")
    assemblers = [x.locate() for x in _files("nvidia-cuda-nvcc") or [] if x.name == "ptxas"]
    if not assemblers:
        raise Unavailable("the stand-in GPU needs ptxas, from nvidia-cuda-nvcc")
    options = "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    sources = SOURCE / "driver.c", SOURCE / "launch.c"
    files = *sources, "-o", Path(folder) / "libcuda.so.1", "-ldl", "-lpthread"
    subprocess.run(["cc", *options, *files], check=True)
    libraries = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "STAND_IN_BUILD": str(folder),
        "STAND_IN_PTXAS": str(assemblers[0]),
        "STAND_IN_PYTHON": sys.executable,
        "STAND_IN_SOURCE": str(SOURCE),
    }
