"""`nybble devices`: where models can run, and on which kernels."""

import os
import shutil
import sysconfig
from pathlib import Path


def devices() -> None:
    """List the devices, and the kernels that run on each."""
    from nybble import backends

    found = backends.available()
    for device in found:
        backend = backends.resolve(device)
        default = ", the default" if device == found[0] else ""
        print(f"{backend.describe()} ({backend.free_memory() / 1e9:,.1f} GB free{default})")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    missing = " and ".join(name for name, present in (("compiler", compiler), ("headers", headers)) if not present)
    if len(found) == 1:
        print("PyTorch sees no GPU.")
    print(f"GPU kernels need a C compiler and Python's headers: {f'{missing} missing' if missing else 'both found'}.")
