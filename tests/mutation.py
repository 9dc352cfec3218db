"""Rewrites kernel headers so that one binary holds many mutants, and the environment picks one."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

from kernel_harness import launch, launch_cleanly

from torch_npu_inductor import installation

SYNC = re.compile(r"AscendC::(?:CrossCore)?(?:SetFlag|WaitFlag|PipeBarrier)\b[^;]*;")
SWITCH = """\
#pragma once
#include <cstdlib>
#include <cstring>
__attribute__((noinline)) static bool Mutated(const char* site) {
  const char* picked = std::getenv("MUTANT");
  return picked && std::strstr(picked, site);
}
"""


@dataclass(frozen=True)
class Mutant:
    file: str
    what: str
    sites: str
    kinds: frozenset = frozenset({"race", "deadlock", "flag", "bounds", "uninitialised", "limit"})


def mutate(original, destination, shifts=()):
    """Writes the switchable header and returns its mutants: one for each set, wait and barrier.

    `shifts` maps the end of an offset's expression to the bytes that a further mutant adds to it.
    """
    name, lines = original.name, original.read_text().splitlines()
    mutants, events, shifts = [], defaultdict(str), dict(shifts)
    for index, line in enumerate(lines):
        site = f"<{name}:{index + 1}>"
        if statement := SYNC.search(line):
            lines[index] = line.replace(statement[0], f'if (!Mutated("{site}")) {statement[0]}')
            mutants.append(Mutant(name, f"without {site} {statement[0]}", site))
            named = re.search(r"kTableEvent|kSlot\w+|k\w+Flag", line)
            if event := named or re.search(r"::\w+_\w+", line):
                events[event[0]] += site
        for offset in [text for text in shifts if re.search(re.escape(text) + "[);]", line)]:
            shifted = f'{offset} + (Mutated("{site}") ? ({shifts.pop(offset)}) : 0)'
            lines[index] = line.replace(offset, shifted)
            mutants.append(Mutant(name, f"shifted {site} {offset}", site))
    assert not shifts, f"{name} no longer has these offsets"
    # A lone set or wait already unbalances its flag. Without both, only the race is left to find.
    hazards = frozenset({"race", "uninitialised"})
    mutants += [Mutant(name, f"without any {e}", sites, hazards) for e, sites in events.items()]
    destination.parent.mkdir(exist_ok=True)
    destination.with_name("switch.h").write_text(SWITCH)
    included = '#pragma once\n#include "switch.h"'
    destination.write_text("\n".join(lines).replace("#pragma once", included))
    return mutants


def mutate_folder(folder, *names, shifts=()):
    """The mutants of these headers of the kernels, for a source that includes `folder` first.

    Each call of InOrder becomes a mutant of its own.
    """
    mutants = []
    for name in names:
        text, copy = (installation.CSRC / "kernels" / name).read_text(), folder / "kernels" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text.replace("InOrder();", "AscendC::PipeBarrier<PIPE_V>();"))
        mutants += mutate(copy, copy, dict(shifts).get(name, {}))
    return mutants


def survivors(mutants, cases, chip):
    """The mutants that no pair of source and case exposes. Unmutated, each is clean and right."""
    for source, case in cases:
        launch_cleanly(source, chip, case.arguments, cores=2)
        case.assert_exact()

    def is_caught(mutant):
        with mock.patch.dict(os.environ, MUTANT=mutant.sites):
            for source, case in cases:
                runs = launch(source, chip, case.arguments, cores=2)
                if any(found.kind in mutant.kinds for run in runs for found in run.findings):
                    return True
        return False

    if chip.arch.number == 3510:  # Its vector unit keeps its own order; only Atlas A2 needs these.
        mutants = [mutant for mutant in mutants if "PipeBarrier<PIPE_V>" not in mutant.what]
    return [mutant.what for mutant in mutants if not is_caught(mutant)]
