"""PTX, cubins and fatbins, as a client would bring them."""

import pickle
import struct
import subprocess
import sys

import cramjam

from arenad.server.backends.cuda import toolkit
from gpus import PYTHON, REAL
from standin import record_cubins

_BUILD = """
import pickle, sys
from arenad.server.backends.cuda import toolkit
target = toolkit.choose_target(int(sys.argv[2]), (13, 0))
pickle.dump(toolkit.compile_source(sys.argv[1], "k.cu", target, [], [])[0], sys.stdout.buffer)
"""


def build(source, capability):
    if sys.executable != PYTHON:  # Only the daemon's own compiler suits the driver.
        return pickle.loads(subprocess.check_output([PYTHON, "-c", _BUILD, source, str(capability)]))
    if not REAL:
        record_cubins()
    return toolkit.compile_source(source, "k.cu", toolkit.choose_target(capability, (13, 0)), [], [])[0]


def fatbin(*members):
    """Each is an architecture, PTX or a cubin, and "", "lz4" or "zstd". The layout is that of nvcc's files."""
    body = b""
    for architecture, code, packing in members:
        kind, data = (1, code.encode() + b"\0") if isinstance(code, str) else (2, code)
        stored = {
            "": data,
            "lz4": bytes(cramjam.lz4.compress_block(data, store_size=False)),
            "zstd": bytes(cramjam.zstd.compress(data)),
        }[packing]
        flags = 0x11 | {"": 0, "lz4": 0x2000, "zstd": 0x8000}[packing]
        padded = stored.ljust(-(-len(stored) // 8) * 8, b"\0")
        sizes = (len(stored), len(data)) if packing else (0, 0)
        header = struct.pack("<HHIQI8xI8xQ8xQ", kind, 0x101, 64, len(padded), sizes[0], architecture, flags, sizes[1])
        body += header + padded
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body
