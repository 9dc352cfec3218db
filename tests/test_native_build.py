import ctypes
import dataclasses
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native.builder import CompileError, Recipe, build, host_compiler


def recipe(answer):
    command = [host_compiler(), "-shared", "-fPIC", "answer.cpp", "-o", "answer.so"]
    source = f'extern "C" int answer() {{ return {answer}; }}'
    return Recipe("answer", "answer.so", [[command]], {"answer.cpp": source})


def test_racing_builds_compile_once(tmp_path):
    compiled = []
    with ThreadPoolExecutor(4) as pool:
        paths = pool.map(
            lambda n: build(recipe(42), tmp_path, lambda: compiled.append(n)), range(4)
        )
    (library,) = set(paths)
    assert ctypes.CDLL(library).answer() == 42
    assert len(compiled) == 1


def test_the_key_covers_source_and_inputs():
    other_inputs = dataclasses.replace(recipe(1), inputs=["a newer compiler"])
    assert len({each.key for each in (recipe(1), recipe(1), recipe(2), other_inputs)}) == 3


def test_a_truncated_library_is_built_again(tmp_path):
    library = build(recipe(7), tmp_path)
    library.write_bytes(library.read_bytes()[:1000])
    assert ctypes.CDLL(build(recipe(7), tmp_path)).answer() == 7


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="Cannot write"):
        assert ctypes.CDLL(build(recipe(8), tmp_path / "file" / "cache")).answer() == 8


def test_a_compile_error_keeps_the_source_and_a_command_that_repeats_it(tmp_path):
    with pytest.raises(CompileError, match="undefined_name") as raised:
        build(recipe("undefined_name"), tmp_path)
    folder = pickle.loads(pickle.dumps(raised.value)).folder
    again = subprocess.run(["sh", "command.sh"], cwd=folder, capture_output=True, text=True)
    assert again.returncode != 0
    assert "undefined_name" in again.stderr


def test_a_missing_compiler_names_the_fix(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match=r"no-such-compiler.*set CXX"):
        host_compiler()
