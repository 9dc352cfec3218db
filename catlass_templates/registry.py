"""The templates on offer, and their configs for a problem."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.errors import BadTemplate
from catlass_templates.gemm.template import MatmulTemplate
from catlass_templates.graph.fusion import first_matmul
from catlass_templates.operands import why_not_operands
from catlass_templates.template import KernelConfig, Template

BUILT_IN: tuple[Template, ...] = (MatmulTemplate(),)
_registered: dict[str, Template] = {}
_exclusive: set[str] = set()


@dataclass(frozen=True)
class Candidates:
    """The configs that fit, most promising first, and the name and reason of each that does not."""

    fitting: list[KernelConfig]
    refused: list[tuple[str, str]]
    templates: dict[str, Template] = field(default_factory=dict)
    """The template of each config that fits, by the config's name."""

    @property
    def reason(self) -> str | None:
        """Why nothing fits, or None if something does."""
        if self.fitting:
            return None
        cause = self.refused[0][1] if self.refused else "no template is for such a problem"
        return f"No CATLASS kernel applies: {cause}."


def register(template: Template, *, exclusive: bool = False) -> None:
    """Offers `template` for every matmul compiled from now on. It replaces one of the same name.

    Where an `exclusive` template has a config that fits, no other template's are offered.
    """
    if not isinstance(template, Template):
        raise BadTemplate(
            f"{template!r} is not a template. "
            "Pass an instance of a subclass of catlass_templates.Template."
        )
    name = getattr(template, "name", None)
    taken = [built_in.name for built_in in BUILT_IN]
    if not isinstance(name, str) or name in ("", *taken):
        raise BadTemplate(
            f"{type(template).__name__} has the name {name!r}. "
            f"Set its `name` to a string other than {' or '.join(map(repr, taken))}."
        )
    _registered[name] = template
    (_exclusive.add if exclusive else _exclusive.discard)(name)


def unregister(template: Template | str) -> None:
    """Withdraws a registered template, given itself or its name."""
    name = template if isinstance(template, str) else template.name
    if _registered.pop(name, None) is None:
        known = ", ".join(_registered) or "none"
        raise BadTemplate(f"{name!r} is not a registered template. Those registered: {known}.")


def templates() -> tuple[Template, ...]:
    """The built-in template, then the registered ones."""
    return (*BUILT_IN, *_registered.values())


def is_exclusive(template: Template) -> bool:
    return template.name in _exclusive


def candidates(problem: Any, chip: Chip) -> Candidates:
    """All templates' configs for a `Problem` or a `Fusion`, with each one's best near the front."""
    refused, queues, names = [], [], set()
    asked = [template for template in templates() if template.takes(problem)]
    # Every launch checks the operands before it asks the kernel.
    if reason := why_not_operands(first_matmul(problem)):
        return Candidates([], [(template.name, reason) for template in asked])
    for template in asked:
        queue = []
        for config in template.configs(problem, chip):
            name = config.name
            if name in names:
                raise BadTemplate(
                    f"Two configs are named {name!r}, one of them from {template.name!r}. "
                    "Give each a name of its own."
                )
            names.add(name)
            if reason := config.why_not(problem, chip):
                refused.append((name, reason))
            else:
                queue.append(config)
        queues.append((template, queue))
    queues = [pair for pair in queues if is_exclusive(pair[0]) and pair[1]] or queues
    turns = zip_longest(*(queue for _, queue in queues))
    fitting = [config for turn in turns for config in turn if config is not None]
    owners = {config.name: template for template, queue in queues for config in queue}
    return Candidates(fitting, refused, owners)
