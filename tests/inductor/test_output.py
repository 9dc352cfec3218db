import io
import re
import sys

import torch
from compiling import compile_and_check, seeded


def compile_three(m):
    compile_and_check(
        lambda a, b: (a @ b @ b, a.double() @ b.double()), seeded(m, 32), seeded(32, 32)
    )


def test_a_log_gets_one_line_for_a_graph_and_no_tables(capfd):
    torch.npu.init()
    capfd.readouterr()
    compile_three(61)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if not line.startswith("[W")]
    figures = r"[\d.]+ (simulated )?µs against ATen's [\d.]+; tuned in [\d.]+ s"
    assert re.fullmatch(f"torch-npu-inductor: 2 of 3 matmuls on CATLASS, {figures}", line)


def test_a_terminal_also_gets_a_line_that_is_wiped_when_tuning_ends(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    compile_three(62)
    shown, _, after = sys.stderr.getvalue().rpartition("\x1b[2K")
    assert "Tuning float16 mm 62x32x32" in shown
    assert after.startswith("torch-npu-inductor: 2 of 3")
