"""Fits the simulator's model of ATen's matmul times to measurements, and reports its error."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from catlass_templates import Chip, chip_named
from torch_npu_inductor.errors import Error
from torch_npu_inductor.files import sheets
from torch_npu_inductor.files.outputs import check_outputs, write_output
from torch_npu_inductor.simulator.clock.fitting import fit_constants, summary
from torch_npu_inductor.simulator.clock.launch import GAP_NS
from torch_npu_inductor.simulator.clock.matmul_model import Coefficients, Matmul, built_in, time_ns

_ITEMSIZE = 2
_DTYPES = ("bf16", "bfloat16", "fp16", "float16", "half")
_FEWEST_ROWS = 12
_MOST_BYTES, _MOST_LINES = 16 << 20, 100_000
_DECIMAL_COMMA = re.compile(r"[0-9]+,(?![0-9]{3}$)[0-9]+")  # 1,234 alone could be thousands.
_RATES = {"cube_efficiency": 0.8, "hbm_efficiency": 0.7, "core_gb_s": 150, "l2_gb_s": 150}


class BadMeasurements(Error, ValueError):
    """The table of measurements cannot be used."""


@dataclasses.dataclass(frozen=True)
class Measurements:
    """One source's fp16 and bf16 rows."""

    matmuls: Matmul
    missed_bytes: Any
    time_ns: Any
    includes_host: bool
    """The times hold the host's cost too, so they cannot tell what a launch costs the device."""

    @property
    def held_out(self) -> Any:
        """Every second weight shape, with all of its rows: no neighbour in m is fitted."""
        _, shape = np.unique([self.matmuls.n, self.matmuls.k], axis=1, return_inverse=True)
        return shape % 2 == 1


def missed_bytes(matmul: Matmul, cache: str, chip: Chip) -> int:
    """What a least-recently-used L2 lacks at each call, once `cache` has settled."""
    m, n, k, batch = matmul[:4]
    weight, others = (batch * size * _ITEMSIZE for size in (n * k, m * k + m * n))
    rotation = re.fullmatch(r"(\d+)_weights_rotated", cache)
    if not rotation and cache not in ("flushed", "warm"):
        raise ValueError(f"the cache is {cache!r}, not flushed, warm or N_weights_rotated")
    if cache == "flushed" or weight + others > chip.l2_bytes:
        return weight + others
    return weight if rotation and int(rotation[1]) * weight + others > chip.l2_bytes else 0


def _rows(path: Path) -> dict[int, dict[str, str]]:
    """Each row's cells by their columns, under its line."""
    with sheets.opened(path) as source:
        table = sheets.Table.find(source, lambda names: _MOST_BYTES if _is_header(names) else None)
    if table is None:
        raise BadMeasurements(f"{path} needs m, n, k and time_us in a header. Add that line.")
    columns, rows = table.columns, {}
    for line, row in table.rows(_MOST_LINES):
        cells = list(map(sheets.clean, row))
        if sheets.is_blank(cells) or _is_header(set(map(sheets.column_name, cells))):
            continue
        if any(cells[len(columns) :]):
            raise BadMeasurements(
                f"{table.where(line)} has more cells than the header. "
                f"Quote any value that holds {table.delimiter!r}."
            )
        rows[line] = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    return rows


def _is_header(columns: set[str]) -> bool:
    return {"m", "n", "k", "timeus"} <= columns


def _size(row: dict[str, str], column: str) -> int:
    text = row.get(column, "1" if column == "batch" else "")
    if (size := sheets.whole_number(text)) is None:
        raise ValueError(f"{column} is {text!r}, not a whole number")
    return size


def _time_us(text: str, decimal_mark: str) -> float:
    if not re.fullmatch(rf"\+?(?=.?[0-9])[0-9]*([{decimal_mark}][0-9]*)?([eE][-+]?[0-9]+)?", text):
        raise ValueError(f"time_us is {text!r}, not a number such as 1234{decimal_mark}5")
    return float(text.replace(",", "."))


def read(path: Path, source: str | None, chip: Chip) -> Measurements:
    rows = {
        line: row
        for line, row in _rows(path).items()
        if row.get("dtype", "bf16").lower().removeprefix("torch.") in _DTYPES
        and source in (None, row.get("source"))
    }
    sources = sorted({row.get("source") or "" for row in rows.values()})
    if len(sources) > 1:
        raise BadMeasurements(
            f"{path} holds sources that are timed differently. "
            f"Choose one with --source: {', '.join(sources)}."
        )
    if len(rows) < _FEWEST_ROWS:
        raise BadMeasurements(
            f"{path} has {len(rows)} such fp16 or bf16 rows. Give at least {_FEWEST_ROWS}."
        )
    has_commas = any(_DECIMAL_COMMA.fullmatch(row.get("timeus", "")) for row in rows.values())
    table = []
    for line, row in rows.items():
        try:
            sizes = [_size(row, name) for name in ("m", "n", "k", "batch")]
            time_us = _time_us(row.get("timeus", ""), "," if has_commas else ".")
            gap_ns = GAP_NS if "event" in row.get("timing", "").lower() else 0
            if not (min(sizes) > 0 and gap_ns < time_us * 1e3 < np.inf):
                raise ValueError("a size or the time is not positive")
            missed = missed_bytes(Matmul(*sizes), row.get("cache", "flushed").lower(), chip)
        except ValueError as error:
            raise BadMeasurements(f"{path}, line {line}: {error}. Correct it.") from None
        table.append((*sizes, missed, time_us * 1e3 - gap_ns))
    *columns, missed_column, times = np.array(table).T
    includes_host = any(row.get("timing", "").lower() == "host_wall_clock" for row in rows.values())
    return Measurements(Matmul(*columns), missed_column, times, includes_host)


def relative_errors(data: Measurements, chip: Chip, fit: Coefficients, host_ns: float = 0) -> Any:
    return (time_ns(data.matmuls, data.missed_bytes, chip, fit) + host_ns) / data.time_ns - 1


def fit_model(data: Measurements, chip: Chip) -> tuple[Coefficients, float]:
    """The coefficients, and the host's share of each time, from the rows that are not held out."""
    # One table cannot tell HBM's rate from that of the way through the L2, so one stands for both.
    shipped = dataclasses.replace(built_in(chip), most_fill_gb_s=chip.hbm_gb_s)
    fitted = ~data.held_out

    def unpack(values: Any) -> tuple[Coefficients, float]:
        fixed_ns, *rates = map(float, values)
        fit = dataclasses.replace(shipped, **dict(zip(_RATES, rates, strict=True)))
        if data.includes_host:
            return fit, fixed_ns
        return dataclasses.replace(fit, latency_ns=fixed_ns), 0

    def errors(values: Any) -> Any:
        return np.log1p(relative_errors(data, chip, *unpack(values))[fitted])

    start = {"fixed_ns": data.time_ns[fitted].min() / 2} | _RATES
    return unpack([float(f"{value:.4g}") for value in fit_constants(errors, start)])


def main(
    table: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A CSV of times.")],
    chip: Annotated[str, typer.Option(help="The SoC that was measured.")] = "Ascend910B1",
    source: Annotated[str | None, typer.Option(help="Use only this source's rows.")] = None,
    output: Annotated[Path | None, typer.Option("-o", help="Write the fit here, as JSON.")] = None,
) -> None:
    """Fits the model to half of the weight shapes, and gives its error on the other half."""
    try:
        check_outputs([output], [table])
        soc = chip_named(chip)
        fit = _fit_and_report(read(table, source, soc), soc)
        if output:
            write_output(output, f"{json.dumps(dataclasses.asdict(fit), indent=2)}\n".encode())
    except Error as error:
        raise SystemExit(str(error)) from None


def _fit_and_report(data: Measurements, soc: Chip) -> Coefficients:
    fit, host_ns = fit_model(data, soc)
    errors = relative_errors(data, soc, fit, host_ns)
    shipped = relative_errors(data, soc, built_in(soc), host_ns)
    print(fit, f"and {host_ns:.0f} ns on the host" if host_ns else "")
    print(f"This fit, fitted rows: {summary(errors[~data.held_out])}")
    print(f"This fit, held-out rows: {summary(errors[data.held_out])}")
    long = data.held_out & (data.time_ns > 2 * data.time_ns.min())
    print(f"This fit, held-out rows over twice the shortest time: {summary(errors[long])}")
    print(f"Built-in model, held-out rows: {summary(shipped[data.held_out])}")
    print(f"Built-in model, all rows: {summary(shipped)}")
    return fit


if __name__ == "__main__":
    typer.run(main)
