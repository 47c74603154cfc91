"""What `pack` and `unpack` write, and what they leave alone."""

import errno
import os
import shutil
import tracemalloc

import pytest

from pipeline.contract.documents import MAX_BYTES
from pipeline.errors import BundleError, InputError
from pipeline.pack import folders
from pipeline.pack.read import check_pack
from pipeline.pack.write import pack, unpack
from tests.handmade import component, write_bundle
from tests.support import snapshot


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


@pytest.fixture
def packed(bundle, tmp_path):
    return pack(bundle, tmp_path / "a.espack").path


def test_the_bytes_depend_on_no_place_time_mode_or_junk_file(bundle, packed, tmp_path):
    moved = shutil.copytree(bundle, tmp_path / "ailleurs é")
    os.utime(moved / "head.engine", (1, 1))
    (moved / "head.engine").chmod(0o400)
    (moved / ".DS_Store").write_text("junk")
    assert pack(moved, tmp_path / "new/b").path.read_bytes() == packed.read_bytes()
    assert pack(packed, tmp_path / "c").path.read_bytes() == packed.read_bytes()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / "head.engine").write_bytes(bytes(300)), "head.engine is altered"),
        (lambda folder: (folder / "head.engine").unlink(), "head.engine is missing"),
        (lambda folder: (folder / "stray.engine").touch(), "stray.engine is not listed"),
        (lambda folder: (folder / "more").mkdir(), "more is not listed"),
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
    ],
)
def test_a_damaged_bundle_is_not_packed_and_the_older_pack_stands(bundle, packed, tmp_path, harm, cause):
    harm(bundle)
    before = snapshot(tmp_path)
    with pytest.raises(BundleError, match=cause):
        pack(bundle, packed)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("destination", ["notes.txt", "notes.txt/a", "bundle/a.espack", "bundle/head.engine", "."])
def test_pack_overwrites_nothing_but_a_pack(bundle, tmp_path, destination):
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError):
        pack(bundle, tmp_path / destination)
    assert snapshot(tmp_path) == before


def test_a_new_release_replaces_the_older_pack_and_the_older_bundle(bundle, packed, tmp_path):
    newer = write_bundle(tmp_path / "newer", [component("tail")])
    unpack(pack(newer, packed).path, bundle)
    assert snapshot(bundle) == snapshot(newer)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.espack", "bundle", "newer"]


@pytest.mark.parametrize("mine", ["out/notes.txt", "out/manifest.json", "out/head.engine", "bundle/notes.txt", "out"])
def test_unpack_never_removes_a_users_file(packed, tmp_path, mine):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text("{}")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=os.path.split(mine)[1]):
        unpack(packed, tmp_path / mine.split("/")[0])
    assert snapshot(tmp_path) == before


def test_unpack_fills_an_empty_working_folder_without_replacing_it(bundle, packed, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    unpack(packed, type(packed)("."))
    assert snapshot(".") == snapshot(bundle)


def test_a_damaged_pack_leaves_the_older_bundle(bundle, packed, tmp_path):
    with packed.open("r+b") as file:
        file.seek(8192)
        file.write(b"harm")
    before = snapshot(tmp_path)
    with pytest.raises(BundleError, match=r"head\.engine is altered"):
        unpack(packed, bundle)
    assert snapshot(tmp_path) == before


def test_a_full_disk_leaves_nothing_half_written(bundle, packed, tmp_path, monkeypatch):
    def full(span, file):
        file.write(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(tmp_path)
    monkeypatch.setattr(folders, "copy_span", full)
    for action, source, destination in ((pack, bundle, packed), (unpack, packed, bundle)):
        with pytest.raises(OSError, match=destination.name):
            action(source, destination)
    assert snapshot(tmp_path) == before


def test_a_write_that_fails_in_an_early_flush_is_not_lost(bundle, tmp_path, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fails_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(folders, "FLUSH_EVERY", 100)
    monkeypatch.setattr(os, "fsync", fails_once)
    monkeypatch.setattr(folders.atomic, "sync", lambda _: None)
    with pytest.raises(OSError, match="Input/output"):
        pack(bundle, tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_memory_does_not_grow_with_the_engine(tmp_path):
    bundle = write_bundle(tmp_path / "bundle", files={"head.engine": bytes(48 << 20)})
    tracemalloc.start()
    try:
        check_pack(pack(bundle, tmp_path / "a").path)
        unpack(tmp_path / "a", tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES + (4 << 20)  # Reading a document reserves its limit.
    finally:
        tracemalloc.stop()
