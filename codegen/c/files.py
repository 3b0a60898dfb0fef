"""The C interface's routines for the sealed files of `runtime/artifact/container.py`."""

from __future__ import annotations

import enum
import errno
import stat

from gradkiln.codegen.c.routine import Library, Routine, Word
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.runtime.artifact.container import CHECKSUM, seed_of

# Linux has these values on both architectures.
READ, WRITE, PRIVATE, ANONYMOUS, _POPULATE, _CLOSE_ON_EXEC, _SEEK_END = 1, 2, 2, 0x20, 0x8000, 0o2000000, 2
_PATH_MAX, _AT_FDCWD, _FILE_TYPE = 4096, -100, 0o170000
# Unlike that of stat, the structure of statx is the same everywhere.
_STATX_BYTES, _MODE_OFFSET, _TYPE_AND_MODE = 256, 28, 3
_P1, _P2, _P3, _P4, _P5 = (
    0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
)  # fmt: skip


class Status(enum.IntEnum):
    """What a function of the interface returns."""

    OK, ARGUMENT, FILE, FORMAT, PROCESSOR, MEMORY, FAILED = range(7)


def _rotated(x: Vec, bits: int) -> Vec:
    return x.intrinsic("fshl", x, bits)


def _round(total: Word, word: Vec) -> Vec:
    return _rotated(word * _P2 + total, 31) * _P1


def _write_checksum(library: Library) -> None:
    """Write the 16 hexadecimal digits of the XXH64 of some bytes, and a zero."""
    r = Routine(library, "own.checksum", "vpllp")
    fn, (data, size, seed, digits) = r.fn, r.args
    total = fn.variable(seed + _P5)
    with fn.when(size >= 32):
        lanes = [fn.variable(seed + start) for start in (_P1 + _P2, _P2, 0, -_P1)]
        with fn.loop(0, size & -32, 32) as at:
            for number, lane in enumerate(lanes):
                lane.set(_round(lane.get(), r.load(data + at, number)))
        joined = sum((_rotated(lane.get(), bits) for lane, bits in zip(lanes, (1, 7, 12, 18), strict=True)), r.word(0))
        for lane in lanes:
            joined = (joined ^ _round(0, lane.get())) * _P1 + _P4
        total.set(joined)
    total.set(total.get() + size)
    with fn.loop(size & -32, size & -8, 8) as at:
        total.set(_rotated(total.get() ^ _round(0, r.load(data + at)), 27) * _P1 + _P4)
    with fn.loop(size & -8, size & -4, 4) as at:
        total.set(_rotated(total.get() ^ r.load(data + at, bits=32) * _P1, 23) * _P2 + _P3)
    with fn.loop(size & -4, size) as at:
        total.set(_rotated(total.get() ^ r.load(data + at, bits=8) * _P5, 11) * _P1)
    mixed = total.get()
    for shift, factor in ((33, _P2), (29, _P3), (32, 1)):
        mixed = (mixed ^ mixed.binary("lshr", shift)) * factor
    r.call("snprintf", digits, 17, library.text("%016llx"), mixed)
    r.finish()


def write_mapping(library: Library, name: str, header: bytes, size: int, any_data: bool) -> None:
    """Write a routine that maps a file of this header and size for reading, and returns its address or minus a status.

    With `any_data` the header may have another checksum, as long as that is right.
    """
    if "own.checksum" not in library.signatures:
        _write_checksum(library)
    r = Routine(library, name, "lp")
    digits, expected = r.local(24), r.word(library.text(header))
    r.leave_if(r.args[0].eq(0), -Status.ARGUMENT)
    file = r.call("open", r.args[0], _CLOSE_ON_EXEC)
    r.leave_if(file < 0, -Status.FILE)
    fits, memory = r.call("lseek", file, 0, _SEEK_END).eq(size), r.fn.variable(r.word(0))
    with r.fn.when(fits):
        memory.set(r.call("mmap", 0, size, READ, PRIVATE | _POPULATE, file, 0))
    r.call("close", file)
    r.leave_if(~fits, -Status.FORMAT)
    r.leave_if((mapped := memory.get()).eq(-1), -Status.FILE)
    r.call("own.checksum", mapped + len(header), size - len(header), seed_of(header), digits)
    differs = r.call("memcmp", mapped + CHECKSUM.start, digits, 16)
    for start, stop in [(0, CHECKSUM.start), (CHECKSUM.stop, len(header))] if any_data else [(0, len(header))]:
        differs |= r.call("memcmp", mapped + start, expected + start, stop - start)
    r.leave_if(differs.eq(0), mapped)
    r.call("munmap", mapped, size)
    r.finish(-Status.FORMAT)


def write_saving(library: Library, name: str, header: bytes, size: int) -> None:
    """Write a routine of a path and data, which atomically writes a file of this header and size."""
    r = Routine(library, name, "ipp")
    (given, data), digits, text = r.args, r.local(24), r.word(library.text(header))
    draft, real, status = r.local(_PATH_MAX), r.local(_PATH_MAX), r.local(_STATX_BYTES)

    def fail_if(condition: Vec, code: int) -> None:
        with r.fn.when(condition):
            r.store(r.call("__errno_location"), 0, code, "i")
        r.leave_if(condition, Status.FILE)

    r.leave_if(given.eq(0), Status.ARGUMENT)
    path = r.call("realpath", given, real).eq(0).select(given, real)
    exists = r.call("statx", _AT_FDCWD, path, 0, _TYPE_AND_MODE, status).eq(0)
    mode = exists.select(r.load(status + _MODE_OFFSET, bits=16), stat.S_IFREG)
    fail_if(~(mode & _FILE_TYPE).eq(stat.S_IFREG), errno.EINVAL)
    # The address tells this process's instances apart.
    length = r.call("snprintf", draft, _PATH_MAX, library.text("%s.%llx-%llx.tmp"), path, r.call("getpid"), data)
    fail_if(length >= _PATH_MAX, errno.ENAMETOOLONG)
    file = r.call("fopen", draft, library.text("wbxe"))
    r.leave_if(file.eq(0), Status.FILE)
    with r.fn.when(exists):
        r.call("fchmod", r.call("fileno", file), mode & ~_FILE_TYPE)
    r.call("own.checksum", data, size - len(header), seed_of(header), digits)
    rest, missing = len(header) - CHECKSUM.stop, r.word(size)
    for start, count in (
        (text, CHECKSUM.start),
        (digits, 16),
        (text + CHECKSUM.stop, rest),
        (data, size - len(header)),
    ):
        missing -= r.call("fwrite", start, 1, count, file)
    failed = missing | r.call("fflush", file) | r.call("fsync", r.call("fileno", file)) | r.call("fclose", file)
    with r.fn.when(failed.eq(0)):
        r.leave_if(r.call("rename", draft, path).eq(0), Status.OK)
    r.call("unlink", draft)
    r.finish(Status.FILE)
