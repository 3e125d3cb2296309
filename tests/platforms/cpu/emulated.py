"""Kernels built for Arm, run under qemu-user. Each call's tensors are copied there and back."""

import subprocess

import torch

from hotshoe_cpu._kernels import CALL_WORDS, to_word

SYSROOT = "/usr/aarch64-linux-gnu"
SHARED_BYTES = 64 << 20


class EmulatedLibrary:
    def __init__(self, folder, isa, processor, shared_file):
        self.shared = torch.from_file(str(shared_file), shared=True, size=SHARED_BYTES, dtype=torch.uint8)
        command = [
            "qemu-aarch64",
            "-L",
            SYSROOT,
            "-cpu",
            processor,
            folder / "host",
            folder / f"kernels_{isa}.so",
            shared_file,
        ]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.base, self.panel_columns, self.storages, *self.supports = map(int, self.process.stdout.readline().split())

    def close(self):
        self.process.communicate()


class EmulatedKernels:
    def __init__(self, library, threads):
        self.library, self.threads, self.panel_columns = library, threads, library.panel_columns
        self.weights = []
        """Tables of matrices point into these."""

    def has_arithmetic(self, storage):
        return self.library.storages >> storage & 1

    def call(self, kernel, *arguments):
        library, tensors = self.library, [each for each in arguments if isinstance(each, torch.Tensor)]
        tables = [each for each in tensors if each.dtype == torch.int64]
        storages = [each.untyped_storage() for each in tensors + self.weights * bool(tables)]
        copies, end = {}, 256
        for address, storage in {each.data_ptr(): each for each in storages}.items():
            original = torch.empty(0, dtype=torch.uint8).set_(storage)
            copies[address] = (original, library.shared[end : end + len(original)].copy_(original))
            end += len(original) + -len(original) % 64

        def moved(address):
            for start, (original, copy) in copies.items():
                if start <= address < start + len(original):
                    return library.base + copy.storage_offset() + address - start
            return address

        for table in tables:
            original, copy = copies[table.untyped_storage().data_ptr()]
            copy.view(torch.int64).copy_(torch.tensor([moved(word) for word in original.view(torch.int64).tolist()]))
        words = [
            moved(each.data_ptr()) if isinstance(each, torch.Tensor) else to_word(each) for each in (kernel, *arguments)
        ]
        library.shared[: 8 * CALL_WORDS].view(torch.int64).copy_(torch.tensor(words + [0] * (CALL_WORDS - len(words))))
        print(self.threads, file=library.process.stdin, flush=True)
        if (message := library.process.stdout.readline()) != "\n":
            raise RuntimeError(f"a CPU kernel failed: {message or 'the emulator has died'}")
        for address, (original, copy) in copies.items():
            if address not in {table.untyped_storage().data_ptr() for table in tables}:
                original.copy_(copy)
