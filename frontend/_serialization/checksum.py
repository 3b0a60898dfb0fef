"""The checksum in a checkpoint's metadata, which docs/saving.md defines.

It covers the contents and not their layout, so it still holds after another program has added metadata of its own.
"""

from __future__ import annotations

import json
from typing import IO, Any

from gradkiln._serialization.memory import FormatError
from gradkiln._serialization.structure import STRUCTURE_KEY, VERSION_KEY

_KEY = "gradkiln.xxh3"
BLANK_CHECKSUM = {_KEY: "0" * 16}
_CHUNK_BYTES = 1 << 20


def _header(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(int.from_bytes(file.read(8), "little"))


def _checksum(file: IO[bytes]) -> str:
    import xxhash

    entries: dict[str, Any] = json.loads(_header(file))
    metadata = entries.pop("__metadata__")
    data_start = file.tell()
    digest = xxhash.xxh3_64()
    for key in (VERSION_KEY, STRUCTURE_KEY):
        digest.update(f"{metadata.get(key, '')}\0".encode())
    for name, entry in sorted(entries.items()):
        digest.update(f"{name}\0{entry['dtype']}\0{','.join(map(str, entry['shape']))}\0".encode())
        start, end = entry["data_offsets"]
        file.seek(data_start + start)
        for offset in range(start, end, _CHUNK_BYTES):
            digest.update(file.read(min(_CHUNK_BYTES, end - offset)))
    return digest.hexdigest()


def fill_in_checksum(file: IO[bytes]) -> None:
    """Replace a file's blank checksum. It is made from the file, since another thread may be changing the tensors."""
    digits = _checksum(file)
    label = f'"{_KEY}":"'.encode()
    file.seek(8 + _header(file).index(label) + len(label))
    file.write(digits.encode())


def verify_checksum(file: IO[bytes], metadata: dict[str, str]) -> None:
    """Raise `FormatError` if a file with this metadata has a checksum that does not fit it."""
    if _KEY in metadata and metadata[_KEY] != _checksum(file):
        raise FormatError(
            f"it was damaged or altered after it was saved: its checksum is wrong; if you changed it on purpose, "
            f"remove {_KEY!r} from its metadata"
        )
