"""Make the real torch_npu wheel importable without CANN. `.ci/ascend-env` runs this once, in its own environment.

The wheel links against CANN's libraries. Each gets an empty twin in the wheel's `lib` folder, in which every function
reports failure. So no device ever appears, while schemas, argument checks and derivative formulas are the vendor's.
"""

import ctypes
import importlib.util
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

# Symbols of libc, Python and torch are never faked, so that a wheel built for another torch still fails to load.
NOT_CANN = re.compile(r"@|^_?Py|^_Z[A-Z]*(2at|3c10|4c10d|5torch|6caffe2)")
RESULTS = {"aclGetRecentErrMsg": '(long)"CANN is not installed"', "aclrtGetSocName": "0"}


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def tool(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def symbols(libraries, kinds):
    return set(re.findall(rf"^[0-9a-f ]+ [{kinds}] (\S+)$", tool("nm", "--dynamic", *libraries), re.MULTILINE))


def main():
    wheel = package_folder("torch_npu")
    binaries = [*wheel.glob("_C*.so"), *wheel.glob("lib/*.so")]
    present = [*binaries, *package_folder("torch").glob("lib/*.so*")]
    unresolved = symbols(binaries, "U") - symbols(present, "A-TV-Ziu")
    process = ctypes.CDLL(None)
    functions = sorted(name for name in unresolved if not NOT_CANN.search(name) and not hasattr(process, name))
    needed = set(re.findall(r"NEEDED.*\[(.+\.so)\]", tool("readelf", "--dynamic", *binaries)))

    with tempfile.TemporaryDirectory() as scratch:
        source, compiled = Path(scratch, "cann.c"), Path(scratch, "cann.o")
        source.write_text("".join(f"long {name}(void) {{ return {RESULTS.get(name, 1)}; }}\n" for name in functions))
        tool("gcc", "-c", "-fPIC", "-w", source, "-o", compiled)
        for name in needed - {library.name for library in present}:
            tool("gcc", "-shared", compiled, f"-Wl,-soname,{name}", "-o", wheel / "lib" / name)

    # Otherwise `import torch` loads torch_npu, and no test could tell whether deltafold imports it needlessly.
    startup = Path(sysconfig.get_path("purelib"), "no_backend_autoload.pth")
    startup.write_text("import os; os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'\n")


if __name__ == "__main__":
    main()
