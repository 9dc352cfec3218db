import re
import shutil
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from compiling import run_python

ROOT = Path(__file__).parents[1]


def products_on_catlass(op, table):
    """A row stands for `count` matmuls, each of which may have several weights."""
    rows = re.findall(rf" {op} .* catlass\w+ +(?:(\d) weights)?[a-z_ ]* (\d+) +\d+\.\d ", table)
    return sum(int(weights or 1) * int(count) for weights, count in rows)


@pytest.mark.long
def test_every_linear_layer_of_a_pretrained_model_runs_on_catlass(tmp_path):
    done = run_python(
        "-u",
        ROOT / "examples" / "sentence_embeddings.py",
        TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CATLASS",
        TORCH_LOGS="output_code",
    )
    linear_layers = 6 * 6 + 1  # Six in each block, and the pooler.
    assert "The embeddings match" in done.stdout
    assert products_on_catlass("addmm", done.stdout) == linear_layers
    # Each block's query, key and value are one launch.
    assert len(set(re.findall(r"(catlass_addmm_\d+)\(", done.stderr))) == linear_layers - 6 * 2
    before_the_baseline, _ = done.stderr.split("Comparing with torch_npu alone")
    assert not re.search(r"(extern_kernels|aten)\.(addmm|mm)(\.default)?\(", before_the_baseline)
    assert re.search(r"^aten::(add)?mm +\d+ +[\d.]+$", done.stdout, re.MULTILINE)
    assert re.match(r"The step takes .* simulated µs against", done.stdout.splitlines()[-1])


@pytest.mark.long
def test_the_first_run_saves_launches_and_memory_and_prints_only_its_own_lines():
    done = run_python("-u", ROOT / "examples" / "first_run.py", TORCH_CPP_LOG_LEVEL="ERROR")
    assert "The step matches" in done.stdout
    saved = dict(re.findall(r"^(Kernel launches|Peak memory).* -(\d+)%$", done.stdout, re.M))
    assert int(saved["Kernel launches"]) >= 20 and int(saved["Peak memory"]) >= 50
    assert all(line.startswith("torch-npu-inductor: ") for line in done.stderr.splitlines())


@pytest.mark.long
def test_a_transformer_trains_under_autocast_with_every_matmul_on_catlass():
    example = ROOT / "examples" / "train_transformer.py"
    done = run_python("-u", example, TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CATLASS")
    assert "The updates match" in done.stdout
    linear_layers = 2 * 7 + 1  # Each has a product forward, and two backward.
    assert products_on_catlass("mm", done.stdout) == 3 * linear_layers - 1
    assert products_on_catlass("addmm", done.stdout) == 1  # The head's, which sums over chunks.


@pytest.mark.thorough
def test_a_users_kernels_are_tuned_in_training_and_replayed_strictly():
    tuned, replayed = run_python("-u", ROOT / "examples" / "own_kernel.py").stdout.split("Again")
    winners = re.findall(r"(rms_norm\w*<\d>\[\d+\]) .* measured", tuned)
    assert len(winners) == 2 and "rms_norm_backward" in winners[1]
    assert re.findall(r"(rms_norm\w*<\d>\[\d+\]) .* cached", replayed) == winners
    assert "The losses match" in tuned and "The losses match" in replayed


@pytest.mark.simulator
@pytest.mark.thorough
def test_the_example_runs_from_a_built_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")

    # A new environment that holds the wheel, and borrows its dependencies but no .pth files.
    environment = tmp_path / "venv"
    venv.create(environment)
    (site,) = environment.glob("lib/python*/site-packages")
    zipfile.ZipFile(wheel).extractall(site)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    done = run_python(
        "-u",
        ROOT / "examples" / "quickstart.py",
        python=environment / "bin" / "python",
        PYTHONPATH="",
        TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="CATLASS",
    )
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [line[:4] for line in lines] == [
        ["addmm", "16", "4096", "1024"],
        ["addmm", "16", "1024", "4096"],
    ]
    assert all(line[4].startswith("catlass") and line[-1] == "(simulated)" for line in lines)
