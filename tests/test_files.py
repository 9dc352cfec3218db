"""A rewrite changes a file's content and nothing else."""

import contextlib
import errno
import os
import stat
import struct
import tempfile
from pathlib import Path

import pytest

from torch_npu_inductor.files import write_atomically

OWNER, MEMBER, GUEST, TEAM = 2001, 2002, 2003, 3001
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play several users")


def access(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_uid, status.st_gid, status.st_mode, attributes


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip(f"this file system has no {name}")


def acl_with_a_guest():
    """As `setfacl -m u:GUEST:r` leaves a file of mode 660."""
    entries = (1, 6, -1), (2, 4, GUEST), (4, 6, -1), (16, 6, -1), (32, 0, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.fixture
def teams_file():
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's own.
        path = Path(folder, "team.json")
        path.write_bytes(b"a long first version")
        for each, mode in (path, 0o660), (path.parent, 0o770):
            os.chown(each, OWNER, TEAM)
            each.chmod(mode)
        yield path


@contextlib.contextmanager
def as_a_member():
    groups, group = os.getgroups(), os.getegid()
    os.setgroups([TEAM])
    os.setegid(MEMBER)
    os.seteuid(MEMBER)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


@as_root
@pytest.mark.parametrize("writer", [contextlib.nullcontext, as_a_member])
def test_a_teams_file_keeps_its_owner_and_group(teams_file, writer):
    before = access(teams_file)
    with writer():
        write_atomically(teams_file, b"second")
    assert (teams_file.read_bytes(), access(teams_file)) == (b"second", before)
    assert list(teams_file.parent.iterdir()) == [teams_file]


@as_root
def test_a_members_rewrite_is_whole_at_every_step(teams_file, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(access(teams_file)[1:3]))
    monkeypatch.setattr(os, "replace", watched(os.replace, teams_file, contents := []))
    with as_a_member():
        write_atomically(teams_file, b"second")
    assert seen == [(TEAM, stat.S_IFREG | 0o660)] * 2
    assert contents == [b"a long first version", b"second"]


def watched(function, path, contents):
    def call(*arguments):
        contents.append(path.read_bytes())
        return function(*arguments)

    return call


@as_root
@pytest.mark.parametrize("file_mode, folder_mode", [(0o640, 0o770), (0o660, 0o1770)])
def test_a_file_that_a_member_may_not_replace_is_left_alone(teams_file, file_mode, folder_mode):
    teams_file.chmod(file_mode)
    teams_file.parent.chmod(folder_mode)
    with as_a_member(), pytest.raises(PermissionError):
        write_atomically(teams_file, b"second")
    assert teams_file.read_bytes() == b"a long first version"
    assert list(teams_file.parent.iterdir()) == [teams_file]


@pytest.mark.parametrize(
    "on_folder, name, value",
    [
        (False, "user.origin", b"nightly"),
        (False, "system.posix_acl_access", acl_with_a_guest()),
        (True, "system.posix_acl_default", acl_with_a_guest()),
    ],
    ids=["attribute", "its own ACL", "no ACL, though the folder gives one"],
)
def test_attributes_stay_as_they_are(tmp_path, on_folder, name, value):
    path = tmp_path / "file"
    path.write_bytes(b"first")
    path.chmod(0o640)
    set_attribute(tmp_path if on_folder else path, name, value)
    before = access(path)
    write_atomically(path, b"second")
    assert (path.read_bytes(), access(path)) == (b"second", before)


def test_a_pipe_is_written_to_by_any_name(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "link").symlink_to(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"one ")
        write_atomically(tmp_path / "link", b"two")
        assert reader.read() == b"one two"
    assert pipe.is_fifo()

    reading, writing = os.pipe()  # As a shell's >(command) names it.
    with os.fdopen(reading, "rb") as reader:
        with os.fdopen(writing, "wb"):
            write_atomically(Path(f"/dev/fd/{writing}"), b"three")
        assert reader.read() == b"three"
