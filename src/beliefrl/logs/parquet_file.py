"""Parquet files. A column of equally long lists counts as numbered columns."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beliefrl.errors import UsageError
from beliefrl.logs.source import BLOCK_ROWS, FACTS_KEY, Block, Source, facts_text, read_facts

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def open_parquet(path: Path) -> Source:
    with pq.ParquetFile(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        lists = [field.name for field in schema if isinstance(field.type, _LISTS)]
        first = next(file.iter_batches(1, columns=lists), None) if lists else None
    widths = {name: len(first[name][0].as_py() or [None]) if first else 1 for name in lists}
    entries: list[tuple[str, int | None]] = []
    for name in schema.names:
        entries += [(name, i) for i in range(widths[name])] if name in widths else [(name, None)]

    def blocks(positions: list[int]) -> Iterator[Block]:
        wanted, done = list(dict.fromkeys(entries[position][0] for position in positions)), 0
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for batch in file.iter_batches(BLOCK_ROWS, columns=wanted, use_threads=False):
                numbers, done = np.arange(len(batch)) + done + 1, done + len(batch)
                for name in widths.keys() & wanted:
                    odd = np.asarray(pc.list_value_length(batch[name])) != widths[name]
                    if odd.any():
                        raise UsageError(
                            f"{path}, row {numbers[odd.argmax()]}, column {name} is empty, or "
                            "not as long as in the first row."
                        )
                yield numbers, {at: _column(batch, *entries[at]) for at in positions}

    return Source(
        name=str(path),
        header=[name if widths.get(name, 1) == 1 else f"{name}_{index}" for name, index in entries],
        most_rows=rows,
        blocks=blocks,
        facts=read_facts(str(path), (schema.metadata or {}).get(FACTS_KEY.encode())),
    )


def write_parquet(path: Path, batches: Iterator[Any], facts: dict[str, Any]) -> None:
    first = next(batches)
    schema = first.schema.with_metadata({FACTS_KEY: facts_text(facts)})
    with pq.ParquetWriter(path, schema, use_dictionary=["task"]) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _column(batch: Any, name: str, index: int | None) -> Any:
    return batch[name] if index is None else pc.list_element(batch[name], index)
