"""Counts what the kernels in csrc/kernels do for a problem."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from catlass_templates.chips import ATLAS_A2, CONFLICTING_PITCH_BYTES, Chip
from catlass_templates.cost.counts import (
    Adding,
    Array,
    Burst,
    Copy,
    Lead,
    Tile,
    VectorWork,
    Waves,
    Work,
)
from catlass_templates.cost.rates import FLOAT32_SLOWDOWN, HF32_SLOWDOWN
from catlass_templates.dtypes import FP8_DTYPES
from catlass_templates.graph.fusion import Computation, Fusion
from catlass_templates.graph.simplify import vector_cycles
from catlass_templates.grouped_sizes import typical_group_sizes
from catlass_templates.operands import adds_bias, is_too_wide, is_transposed, needs_epilogue
from catlass_templates.problem import DType, Format, Role, Strides
from catlass_templates.tiling import FRACTAL, MX_SCALE_DEPTH, Tiling

LINE_BYTES = 512
_PANEL_BYTES = 32
_FEW_LINES = 3  # Atlas A2 loads that many with a plain copy each.
_ADDED_COLUMNS = 512  # That a cube core adds at a time.
_CHUNK = 4096  # The floats that a vector core takes in at a time.
_REPACK_CHUNK_BYTES = 80 * LINE_BYTES
_MOST_STREAM_PARTS = 7
_FIELDS = attrgetter(
    *("m", "n", "k", "l0_k", "stages", "group", "splits"),
    *("stream", "a_slots", "b_slots", "matrices", "stagger", "on_cube", "cores", "lead"),
    *("bypass", "carry"),
)


def count(tilings: Sequence[Tiling], problem: Computation, chip: Chip) -> Work:
    return _Counter(tilings, Fusion.of(problem), chip).work()


def _ceil(size: Array, part: Array) -> Array:
    return np.ceil(size / part)


def _round_up(size: Array, step: Array = FRACTAL) -> Array:
    return _ceil(size, step) * step


def _requests(length: Array, step: Array, pitch: Array) -> Array:
    """The mean number of aligned pieces in `length` bytes, at a multiple of `step` in a row.

    A piece is a line of L2, or a half or a quarter of one. So each quarter that is touched is one,
    and each half or line that is covered joins two.
    """
    alignment = np.gcd(np.gcd(np.int64(step), np.int64(pitch)), LINE_BYTES)
    grain = np.minimum(alignment, LINE_BYTES // 4)
    pieces = (_round_up(length, grain) - grain) / (LINE_BYTES // 4) + 1
    for block in (LINE_BYTES // 2, LINE_BYTES):
        grain = np.minimum(alignment, block)
        pieces = pieces - np.maximum((length // grain + 1) * grain / block - 1, 0)
    return pieces


class _Counter:
    def __init__(self, tilings: Sequence[Tiling], fusion: Fusion, chip: Chip) -> None:
        # Weights side by side are one wide matmul, and those that are joined one deep matmul.
        widths, first, store = fusion.widths, fusion.matmuls[0], fusion.stores[0]
        if store.node.axis:  # Its tiles go through the ring as a plain output's would to memory.
            store = Fusion.of(first).stores[0]
        depth = first.k * len(fusion.products) // len(widths)
        problem = replace(first, n=sum(widths), k=depth, out=store.strides)
        self.fusion, self.problem, self.chip = fusion, problem, chip
        self.size, self.out_size = problem.dtype.itemsize, store.dtype.itemsize
        has_steps = not fusion.is_side_by_side and fusion.stores != Fusion.of(first).stores
        fields = np.array([_FIELDS(tiling) for tiling in tilings], dtype=float).T
        self.m, self.n, self.k, self.l0_k, self.stages, self.group, splits = fields[:7]
        self.streams, self.keeps_a, self.keeps_b = fields[7:10] > 0
        self.staggers, self.on_cube = fields[11:13] > 0
        self.cores = np.minimum(np.where(fields[13], fields[13], np.inf), chip.cube_cores)
        self.lead, self.bypasses = fields[14], fields[15] > 0
        carries = fields[16] > 0
        self.carried = carries * np.maximum(fields[8], fields[9])
        self.keeps_a, self.keeps_b = self.keeps_a & ~carries, self.keeps_b & ~carries
        self.b_in_fractals = problem.b_format is Format.FRACTAL_NZ
        self.along_n = np.array([tiling.along == "n" for tiling in tilings])
        self.packs_a = np.array(["a" in tiling.repack for tiling in tilings])
        self.packs_b = np.array(["b" in tiling.repack for tiling in tilings])
        self.packs_b &= not self.b_in_fractals

        # Groups count as a batch of matrices of their mean size.
        self.batch, heights, self.whole_k = problem.batch, [problem.m], problem.k
        if problem.grouped_along == "m":
            heights = [size for size in typical_group_sizes(problem.m, problem.batch) if size]
            self.batch = len(heights)
        elif problem.grouped_along == "k":
            self.whole_k = -(-problem.k // problem.batch)
        self.height = sum(heights) / len(heights)
        self.down = _ceil(np.array(heights)[:, None], self.m).mean(axis=0)
        self.across = sum(_ceil(n, self.n) for n in widths)
        self.rows = np.minimum(self.m, problem.m)
        if problem.grouped_along == "m":  # The kernel evens each group's tiles.
            self.rows = np.ceil(self.height / self.down)
        self.columns = np.minimum(self.n, problem.n)
        self.depth = np.minimum(_round_up(_ceil(self.whole_k, splits), self.k), self.whole_k)
        self.parts = _ceil(self.whole_k, self.depth)
        self.is_split = splits > 1
        self.steps = _ceil(self.depth, self.k)
        self.still_loaded: Array = 0.0  # The share of a resident `a` that L1 has no room for.
        if problem.grouped_along == "m":  # A core that carries takes a run of tiles too.
            kept = fields[8] * len(fusion.products) / self.steps
            self.still_loaded = carries * np.maximum(1 - kept, 0)
            self.keeps_a, self.carried = fields[8] > 0, 0 * self.carried
        self.tiles = np.rint(self.batch * self.down * self.across * self.parts)
        self.matrices = np.minimum(fields[10], _ceil(self.tiles, self.cores))

        # Stream-K shares out the steps of the tiles that do not fill a wave.
        self.left_over = self.tiles % self.cores
        self.adds_on_vectors = (self.is_split | self.streams) & ~self.on_cube
        self.streams &= self.left_over > 0
        share = _ceil(self.left_over * self.steps, self.cores)
        self.share = np.maximum(share, _ceil(self.steps, _MOST_STREAM_PARTS))
        self.last_turn = np.where(self.streams, self.share / self.steps, self.left_over > 0)
        self.turns = self.tiles // self.cores + self.last_turn

        scaled = problem.dtype is DType.INT8 or needs_epilogue(problem)
        self.uses_ring = ~self.is_split & bool(scaled or has_steps)
        self.in_floats = self.is_split | scaled  # The vector cores get sums, and add any bias.
        self.sum_size = np.where(
            self.in_floats, 4, first.product_dtype.itemsize if has_steps else self.out_size
        )
        self.a_bytes = self._bytes(problem.a, self.height * self.whole_k * self.size)
        self.a_bytes *= len(widths) if fusion.are_apart else 1
        self.b_bytes = self._bytes(problem.b, problem.n * self.whole_k * self.size)

    def _bytes(self, strides: Strides, of_one: float) -> float:
        return float(of_one) * (self.batch if strides.batch or self.problem.grouped_along else 1)

    def work(self) -> Work:
        area = self.height / self.down * self.problem.n / self.across
        last_tiles = np.where(self.left_over > 0, self.left_over, self.cores)
        written = area * (
            np.where(self.uses_ring, self.out_size, self.sum_size) + self._extras()[1]
        )
        parts = np.where(self.streams, _ceil(self.steps, self.share) + 0.5, self.parts)
        last_bytes = last_tiles * np.where(self.streams, area * 4 * parts, written)
        half = _ceil(self.rows, 2) * self.columns * self.uses_ring
        packs = self.packs_a | self.packs_b
        packs_apart = packs & (self.is_split | self.adds_on_vectors | self.uses_ring)
        packs_apart &= self.lead == 0
        started = np.where(self.streams, self.cores, np.minimum(self.tiles, self.cores))
        return Work(
            launches=1 + packs_apart,
            started=np.where(packs, self.cores + started * packs_apart, started),
            mixed=packs | self.uses_ring | self.adds_on_vectors,
            tile=self._tile(),
            waves=self._waves(area, written),
            last_bytes=last_bytes,
            finish=self._epilogue(half, half / _CHUNK, 1, self.sum_size),
            repack=self._repack(),
            reduce=self._reduce(parts, 2 * started),
            adding=self._adding(parts, started),
            lead=Lead(
                np.minimum(self.lead, self.turns) * self.steps,
                *self._loads(False, False),
                2 * self._packed_bytes() * (self.lead > 0),
            ),
        )

    def _tile(self) -> Tile:
        problem, size = self.problem, self.size
        rows, columns, depth = _round_up(self.rows), _round_up(self.columns), _round_up(self.depth)
        terms = (_round_up(x.k) * self._slowdown(x.dtype) for x in self.fusion.terms if x)
        slowed = depth * self._slowdown(problem.dtype) + sum(terms) / len(self.fusion.widths)
        first_wave = self.depth * np.minimum(self.turns, 1) / self.matrices
        step = np.minimum(self.k, self.depth)
        last_step = np.where(self.streams, step, self.depth - (self.steps - 1) * self.k)
        size_out = np.where(self.streams & (self.turns < 1), 4, self.sum_size)
        direct = ~(self.uses_ring | self.is_split)
        pitch = np.where(direct, problem.out.row, self.n) * size_out
        requests = self.rows * _requests(self.columns * size_out, self.n * size_out, pitch)
        thinnest = np.minimum(
            (self.height - (self.down - 1) * self.rows) / self.rows,
            (problem.n - (self.across - 1) * self.columns) / self.columns,
        )
        # A run stays in one strip, so only the ragged tiles at the strips' ends shorten it.
        short = np.where(self.keeps_a, 1, self.height / self.down / self.rows)
        narrow = np.where(self.keeps_b, 1, problem.n / self.across / self.columns)
        a, b = self._loads(self.packs_a, self.packs_b)
        return Tile(
            steps=self.steps,
            stages=self.stages,
            first_step=step / first_wave,
            last_step=last_step / first_wave,
            slices=_ceil(self.depth, self.l0_k),
            products=rows * columns * slowed,
            a_bytes=rows * depth * size,
            b_bytes=columns * depth * size,
            a=a,
            b=b,
            bias=self._bias_or_scales(),
            store=Copy(1, requests, self.rows * self.columns * size_out),
            fills_l0c=8 * self.m * self.n > self.chip.arch.l0c_bytes,
            waste=(1 - short * narrow) * (self.turns > 1),
            uneven_waste=np.clip(1 - thinnest, 0, 1) / np.maximum(self.turns, 1),
        )

    def _slowdown(self, dtype: DType) -> float:
        if dtype is not DType.FLOAT32:
            return dtype.itemsize / 2
        return HF32_SLOWDOWN if self.problem.allow_hf32 else FLOAT32_SLOWDOWN[self.chip.arch.number]

    def _bias_or_scales(self) -> Copy:
        """What a tile loads beside its two matrices."""
        if self.problem.dtype not in FP8_DTYPES:
            instructions = adds_bias(self.problem) * ~self.in_floats
            return Copy(instructions, 1, self.columns * self.size, converts=True)
        # A load for each matrix, with a request for each of its lines.
        depth = np.maximum(MX_SCALE_DEPTH // self.k, 1) * self.k
        lines = (self.rows + self.columns) / 2
        return Copy(2 * _ceil(self.depth, depth), lines, lines * depth / 32, converts=True)

    def _loads(self, packs_a: Array, packs_b: Array) -> tuple[Copy, Copy]:
        problem, packed_b = self.problem, np.bool_(packs_b | self.b_in_fractals)
        return (
            self._load(problem.a, problem.k, False, self.rows, self.m, np.bool_(packs_a)),
            self._load(problem.b, problem.n, True, self.columns, self.n, packed_b),
        )

    def _is_one_stretch(self) -> Array:
        """Whether a tile of `b` is one panel of FRACTAL_NZ, or has all the lines of its panels."""
        problem, depth = self.problem, np.minimum(self.k, self.depth)
        if is_transposed(problem.b, problem.n):
            length, has_all_lines = depth, self.across == 1
        else:
            length, has_all_lines = self.columns, depth >= self.fusion.matmuls[0].k
        return self.b_in_fractals & (has_all_lines | (length * self.size <= _PANEL_BYTES))

    def _load(
        self, strides: Strides, width: int, is_b: bool, extent: Array, side: Array, packed: Array
    ) -> Copy:
        """A mean step's load of `extent` rows of `a` or columns of `b`, in tiles `side` apart."""
        transposed = is_transposed(strides, width)
        stride = strides.column if transposed else strides.row
        depth = np.minimum(self.k, self.depth)
        lines, length, step = (
            (extent, depth, self.k) if transposed == is_b else (depth, extent, side)
        )
        length, step = length * self.size, step * self.size
        pitch = np.where(lines == 1, step, stride * self.size)
        lines = lines * self.matrices * self.depth / (self.steps * depth)
        is_few = (lines <= _FEW_LINES) & (length % _PANEL_BYTES == 0) & (self.chip.arch == ATLAS_A2)
        by_line = ~packed & (is_few | is_too_wide(stride, self.size, self.chip.arch))
        each = np.where(by_line, 1, lines)
        instructions = np.where(by_line, np.maximum(lines, 1), 1) / self.matrices
        requests = np.where(packed, length / LINE_BYTES, _requests(length, step, pitch))
        return Copy(instructions, each * requests, each * length, converts=~packed & ~is_few)

    def _waves(self, area: Array, written: Array) -> Waves:
        cores, tiles = self.cores, self.tiles
        stacked = np.where(self.along_n, self.across, self.down)
        length = np.where(self.along_n, self.down, self.across)
        thickness = np.minimum(self.group, stacked)
        in_runs = self.keeps_a | self.keeps_b
        first = np.minimum(tiles, cores)
        whole = np.maximum(first, tiles - self.left_over)
        # In runs, the second stretch is the tiles for which a core replaces the resident operand.
        run = np.ceil(tiles / cores)
        in_step = (self.left_over == 0) & (np.maximum(run, length) % np.minimum(run, length) == 0)
        reloads = np.where(in_step, _ceil(run, length) - 1, _ceil(run - 1, length))
        band = np.where(in_runs, (1 + reloads) * cores, _round_up(thickness * length, cores))
        band = np.minimum(band, whole)
        done = np.array([0 * tiles, first, band, whole, tiles])
        counts = np.diff(done, axis=0)
        turns = counts / cores
        turns[0] = np.minimum(self.turns, 1)
        turns[3] = self.last_turn * (tiles > cores)

        # The shares of the operand that bands cut up, and of the one they sweep, read so far.
        matrices, rest = np.divmod(done, stacked * length)
        levels = np.minimum(np.minimum(_ceil(rest, thickness * length) * thickness, stacked), rest)
        swept = np.minimum(_ceil(rest, thickness) / length, 1)
        all_matrices = self.batch * self.parts
        cut, swept = (matrices + levels / stacked) / all_matrices, (matrices + swept) / all_matrices
        cut_in_runs = np.clip(first / (all_matrices * stacked), done / tiles, done > 0)
        # Runs start at this many different places along a strip.
        starts = np.minimum(
            cores / np.gcd(np.int64(all_matrices * stacked), np.int64(cores)), length
        )
        swept_in_runs = np.clip(done / cores * starts / (length * all_matrices), done / tiles, 1)
        cut, swept = np.where(in_runs, cut_in_runs, cut), np.where(in_runs, swept_in_runs, swept)

        def cold(strides: Strides, size: float, is_cut: Array, packed: Array) -> Array:
            read = np.where(is_cut, cut, swept)
            if not strides.batch and not self.problem.grouped_along:  # All batches share it.
                read = read * self.batch
            in_l2 = packed & (2 * size < self.chip.l2_bytes)
            return np.diff(np.minimum(read, 1), axis=0) * size * ~in_l2

        cold_a = cold(self.problem.a, self.a_bytes, ~self.along_n, self.packs_a)
        cold_b = cold(self.problem.b, self.b_bytes, self.along_n, self.packs_b)
        a_tile = self.height / self.down * self.depth * self.size
        b_tile = self.problem.n / self.across * self.depth * self.size
        # Each band turns back over what the last one read, and finds as much as L2 could keep.
        swept_tile = np.where(self.along_n, a_tile, b_tile)
        sweeping = np.where(in_runs, np.minimum(stacked, cores), thickness)
        per_band = length * (swept_tile + sweeping * written)
        per_band += sweeping * (a_tile + b_tile - swept_tile)
        evicted = np.maximum(0, 1 - self.chip.l2_bytes / per_band)
        read_again = counts[2:] * swept_tile / thickness * evicted * (stacked > thickness)
        cold_a[2:] += read_again * self.along_n
        cold_b[2:] += read_again * ~self.along_n

        # Stream-K's cores read a tile at different times, unless their ranges of k happen to agree.
        of_tail = np.minimum(self.left_over * (a_tile + b_tile), self.a_bytes + self.b_bytes)
        apart = 1 - np.gcd(np.int64(self.left_over), np.int64(cores)) / np.maximum(
            self.left_over, 1
        )
        lost = self.streams * apart * np.maximum(0, 1 - self.chip.l2_bytes / np.maximum(of_tail, 1))
        again = lost * (self.left_over * (a_tile + b_tile) - of_tail)
        cold_a[0] += again * (tiles < cores)
        cold_a[3] += again * (tiles > cores)

        is_later = np.array([[0], [1], [1], [1]])
        reloading = np.array([tiles > 0, tiles > 0, tiles < 0, reloads > turns[1]])
        a_share = np.maximum(reloading | ~self.keeps_a, self.still_loaded)
        b_share = reloading | ~self.keeps_b

        # How many cores read a tile of the cut operand at once, and one of the swept operand.
        along_band = np.where(in_runs, first / (all_matrices * stacked), first / thickness)
        across_band = np.where(in_runs, np.minimum(first / starts, stacked), thickness)
        along_band = np.minimum(along_band, length)

        def own_share(is_cut: Array) -> Array:
            sharers = np.maximum(np.where(is_cut, along_band, across_band), 1)
            return np.where(self.staggers, _ceil(self.steps, sharers) / self.steps, 1)

        own_a, own_b = own_share(~self.along_n), own_share(self.along_n)

        def burst(share: Array) -> Burst:
            size = cold_a * np.minimum(share / own_a, 1) + cold_b * np.minimum(share / own_b, 1)
            return Burst(size, share)

        def missed(cold: Array, resident: Array) -> Array:
            """The turns in which an operand's tiles come from HBM."""
            streamed = np.minimum(cold / np.maximum(cold[0], 1), turns)
            return np.where(resident, turns * reloading, streamed)

        missed_a = missed(cold_a, self.keeps_a) * own_a * a_tile * ~self.packs_a
        missed_b = missed(cold_b, self.keeps_b) * own_b * b_tile * ~self.packs_b
        missed_b *= ~self._is_one_stretch()  # Only a strided read waits for each line.
        # The cores reload at different times, so L2 sees the mean.
        kept = a_tile * self.keeps_a * (1 - self.still_loaded) + b_tile * self.keeps_b
        kept = is_later * (1 - 1 / length) * kept
        # A wave's results leave while the next one is computed.
        stored = np.diff(np.maximum(_round_up(done, cores) - cores, 0), axis=0)
        ring = 2 * area * self.sum_size * self.uses_ring
        conflicting = a_tile * (self._conflicts(self.problem.a) & ~self.packs_a)
        conflicting += b_tile * (
            self._conflicts(self.problem.b) & ~self.packs_b & (not self.b_in_fractals)
        )
        return Waves(
            is_later=is_later,
            turns=turns,
            a_share=a_share,
            b_share=b_share,
            missed_lines=(missed_a + missed_b) / LINE_BYTES,
            l2_bytes=counts * (a_tile + b_tile - kept) + stored * (written + ring),
            carried=is_later
            * self.carried
            / self.steps
            * np.maximum(1 - cores / (thickness * length), 0),
            conflicting=conflicting / (a_tile + b_tile),
            hbm_bytes=cold_a + cold_b + stored * written,
            bypassing_bytes=cold_b * self.bypasses,
            a_burst=burst(own_a),
            b_burst=burst(own_b),
        )

    def _conflicts(self, strides: Strides) -> bool:
        pitch = max(strides.row, strides.column) * self.size
        return self.chip.arch == ATLAS_A2 and pitch % CONFLICTING_PITCH_BYTES == 0

    def _extras(self) -> tuple[int, int]:
        """How many more operands a vector core reads, and their bytes for each output."""
        problem, fusion = self.problem, self.fusion
        extras = [(each.dtype, each.strides) for each in fusion.inputs]
        rows = len(problem.extras) - fusion.quantises
        rows += sum(bool(x.bias) + bool(x.extra(Role.SCALE)) for x in fusion.matmuls[1:])
        extras += [(DType.FLOAT32, Strides(0, 0, 0))] * rows * (problem.dtype not in FP8_DTYPES)
        if problem.bias and adds_bias(problem) and needs_epilogue(problem):
            extras.append((problem.dtype, problem.bias))
        return len(extras), sum(dtype.itemsize for dtype, at in extras if at.row and at.column)

    def _epilogue(
        self, elements: Array, chunks: Array, parts: Array, sum_size: Array
    ) -> VectorWork:
        problem, (extras, extra_bytes) = self.problem, self._extras()
        passes = 2 * (parts - 1) + vector_cycles(self.fusion)
        passes += 6 * (problem.dtype is DType.INT8) + 4 * needs_epilogue(problem)
        chunks = np.ceil(chunks)
        return VectorWork(
            chunks=chunks,
            reads=chunks * (parts + extras),
            read_bytes=elements * (parts * sum_size + extra_bytes),
            operations=elements * passes,
            written_bytes=elements * self.out_size,
        )

    def _adding(self, parts: Array, cores: Array) -> Adding:
        """The second phase of split-K or stream-K, on the cube cores."""
        problem = self.problem
        width = np.where(self.streams, self.columns, min(problem.n, _ADDED_COLUMNS))
        split = self.is_split * float(self.batch * problem.m * _ceil(problem.n, _ADDED_COLUMNS))
        rows = self.on_cube * _ceil(split + self.streams * self.left_over * self.rows, cores)
        floats = _round_up(parts, 8) * _round_up(width)
        products = FRACTAL * floats * FLOAT32_SLOWDOWN[self.chip.arch.number]
        return Adding(rows, products, 4 * floats, parts * _ceil(4 * width, LINE_BYTES))

    def _reduce(self, parts: Array, vectors: Array) -> VectorWork:
        """The same on the vector cores."""
        problem = self.problem
        width = np.where(self.streams, self.columns, min(problem.n, 256))
        height = np.maximum(_CHUNK // (np.ceil(parts) * np.where(self.streams, width, 256)), 1)
        strip = _ceil(self.rows * self.left_over, vectors)
        split = _ceil(self.batch * _ceil(problem.m, height) * _ceil(problem.n, 256), vectors)
        chunks = np.where(self.streams, _ceil(strip, height), split) * self.adds_on_vectors
        rows = np.where(self.streams, strip * (chunks > 0), chunks * np.minimum(height, problem.m))
        job = self._epilogue(rows * width, chunks, parts, 4)
        outputs = self.streams * self.left_over * self.rows * self.columns
        outputs = outputs + self.is_split * float(self.batch * problem.m * problem.n)
        return job._replace(hbm_bytes=outputs * self.out_size)

    def _packed_bytes(self) -> Array:
        return self.packs_a * self.a_bytes + self.packs_b * self.b_bytes

    def _repack(self) -> VectorWork:
        size = self._packed_bytes() * (self.lead == 0)
        chunks = _ceil(size, _REPACK_CHUNK_BYTES * self.chip.vector_cores)
        each = chunks * np.minimum(size, _REPACK_CHUNK_BYTES)
        # Rows are repacked for being unaligned, which takes about twice as long to read.
        return VectorWork(chunks, chunks, 2 * each, 0 * each, each, hbm_bytes=2 * size)
