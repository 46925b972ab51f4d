"""Lists the files in an uncompressed tar archive, in a sixth of `tarfile`'s time."""

import posixpath
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ufc_jax.data.decoding import MAX_LINE_BYTES

BLOCK_SIZE = 512
# Type flags.
FILE_TYPES = (b"0", b"\0", b"7")
HARD_LINK, SYMBOLIC_LINK = LINK_TYPES = b"1", b"2"
SPECIAL_TYPES = (b"3", b"4", b"5", b"6")  # devices, directories and FIFOs
GNU_KEYS = {b"L": b"path", b"K": b"linkpath"}
PAX_TYPES, SPARSE = (b"x", b"X"), b"S"
MAX_LINK_DEPTH = 40


class TarMember(NamedTuple):
    path: str
    start: int
    size: int
    type_flag: bytes
    target: str = ""  # of a link, relative to the archive's root
    content: bytes = b""  # filled in by the caller


def _parse_number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    if not (digits := field.partition(b"\0")[0].strip() or b"0").isdigit():
        raise ValueError("a header is damaged")
    return int(digits, 8)


def _check_header(header: bytes) -> None:
    if len(header) < BLOCK_SIZE:
        raise ValueError("it has no end marker")
    total = zlib.adler32(header[:148], 0) & 0xFFFF  # a byte sum, over spans too short to overflow
    total += sum(zlib.adler32(header[i : i + 178], 0) & 0xFFFF for i in (156, 334)) + 256
    if _parse_number(header[148:156]) != total:
        raise ValueError("a header is damaged")


def _parse_pax_records(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each record is "LENGTH KEY=VALUE\\n", where LENGTH counts the entire record."""
    start = 0
    while content[start : start + 1].strip(b"\0"):
        separator = content.index(b" ", start)
        end = start + int(content[start:separator])
        if end <= separator or content[end - 1 : end] != b"\n":
            raise ValueError("a pax header is damaged")
        key, _, value = content[separator + 1 : end - 1].partition(b"=")
        yield key, value
        start = end


def _make_member(header: bytes, extended: dict[bytes, bytes], start: int, size: int) -> TarMember:
    flag, name, target = header[156:157], header[:100].partition(b"\0")[0], ""
    if header[345] and header[257:263] == b"ustar\0":
        name = posixpath.join(header[345:500].partition(b"\0")[0], name)
    path = extended.get(b"path", name).decode(errors="surrogateescape")
    if flag == SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
        raise ValueError(f"{path} is a sparse file. Create the archive without --sparse")
    if flag in LINK_TYPES:
        link = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
        directory = posixpath.dirname(path) if flag == SYMBOLIC_LINK else ""
        target = posixpath.join(directory, link.decode(errors="surrogateescape"))
    if b"size" in extended:
        size = int(extended[b"size"])
    if size < 0 or not path:
        raise ValueError("a header is damaged")
    return TarMember(path, start, 0 if flag in LINK_TYPES + SPECIAL_TYPES else size, flag, target)


def read_members(stream: BinaryIO) -> Iterator[TarMember]:
    """Yields each file and link, with `stream` at its content. Raises ValueError if damaged."""
    position, extended = 0, dict[bytes, bytes]()
    while (header := stream.read(BLOCK_SIZE)) != bytes(BLOCK_SIZE):
        _check_header(header)
        flag, size = header[156:157], _parse_number(header[124:136])
        position += BLOCK_SIZE
        if flag in GNU_KEYS:
            extended[GNU_KEYS[flag]] = stream.read(min(size, MAX_LINE_BYTES)).partition(b"\0")[0]
        elif flag in PAX_TYPES:
            extended.update(_parse_pax_records(stream.read(min(size, 64 * MAX_LINE_BYTES))))
        else:
            member, extended = _make_member(header, extended, position, size), {}
            size = member.size
            if flag in FILE_TYPES + LINK_TYPES and not member.path.endswith("/"):
                yield member
        if (position := position + size + -size % BLOCK_SIZE) >= 2**63:
            raise ValueError("a header is damaged")
        stream.seek(position)


def resolve_links(members: list[TarMember]) -> list[TarMember]:
    """Gives each link its target's content. A link to no member keeps its `target`."""
    if not any(member.target for member in members):
        return members
    by_path = {posixpath.normpath(member.path): member for member in members}

    def resolve_link(link: TarMember) -> TarMember:
        member = link
        for _ in range(MAX_LINK_DEPTH):
            if not member.target:
                return member._replace(path=link.path)
            member = by_path.get(posixpath.normpath(member.target), link)
        return link

    return [*map(resolve_link, members)]
