"""Adds 1 and 2 with the mock NCCL at a path, whose functions it looks up as vLLM and SGLang do."""

import ctypes
import pathlib
import sys

F32, SUM = 7, 0

nccl = ctypes.CDLL(sys.argv[1])
comms = (ctypes.c_void_p * 2)()
values = [ctypes.c_float(1), ctypes.c_float(2)]
assert nccl.ncclCommInitAll(comms, 2, None) == 0
assert nccl.ncclGroupStart() == 0
for comm, value in zip(comms, values, strict=True):
    data = ctypes.byref(value)
    count = ctypes.c_size_t(1)
    assert nccl.ncclAllReduce(data, data, count, F32, SUM, ctypes.c_void_p(comm), None) == 0
assert nccl.ncclGroupEnd() == 0
print("the sum is", values[0].value)

mappings = pathlib.Path("/proc/self/maps").read_text().splitlines()
print(*sorted({line.split()[-1] for line in mappings if "libuserbuffers" in line}), sep="\n")
