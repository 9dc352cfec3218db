"""Random numbers for the device. They follow its generator's seed and offset, not the CPU's state.

The numbers are the CPU's algorithms', so they differ from a card's.
"""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Callable, Iterator

import torch
import torch_npu

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator.operands import Operand

_STEP = 4  # The least by which a generator's offset can move.


class _PhiloxState(ctypes.Structure):
    """torch_npu's `PhiloxNpuState`. In a capture, `seed` and `offset` point to tensors."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("offset_in_graph", ctypes.c_uint64),
        ("captured", ctypes.c_bool),
    )


def reserve(device: int, generator: torch.Generator | None = None) -> Callable[[], int]:
    """Moves the generator on, and returns a function that gives a task the seed for this draw."""
    generator = generator or torch_npu.npu.default_generators[device]
    if generator.device.type != "npu":
        raise RuntimeError(
            f"Expected a 'npu' device type for generator but found '{generator.device.type}'"
        )
    with torch_npu.npu.device(device):
        if not torch_npu.npu.is_current_stream_capturing():
            offset = generator.get_offset()
            generator.set_offset(offset + _STEP)
            return functools.partial(_mix, generator.initial_seed(), offset)
        state = _philox_state()(dispatcher.address_of(generator), _STEP)
    # Before each replay torch_npu writes the generator's state to these two tensors.
    seed, start = _operand_at(state.seed), _operand_at(state.offset)
    return lambda: _mix(int(seed.on_host()), int(start.on_host()) + state.offset_in_graph)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Lends the CPU's generator to a task, and puts its state back."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _mix(seed: int, offset: int) -> int:
    digest = hashlib.blake2b(f"{seed % 2**64} {offset}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def _operand_at(tensor_pointer: int) -> Operand:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    implementation = ctypes.c_void_p.from_address(tensor_pointer)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(implementation, None, None)
    return Operand.of(dispatcher.tensor_from_capsule(capsule))


@functools.cache
def _philox_state() -> Callable[[int, int], _PhiloxState]:
    """`NPUGeneratorImpl::philox_npu_state`, which Python has no other way to reach."""
    function = ctypes.PyDLL("libtorch_npu.so")["_ZN6at_npu16NPUGeneratorImpl16philox_npu_stateEm"]
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_uint64), _PhiloxState
    return function
