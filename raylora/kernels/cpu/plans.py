"""A step's rows as the LoRA and attention kernels take them: tiles and pieces."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from raylora.kernels.cpu.bank import InPlaceBank
from raylora.kernels.cpu.lora import LORA_TILE_ROWS
from raylora.kernels.operands import BASE_SLOT, Segments, Sequences
from raylora.kernels.tiling import cut, spread

# Query tokens in one attention task. Without a cache each task transposes the keys anew.
_PIECE_TOKENS = {True: 64, False: 512}


@dataclass(frozen=True)
class LoRAPlan:
    rows: int
    tiles: torch.Tensor
    count: int
    max_rank: int

    @cached_property
    def tables(self) -> np.ndarray:
        """For each row, the address of its adapter's table, or 0."""
        first_rows, rows, addresses = self.tiles.numpy().T
        tiles, within = spread(rows)
        tables = np.zeros(self.rows, np.int64)
        tables[first_rows[tiles] + within] = addresses[tiles]
        return tables


@dataclass(frozen=True)
class AttentionPlan:
    pieces: torch.Tensor
    longest: int
    # Each token's span and position, and the block tables that `pieces` points into.
    spans: np.ndarray
    positions: np.ndarray
    block_tables: np.ndarray | None
    places: dict[int, torch.Tensor]

    @property
    def tokens(self) -> int:
        return len(self.spans)

    @cached_property
    def tasks(self) -> tuple[int, int]:
        """The pieces' address and count."""
        return self.pieces.data_ptr(), len(self.pieces)

    def locate(self, block_size: int) -> int:
        """The address of each token's place in the cache."""
        if block_size not in self.places:
            assert self.block_tables is not None
            blocks, within = np.divmod(self.positions, block_size)
            places = self.block_tables[self.spans, blocks] * block_size + within
            self.places[block_size] = torch.from_numpy(places)
        return self.places[block_size].data_ptr()


def tile_rows(segments: Segments, bank: InPlaceBank) -> LoRAPlan:
    lengths = segments.lengths.astype(np.int64)
    adapted = segments.slots != BASE_SLOT
    if not adapted.any():
        return LoRAPlan(int(lengths.sum()), torch.empty(0, 3, dtype=torch.int64), 0, bank.max_rank)
    tables = np.array([bank.addresses[slot] for slot in segments.slots[adapted].tolist()], np.int64)
    runs, starts, rows = cut(lengths[adapted], LORA_TILE_ROWS)
    first_rows = (np.cumsum(lengths) - lengths)[adapted][runs] + starts
    tiles = np.stack([first_rows, rows, tables[runs]], axis=1)
    return LoRAPlan(int(lengths.sum()), torch.from_numpy(tiles), len(tiles), bank.max_rank)


def cut_spans(sequences: Sequences) -> AttentionPlan:
    lengths, cached = sequences.query_lens.astype(np.int64), sequences.cached_lens
    paged = sequences.block_tables is not None
    tables, addresses = None, np.zeros(len(lengths), np.int64)
    if sequences.block_tables is not None:
        tables = np.ascontiguousarray(sequences.block_tables, np.int64)
        addresses += tables.ctypes.data + np.arange(len(lengths)) * tables.shape[1] * 8
    runs, starts, rows = cut(lengths, _PIECE_TOKENS[paged])
    first_rows, totals = np.cumsum(lengths) - lengths, lengths + cached
    place, seen = (first_rows[runs] + starts, rows, cached[runs] + starts), totals[runs]
    pieces = np.stack([*place, seen, addresses[runs]], axis=1)
    pieces = pieces[np.argsort(-rows * seen, kind="stable")]
    spans = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(spans)) + (cached - first_rows)[spans]
    table = torch.from_numpy(np.ascontiguousarray(pieces))
    return AttentionPlan(table, int(totals.max()), spans, positions, tables, {})
