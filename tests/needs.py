"""Packages that tests need. Without one its tests are skipped, except in CI, where they fail."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def need(present, package, kind="system"):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the {kind} package {package}")
    return present


def need_tvm():
    return need(find_spec("tvm"), "apache-tvm", "Python")


def need_program(name, package):
    return need(shutil.which(name), package)


def need_pocl():
    return need(next(Path("/etc/OpenCL/vendors").glob("pocl*.icd"), None), "pocl-opencl-icd")


def need_rusticl():
    return need(next(Path("/etc/OpenCL/vendors").glob("rusticl.icd"), None), "mesa-opencl-icd")


def need_oclgrind():
    return need(next(Path("/usr/lib").glob("oclgrind/liboclgrind-rt-icd.so"), None), "oclgrind")


def need_opencl():
    """A driver for the processor, as `opencl:0`. Tests hang and crash kernels, so on Windows there must be no other."""
    if sys.platform != "win32":
        return need_pocl()
    import pyopencl as cl

    try:
        kinds = {device.type for platform in cl.get_platforms() for device in platform.get_devices()}
    except cl.Error:
        kinds = set()
    return need(kinds == {cl.device_type.CPU}, "intel-opencl-rt, registered as the only OpenCL driver")
