"""Native code comes only from folders that no other user can change."""

import ctypes
import grp
import os
import pwd
import stat
import struct
import subprocess
import sys
import warnings

import pytest

from torch_npu_inductor import toolchain
from torch_npu_inductor.cli.health.doctor import _caches as doctors_finding
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native import library_cache, private_folders
from torch_npu_inductor.native.builder import CompileError, Recipe, build, host_compiler
from torch_npu_inductor.toolchain.deployment import KernelArtifact

STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def recipe(text="int value = 7;"):
    command = [host_compiler(), "-MD", "-nostdlib", "-shared", "v.cpp", "-o", "kernel.so"]
    return Recipe("v", "kernel.so", [[command]], {"v.cpp": text})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Folders that stand in for it are under tmp_path/tmp."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    (tmp_path / "above").mkdir(0o755)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "above"))
    return tmp_path / "above/npu_kernels"


@pytest.fixture
def any_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def built(cache):
    """The library, and whether it had to be compiled."""
    compiled = []
    library = build(recipe(), cache, lambda: compiled.append(True))
    assert ctypes.c_int.in_dll(ctypes.CDLL(library), "value").value == 7
    return library, bool(compiled)


def give_to_a_team(path):
    os.chown(path, -1, STRANGER)
    path.chmod(0o2775)


def let_a_stranger_write(path):
    owner, named, group, mask, other = 1, 2, 4, 16, 32
    rights = {owner: 7, named: 7, group: 5, mask: 7, other: 5}
    entries = b"".join(struct.pack("<HHI", *each, STRANGER) for each in rights.items())
    try:
        os.setxattr(path, "system.posix_acl_access", struct.pack("<I", 2) + entries)
    except OSError:
        pytest.skip("the file system has no access lists")


OPENINGS = [
    pytest.param(lambda cache: cache.chmod(0o777), id="open"),
    pytest.param(lambda cache: cache.chmod(0o1777), id="sticky"),
    pytest.param(lambda cache: cache.parent.chmod(0o757), id="in an open folder"),
    pytest.param(let_a_stranger_write, id="with an access list"),
    pytest.param(give_to_a_team, id="a team's", marks=as_root),
    pytest.param(lambda cache: os.chown(cache.parent, STRANGER, -1), id="theirs", marks=as_root),
]


@pytest.mark.parametrize("open_up", OPENINGS)
def test_a_cache_that_others_can_change_is_neither_read_nor_written(cache, tmp_path, open_up):
    key = built(cache)[0].parent.name
    open_up(cache)
    before = set(cache.rglob("*"))
    with pytest.warns(UserWarning, match="No native code is loaded from .*chmod go-w") as caught:
        assert toolchain.kept_binary(key) is None
        library, compiled = built(cache)
        assert built(cache) == (library, False)
        with pytest.raises(CompileError) as failure:
            build(recipe("oops;"), cache)
    assert compiled and len(caught) == 1 and set(cache.rglob("*")) == before
    assert toolchain.kept_binary(key) == library
    assert library.is_relative_to(tmp_path / "tmp")
    assert failure.value.folder.is_relative_to(tmp_path / "tmp")
    assert doctors_finding().status == "warning"


def test_a_link_leads_only_to_a_private_cache(cache, tmp_path):
    (tmp_path / "link").symlink_to("above")
    linked = tmp_path / "link" / cache.name
    assert built(linked)[0].is_relative_to(linked)
    cache.parent.chmod(0o777)
    with pytest.warns(UserWarning, match="every user can write to .*above"):
        assert not built(linked)[0].is_relative_to(linked)


@pytest.mark.parametrize("part", ["*/kernel.so", "*/command.sh", "*/", "*.headers"])
def test_an_entry_that_others_can_change_is_built_again(cache, part):
    """Any file beside a library counts, as the simulator's runtime is several libraries."""
    library, _ = built(cache)
    (path,) = cache.glob(part)
    path.chmod(0o777)
    assert built(cache) == (library, True)
    assert built(cache) == (library, False)


def test_a_cache_in_a_sticky_folder_is_used(cache):
    cache.parent.chmod(0o1777)
    assert built(cache)[0].is_relative_to(cache)


def test_a_group_may_write_only_if_it_is_the_owners_alone(cache, monkeypatch):
    cache.parent.chmod(0o775)
    gid = cache.parent.stat().st_gid
    monkeypatch.setattr(
        pwd, "getpwuid", lambda uid: pwd.struct_passwd(("li", "", uid, gid, *"   "))
    )
    monkeypatch.setattr(grp, "getgrgid", lambda _: grp.struct_group((name, "", gid, members)))
    name, members = "li", []
    private_folders.check(cache.parent)
    for name, members in ("li", ["wang"]), ("staff", []):  # noqa: B007
        with pytest.raises(private_folders.NotPrivate, match="its group"):
            private_folders.check(cache.parent)


@as_root
def test_what_root_built_serves_another_user(cache, monkeypatch):
    before = os.umask(0o022)
    try:
        library, _ = built(cache)
    finally:
        os.umask(before)
    needed = cache, library.parent, library, *cache.glob("*.headers")
    assert all(path.stat().st_mode & stat.S_IROTH for path in needed)
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    assert built(cache) == (library, False)


def test_all_that_is_made_is_private_under_any_umask(cache, any_umask):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        library, _ = built(cache / "two/deeper")
        KernelArtifact("0" * 32, library.read_bytes()).populate_cache()
        with pytest.raises(CompileError):
            build(recipe("oops;"), cache)
    assert toolchain.kept_binary("0" * 32).is_relative_to(cache)
    assert [path for path in (cache, *cache.rglob("*")) if path.stat().st_mode & 0o022] == []


def test_an_artifact_and_another_process_meet_in_the_same_private_folder(cache, tmp_path):
    content = built(cache)[0].read_bytes()
    cache.chmod(0o777)
    taken = next(private_folders.stand_ins(cache)).parent
    taken.mkdir()
    taken.chmod(0o777)
    with pytest.warns(UserWarning, match="No native code"):
        KernelArtifact("1" * 32, content).populate_cache()
    library = toolchain.kept_binary("1" * 32)
    assert not library.is_relative_to(cache) and not library.is_relative_to(taken)
    assert stat.S_IMODE(library.parents[2].stat().st_mode) == 0o700
    script = f"""
import pathlib
from torch_npu_inductor.native.library_cache import find
print(find("1" * 32, "kernel.so", pathlib.Path({str(cache)!r})))"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert found.stdout.strip() == str(library)


def test_with_no_private_folder_at_all_nothing_is_built(cache, monkeypatch):
    cache.parent.chmod(0o777)
    monkeypatch.setattr(private_folders, "stand_ins", lambda cache: [cache.with_name("other")])
    with pytest.warns(UserWarning), pytest.raises(SetupError, match="Set TMPDIR"):
        library_cache.in_private_folder(cache, print)
