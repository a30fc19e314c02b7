"""The real `wandb`, offline and with no connection but to its own service; and what it and TensorBoard have written."""

import json
import os
import struct
from contextlib import contextmanager
from pathlib import Path

_BLOCK, _HEADER = 32768, 7  # of LevelDB's log format, which a .wandb file has


def keep_wandb_offline(folder):
    """Call this before `import wandb`. Its machine statistics are off too, since they ask cloud metadata services."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
    os.environ.update({f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")})
    os.environ.update({f"WANDB_{name}DIR": str(folder) for name in ("", "CONFIG_", "DATA_", "CACHE_", "ARTIFACT_")})


@contextmanager
def wandb_run(folder):
    keep_wandb_offline(folder)
    import wandb

    Path(folder).mkdir(exist_ok=True)
    with wandb.init(dir=folder) as run:
        assert run.offline and run.settings.x_disable_stats and run.settings.x_disable_machine_info
        yield run


def wandb_records(folder, kind):
    """The records of one kind, such as "history" or "artifact", of the one run under `folder`."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, parts, records = path.read_bytes(), _HEADER, b"", []
    while at + _HEADER <= len(data):
        if _BLOCK - at % _BLOCK < _HEADER:
            at += _BLOCK - at % _BLOCK
            continue
        _, length, place = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + _HEADER : at + _HEADER + length], at + _HEADER + length
        if place in (1, 4):  # a whole record, or its last part
            records.append(Record.FromString(parts))
            parts = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_history(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in wandb_records(folder, "history")
    ]


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()
