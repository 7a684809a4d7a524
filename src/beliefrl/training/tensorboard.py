"""The metrics again, as TensorBoard events."""

import time
from pathlib import Path

from beliefrl.store.files import writing
from beliefrl.store.metrics import Row


def write_events(folder: Path, start_frames: int, rows: list[tuple[float, Row]]) -> None:
    """One file for the (time, row) pairs since the checkpoint at `start_frames`.

    A resumed run writes the same file again, so no step shows twice. The writing is synchronous
    because a full disk would kill the thread of tensorboardX's own writer, and leave us waiting.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    path = folder / f"events.out.tfevents.{start_frames:012d}"
    events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
    for when, row in rows:
        values = [Summary.Value(tag=name, simple_value=x) for name, x in row.items() if "/" in name]
        events.append(Event(wall_time=when, step=int(row["frames"]), summary=Summary(value=values)))
    with writing(path):
        folder.mkdir(exist_ok=True)
        writer = RecordWriter(str(path.resolve()))
        try:
            for event in events:
                writer.write(event.SerializeToString())
        finally:
            writer.close()
