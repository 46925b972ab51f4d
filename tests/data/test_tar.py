import io
import random
import tarfile

import pytest

from tests.helpers import get_captions_by_color, make_solid_png, write_files
from ufc_jax import UserError, read_dataset
from ufc_jax.data.tar import read_members, resolve_links

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
FILE_TYPES = [tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE]
LINK_TYPES = [tarfile.LNKTYPE, tarfile.SYMTYPE]


def make_tar(members, tar_format=tarfile.PAX_FORMAT):
    """`members` are (name, type flag, content or link target)."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, type_flag, content in members:
            info = tarfile.TarInfo(name)
            info.type = type_flag
            if type_flag in LINK_TYPES:
                info.linkname, content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def make_random_tar(rng):
    tar_format, members, names = rng.choice(FORMATS), [], []
    stems = ["a", "é 熊", "x\n12 path=y"] + ["n" * 150] * (tar_format != tarfile.USTAR_FORMAT)
    for index in range(rng.randint(1, 8)):
        name = f"{rng.choice(['', 'd/', 'd' * 60 + '/'])}{rng.choice(stems)}{index}.bin"
        type_flag = rng.choice([*FILE_TYPES, tarfile.DIRTYPE, *LINK_TYPES * bool(names)])
        if type_flag in LINK_TYPES:
            parent = "../" * name.count("/") * (type_flag == tarfile.SYMTYPE)
            content = parent + rng.choice(names)
        else:
            size = rng.choice([0, 1, 511, 512, 700]) * (type_flag != tarfile.DIRTYPE)
            content = rng.randbytes(size)
        members.append((name, type_flag, content))
        names += [name] * (type_flag != tarfile.DIRTYPE)
    return make_tar(members, tar_format)


def read_contents(archive):
    members = resolve_links([*read_members(io.BytesIO(archive))])
    return {x.path: archive[x.start : x.start + x.size] for x in members}


def read_with_tarfile(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as reader:
        return {x.name: reader.extractfile(x).read() for x in reader.getmembers() if not x.isdir()}


@pytest.mark.timeout(120)
def test_members_equal_those_of_tarfile(memory_cap):
    for seed in range(200):
        archive = make_random_tar(random.Random(seed))
        assert read_contents(archive) == read_with_tarfile(archive), seed


@pytest.mark.timeout(120)
def test_damaged_archive_raises_or_keeps_every_member(memory_cap):
    error_count = 0
    for seed in range(300):
        original = make_random_tar(rng := random.Random(seed))
        archive, index = bytearray(original), rng.randrange(len(original.rstrip(b"\0")))
        archive[index] ^= 1 << rng.randrange(8)
        try:
            actual = read_contents(bytes(archive[:index] if seed % 2 else archive))
        except ValueError:
            error_count += 1
        else:
            assert len(actual) == len(read_with_tarfile(original)), seed
    assert error_count > 200


@pytest.mark.parametrize("size", [-512, 2**40, 2**70])
@pytest.mark.parametrize("type_flag", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_impossible_size_is_a_user_error(tmp_path, monkeypatch, size, type_flag):
    monkeypatch.setattr("ufc_jax.data.file_store.call_with_retry.sleep", lambda _: None)
    info = tarfile.TarInfo("a.txt")
    info.size, info.type = size, type_flag
    with pytest.raises(UserError, match="not a complete"):
        read_dataset(write_files(tmp_path, {"a.tar": info.tobuf(tarfile.GNU_FORMAT) + bytes(1024)}))


def test_nul_type_flags_and_links_are_read_and_dangling_links_are_reported(tmp_path):
    members = [
        ("a.png", tarfile.REGTYPE, make_solid_png("red")),
        ("a.txt", tarfile.REGTYPE, b"a mug"),
        ("b.png", tarfile.AREGTYPE, make_solid_png("blue")),
        ("b.txt", tarfile.LNKTYPE, "a.txt"),
        ("c.png", tarfile.SYMTYPE, "/elsewhere/c.png"),
    ]
    dataset = read_dataset(write_files(tmp_path, {"a.tar": make_tar(members)}))
    assert get_captions_by_color(dataset) == {"red": ("a mug",), "blue": ("a mug",)}
    assert dataset.skipped == ["a.tar/c.png links to /elsewhere/c.png, outside the shard."]
    assert get_captions_by_color(read_dataset(tmp_path, reader_version=1)) == {"red": ("a mug",)}
