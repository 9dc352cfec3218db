"""Who may compete for a problem."""

from dataclasses import dataclass

from torch_npu_inductor.tuning.choices import Choice
from torch_npu_inductor.tuning.store.coverage import WayIn

DETERMINISTIC = "deterministic algorithms are on, which forbids choosing by measurement"


@dataclass(frozen=True)
class Offer:
    """Who may win. ATen is measured even when it may not, and is used when nothing else can be.

    `others` are the choices of the Triton backend. Strict mode does without a problem that
    `is_optional`. If there is an `only_config`, no other of the templates' is offered. With a
    `why_only_stored`, a tuning file's winner is used, but none is measured, recorded or asked for.
    """

    aten: bool = True
    why_no_catlass: str | None = None
    triton: bool = True
    others: tuple[Choice, ...] = ()
    must_fuse: bool = False
    is_optional: bool = False
    only_config: str | None = None
    has_compiler: bool = True
    way_in: WayIn = "compiled"
    why_only_stored: str | None = None
    needs_rows_alike: bool = False


class Untuned(Exception):
    """Why a problem has no winner for now."""
