"""A kernel's configs, each as a choice that can be built and sent to a worker."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from catlass_templates import Chip
from torch_npu_inductor import toolchain
from torch_npu_inductor.native.builder import CompileError, CompileTimeout
from torch_npu_inductor.toolchain.sources import WholeFile
from torch_npu_inductor.tuning.choices import BuiltChoice, Launch
from torch_npu_inductor.tuning.measure.bench import Rejected
from torch_npu_inductor.tuning.measurements import ChoiceFields
from torch_npu_inductor.workbench.built import BuiltKernel, check_blocks
from torch_npu_inductor.workbench.parameters import Options, Signature
from torch_npu_inductor.workbench.source import BadKernel

Config = Mapping[str, int | str]

MOST_CONFIGS = 1024
_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(eq=False)
class ConfigChoice(BuiltChoice):
    """Its name is spelled as its launch would be: `add<256>[48]`."""

    source: WholeFile
    chip: Chip
    options: Options
    config: dict[str, Any]
    version: str
    library: Path | None = None
    key: str | None = None
    backend = "ascendc"

    def __post_init__(self) -> None:
        self.blocks: int = self.config["blocks"]
        self.name = f"{self.source.name}[{self.blocks}]"

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, self.version, self.config, self.key)

    @property
    def binary(self) -> object:
        return self.version, self.name, self.key

    def build(self) -> None:
        try:
            self.library = self.library or toolchain.build(self.source, self.chip)
        except CompileError as error:
            # A static_assert is how a config says that it does not fit, and it will tomorrow too.
            is_lasting = "error:" in error.output and not isinstance(error, CompileTimeout)
            raise Rejected(str(error), is_lasting) from error
        self.key = self.library.parent.name
        toolchain.prepare_to_load()

    def load(self, like: Signature | None = None) -> BuiltKernel:
        """Raises `Rejected` if it does not build, or takes other parameters than `like`."""
        self.build()
        assert self.library is not None
        built = BuiltKernel(self.source, self.library, self.options)
        if like and built.signature.of(like.kernel) != like:
            raise Rejected(f"its parameters differ: it is {built.signature}, and not {like}")
        return built

    @contextlib.contextmanager
    def bind(self, problem: Any, tensors: Any) -> Iterator[Launch]:
        """`tensors` are the `Copies` to run on."""
        built = self.load(tensors.signature)
        try:
            yield lambda: built.launch(self.blocks, tensors.arguments)
        finally:
            torch.accelerator.current_stream(tensors.device).synchronize()
            built.unload()


def checked(name: str, configs: Iterable[Config]) -> Sequence[tuple[str, dict[str, Any]]]:
    """Each config, with `name` filled in from it."""
    example = "[{'blocks': 48, 'TILE': 256}, ...] for a name such as 'add<{TILE}>'"
    if not isinstance(name, str):
        raise BadKernel(f"The name is {name!r}. Give one such as 'add<{{TILE}}>'.")
    is_list = isinstance(configs, Iterable) and not isinstance(configs, Mapping | str)
    listed = list(islice(configs, MOST_CONFIGS + 1)) if is_list else []
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise BadKernel(f"configs must be a list of one or more dicts: {example}.")
    if len(listed) > MOST_CONFIGS:
        raise BadKernel(f"{name} has over {MOST_CONFIGS} configs. Give fewer: each one is built.")
    return [_filled(name, dict(config)) for config in listed]


def _filled(name: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    fields = dict.fromkeys(["blocks", *_FIELD.findall(name)])
    if config.keys() != fields.keys():
        raise BadKernel(f"A config of {name} is {config}. Give it these keys: {', '.join(fields)}.")
    config["blocks"] = check_blocks(name, config["blocks"])
    for field, value in config.items():
        if type(value) not in (bool, int, str):
            raise BadKernel(
                f"A config of {name} has {field}={value!r}. A template's argument must be an int, "
                "a bool, or a name such as 'half'."
            )

    def spelled(field: re.Match[str]) -> str:
        value = config[field[1]]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return _FIELD.sub(spelled, name), config
