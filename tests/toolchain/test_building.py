"""The kernel cache and the headers, with the host compiler."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from torch._inductor import config

import catlass_templates
from catlass_templates import KernelSource, MatmulConfig, Problem, chip_named
from torch_npu_inductor import toolchain
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.toolchain import building

A2, ASCEND_950 = chip_named("Ascend910B1"), chip_named("Ascend950PR_9599")
CATLASS_VARIABLE = "TORCHINDUCTOR_NPU_CATLASS_DIR"
TRIVIAL = KernelSource("trivial", "int trivial;")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(sources, chip=A2):
    started = []
    toolchain.build_all(sources, chip, lambda: started.append(True))
    return len(started)


@pytest.mark.simulator
def test_sources_that_differ_in_name_and_parameters_compile_once(cache):
    variants = [dataclasses.replace(TRIVIAL, name=f"v{i}", parameters=(i,)) for i in range(6)]
    assert compiles(variants) == 1
    assert compiles(variants, chip_named("Ascend910B4")) == 0
    assert compiles(variants, ASCEND_950) == 1
    assert toolchain.build(TRIVIAL, A2).is_relative_to(cache)


def test_an_edited_header_is_compiled_again(cache, tmp_path):
    (tmp_path / "mine").mkdir()
    source = KernelSource("mine", '#include "mine.h"', include_dirs=(tmp_path / "mine",))
    for text, expected in (("int one;", 1), ("int one;", 0), ("int two;", 1)):
        (tmp_path / "mine/mine.h").write_text(text)
        assert compiles([source]) == expected
    shutil.rmtree(tmp_path / "mine")
    with pytest.raises(SetupError, match="which is not there"):
        toolchain.build(source, A2)


def test_a_compile_error_keeps_the_source_and_spares_the_others(cache):
    with pytest.raises(CompileError, match=r"broken did not compile.*oops") as failure:
        toolchain.build_all([KernelSource("broken", "oops;"), TRIVIAL], A2)
    assert "oops;" in (failure.value.folder / "kernel.cpp").read_text()
    assert toolchain.compiler() in (failure.value.folder / "command.sh").read_text()
    assert compiles([TRIVIAL]) == 0


def test_a_named_checkout_replaces_the_packages_headers(cache, tmp_path, monkeypatch):
    packaged = toolchain.identity()
    shutil.copytree(toolchain.catlass_include(), tmp_path / "checkout/include")
    (tmp_path / "checkout/include/catlass/catlass.hpp").write_text("#error from the checkout")
    monkeypatch.setenv(CATLASS_VARIABLE, str(tmp_path / "checkout"))
    assert toolchain.catlass_include() == tmp_path / "checkout/include"
    assert toolchain.identity() != packaged
    with pytest.raises(CompileError, match="from the checkout"):
        toolchain.build(MatmulConfig(16, 16, 16, 16).source(Problem.dense(1, 1, 1), A2), A2)


@pytest.mark.simulator
@pytest.mark.parametrize(
    "variable, fix", [(CATLASS_VARIABLE, "top of a CATLASS checkout"), ("CXX", "apt install g")]
)
def test_what_is_missing_comes_with_its_fix(variable, fix, monkeypatch):
    assert toolchain.identity().startswith("simulator")
    monkeypatch.setenv(variable, os.devnull + "-missing")
    with pytest.raises(SetupError, match=fix):
        toolchain.identity()


def template_in(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "mine.h").write_text('#define BODY "body.inl"\n#include BODY\n')
    (folder / "body.inl").write_text(body)
    return KernelSource("mine", '#include "mine.h"', include_dirs=(folder,))


def test_the_key_holds_what_was_read_and_no_path(cache, tmp_path, monkeypatch):
    key = toolchain.binary_key(template_in(tmp_path / "here", "int one;"), A2)
    (tmp_path / "here/unread.h").write_text("int two;")
    assert compiles([template_in(tmp_path / "here", "int one;")]) == 0
    assert toolchain.binary_key(template_in(tmp_path / "here", "int two;"), A2) != key
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "another host"))
    assert toolchain.binary_key(template_in(tmp_path / "the #2 $ place", "int one;"), A2) == key


def test_a_header_that_hides_another_is_noticed(cache, tmp_path):
    source = template_in(tmp_path / "mine", "#include <kernels/scalars.h>")
    source = dataclasses.replace(source, text=f'#include "kernels/matmul.h"\n{source.text}')
    assert compiles([source]) == 1
    (tmp_path / "mine/kernels").mkdir()
    (tmp_path / "mine/kernels/scalars.h").write_text("#error hidden")
    with pytest.raises(CompileError, match="hidden"):
        toolchain.build(source, A2)


def test_a_refused_source_is_tried_again_once_its_header_is_mended(cache, tmp_path):
    with pytest.raises(CompileError, match="oops"):
        toolchain.build(template_in(tmp_path / "mine", "oops;"), A2)
    assert compiles([template_in(tmp_path / "mine", "int one;")]) == 1


def test_a_fingerprint_covers_whatever_a_template_includes(tmp_path, request):
    class Config(catlass_templates.KernelConfig):
        name = "mine"

        def why_not(self, problem, chip):
            return None

        def source(self, problem, chip):
            return source

    class Mine(catlass_templates.Template):
        name = "mine"

        def configs(self, problem, chip):
            return [Config()]

    catlass_templates.register(Mine())
    request.addfinalizer(lambda: catlass_templates.unregister("mine"))
    found = []
    for body in "int one;", "int two;", "int one;":
        source = template_in(tmp_path / "mine", body)
        found.append(catlass_templates.fingerprint())
    assert found[0] == found[2] != found[1]


def test_only_a_binary_that_is_asked_for_travels_and_it_needs_no_compiler(
    cache, tmp_path, monkeypatch
):
    torch.compiler.reset()
    torch.compiler._cache.CacheArtifactManager.clear()
    key, loser = (toolchain.binary_key(s, A2) for s in (TRIVIAL, KernelSource("loser", "int l;")))
    content = toolchain.kept_binary(key).read_bytes()
    saved, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "another host"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    torch.compiler.load_cache_artifacts(saved)
    library = toolchain.kept_binary(key)
    assert library.read_bytes() == content
    for other in loser, f"../npu_kernels/{key}", "", None:
        assert toolchain.kept_binary(other) is None
    library.write_bytes(content[:5000])
    assert toolchain.kept_binary(key) is None


def test_a_binary_is_found_though_the_cache_cannot_be_written(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cache.mkdir()
    (cache / "npu_kernels").touch()
    with pytest.warns(UserWarning, match="Cannot write"):
        key = toolchain.binary_key(KernelSource("unkept", "int unkept;"), A2)
    assert toolchain.kept_binary(key).is_file()


@pytest.fixture
def hanging(cache, tmp_path, monkeypatch):
    """A compiler whose child never ends. Gives the file that lists those children."""
    script, children = tmp_path / "cxx", tmp_path / "children"
    children.touch()
    script.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exit\nsleep 600 & echo $! >> {children}; wait\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return children


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(children):
    (child,) = children.read_text().split()
    try:
        return ") Z" in Path(f"/proc/{child}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_compiler_that_hangs_is_stopped_once_for_all_that_share_the_source(hanging):
    variants = [dataclasses.replace(TRIVIAL, name=f"v{i}") for i in range(4)]
    with (
        config.patch(precompilation_timeout_seconds=1),
        pytest.raises(CompileError, match=r"v0 .*after 1 s.*precompilation_timeout_seconds"),
    ):
        toolchain.build_all(variants, A2)
    eventually(lambda: have_ended(hanging))


def test_closing_ends_a_compile_and_a_wait_for_another_processs(hanging, cache):
    locked = KernelSource("locked", "int locked;")
    (cache / "npu_kernels").mkdir(parents=True)
    with filelock.FileLock(cache / f"npu_kernels/{building.recipes(locked, A2)[0].key}.lock"):
        for source in TRIVIAL, locked:
            builders = toolchain.Builders()
            build = builders.submit(lambda source=source: toolchain.build(source, A2))
            eventually(lambda build=build: build.running() and hanging.read_text())
            builders.close()
            assert type(build.exception()).__name__ == "CancelledError"
    eventually(lambda: have_ended(hanging))


@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_compiler_ends_with_its_process(hanging, cache, end):
    script = f"""
import pathlib
from torch_npu_inductor.native.builder import Recipe, build, host_compiler
build(Recipe("hangs", "x.so", [[[host_compiler()]]]), pathlib.Path({str(cache)!r}))"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        eventually(hanging.read_text)
        process.send_signal(end)
    eventually(lambda: have_ended(hanging))
