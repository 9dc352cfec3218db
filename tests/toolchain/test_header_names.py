"""An edited header is noticed, whatever its folder is called."""

import ctypes
import os
import runpy
import shutil

import pytest
from clang import cindex

import catlass_templates
from catlass_templates import KernelSource, starter
from catlass_templates.fingerprints import included_files
from torch_npu_inductor.native import header_lists
from torch_npu_inductor.native.builder import Recipe, build, host_compiler

NAMES = [
    *("wide\u3000space", "no\xa0break", "tab\tbed", "two\nlines", "re\rturn", " a \\\n b "),
    *("back\\slash", "last\\", "slash\\ space", "slash\\#hash", "slash\\:colon", "a: b"),
    *("$one $$two", "#5", "'single'", '"double"', os.fsdecode(b"gbk\xd6\xd0\xff")),
]


def value_built(text, folder, cache):
    command = [host_compiler(), "-MD", f"-I{folder}", "-nostdlib", "-shared", "v.cpp", "-o", "v.so"]
    recipe = Recipe("v", "v.so", [[command]], {"v.cpp": f"{text}\nint value = VALUE;\n"})
    return ctypes.c_int.in_dll(ctypes.CDLL(build(recipe, cache)), "value").value


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_an_edit_in_any_folder_is_built_again(tmp_path, name):
    folder = tmp_path / name
    folder.mkdir()
    for value in 3, 4:
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        assert value_built('#include "value.h"', folder, tmp_path / "cache") == value


@pytest.mark.parametrize(
    "included", ["../beside\tit/value.h", "sub\\ folder/value.h", "../../../value.h"]
)
def test_an_edit_behind_a_relative_include_is_built_again(tmp_path, included):
    """The last is found from the folder in which the compiler runs."""
    folder = tmp_path / "a/b/c/d"
    header = tmp_path / "value.h" if "../.." in included else folder / included
    for each in folder, header.parent:
        each.mkdir(parents=True, exist_ok=True)
    for value in 5, 6:
        header.write_text(f"#define VALUE {value}\n")
        assert value_built(f'#include "{included}"', folder, tmp_path / "cache") == value


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_clangs_list_is_read_too(tmp_path, name):
    header = tmp_path / name / "deeper\\still" / "value.h"
    header.parent.mkdir(parents=True)
    header.touch()
    options = ["-MD", f"-MF{tmp_path}/v.d", os.fsencode(f"-I{tmp_path / name}")]
    cindex.Index.create().parse("v.cpp", options, [("v.cpp", "#include <deeper\\still/value.h>")])
    assert str(header) in header_lists.read_by_compiler(tmp_path, [])


def test_a_binarys_key_has_no_part_of_a_path(tmp_path):
    recipes = [Recipe("v", "v.so", [[["c++", f"-I/{name}"]]]) for name in NAMES]
    assert len({recipe.binary_key([]) for recipe in recipes}) == 1


def test_includes_are_followed_by_absolute_and_long_names_and_beside_a_link(tmp_path):
    odd, deep = tmp_path / NAMES[-1], tmp_path.joinpath(*["d" * 100] * 3)
    for folder in odd, deep:
        folder.mkdir(parents=True)
    (tmp_path / "target.h").write_text('#include "beside.h"')
    (odd / "link.h").symlink_to(tmp_path / "target.h")
    (odd / "beside.h").write_text(f'#include "{deep}/far.h"\nconst char* no_file = "{"x" * 300}";')
    (deep / "far.h").touch()
    found = included_files([KernelSource("mine", f'#include "{odd}/link.h"')])
    assert {odd / "beside.h", deep / "far.h"} <= set(found)


def test_a_new_template_in_such_a_folder_has_a_plain_name_and_a_fingerprint(tmp_path, request):
    folder = tmp_path / f"two\nlines {NAMES[-1]}"
    folder.mkdir()
    template = runpy.run_path(shutil.copy(starter.__file__, folder))["TEMPLATE"]
    assert template.name.isprintable()
    catlass_templates.register(template)
    request.addfinalizer(lambda: catlass_templates.unregister(template))
    found = set()
    for text in "int one;", "int two;":
        (folder / "kernel.h").write_text(text)
        found.add(catlass_templates.fingerprint())
    assert len(found) == 2
