"""Runs an executable's kernels as aarch64 code under QEMU, and its calls to ATen on the host."""

import ctypes
import shutil
import subprocess
from unittest import mock

import numpy as np

from pyro_devguide.capture.loops import linalg
from pyro_devguide.capture.runtime import compiler
from pyro_devguide.capture.runtime.executable import Executable
from pyro_devguide.capture.runtime.symbols import address
from pyro_devguide.capture.runtime.workspace import Workspace

CROSS_COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
AVAILABLE = all(map(shutil.which, (CROSS_COMPILER, QEMU)))
PLAIN, KERNEL, MEMORY = range(3)
ALIGNMENT = 64

# Reads a table, what each of its entries is, and the memory. Runs them, and writes the memory.
MAIN = """
long read(int, void *, long), write(int, const void *, long);
void *aligned_alloc(unsigned long, unsigned long);
static kernel *kernels[] = {KERNELS};

static void *received(i64 bytes) {
    char *start = aligned_alloc(64, (bytes / 64 + 1) * 64);
    for (i64 done = 0; done < bytes;) done += read(0, start + done, bytes - done);
    return start;
}

int main(void) {
    i64 *sizes = received(24), *table = received(8 * sizes[0]), *kinds = received(8 * sizes[0]);
    char *memory = received(sizes[1]);
    for (i64 i = 0; i < sizes[0]; i++)
        if (kinds[i]) table[i] = kinds[i] == 1 ? (i64)kernels[table[i]] : (i64)(memory + table[i]);
    struct frame frame = {.threads = 1};
    int has_ended = dg_run((void **)table + sizes[2], &frame);
    for (i64 done = 0; done < sizes[1];) done += write(1, memory + done, sizes[1] - done);
    return !has_ended;
}
"""


class Emulated(Workspace):
    def __init__(self, tape, steady, folder):
        with (
            mock.patch.object(compiler.Compiler, "vector_bytes", 16),
            mock.patch.object(linalg, "torch_function", lambda name: None),
        ):
            super().__init__(code := Executable(tape, steady))
        names = [f"dg_kernel_{i}" for i in range(code.source.count("DG_KERNEL(dg_kernel_"))]
        self.kernels = {address(code.library[name]): i for i, name in enumerate(names)}
        self.program = folder / "kernels"
        flags = [flag for flag in compiler.FLAGS if flag != "-shared"]
        subprocess.run(
            [CROSS_COMPILER, *flags, "-static", "-o", self.program, "-x", "c", "-", "-lm"],
            input=code.source + MAIN.replace("KERNELS", ", ".join(names)),
            text=True,
            check=True,
        )

    def __call__(self, tensors):
        self.bind(tensors)
        code = self.executable
        for part in (*code.prologue, *code.parts):
            self.emulate(part, tensors) if isinstance(part, int) else self._aten_call(part)()
        return self.outputs

    def emulate(self, start, tensors):
        if not self._table[start]:
            return
        blocks = [self._arena, *tensors, *self.executable.constants.values()]
        table, kinds, image = self._table.copy(), np.full(len(self._table), PLAIN), bytearray()
        offsets = []
        for block in blocks:
            image += bytes(ALIGNMENT + (block.data_ptr() - len(image)) % ALIGNMENT)
            offsets.append(len(image))
            image += ctypes.string_at(block.data_ptr(), block.nbytes)
            within = self._table - block.data_ptr()
            inside = (within >= 0) & (within < block.nbytes)
            table[inside], kinds[inside] = within[inside] + offsets[-1], MEMORY
        for i in np.flatnonzero(np.isin(self._table, list(self.kernels))):
            table[i], kinds[i] = self.kernels[table[i]], KERNEL
        image += bytes(ALIGNMENT)
        sent = np.concatenate([[len(table), len(image), start], table, kinds]).tobytes() + image
        back = subprocess.run([QEMU, self.program], input=sent, capture_output=True, check=True)
        for block, offset in zip(blocks, offsets, strict=True):
            ctypes.memmove(block.data_ptr(), back.stdout[offset:][: block.nbytes], block.nbytes)
