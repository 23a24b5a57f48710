import json
import struct

from tests.support.scripted_run import falling

BLOCK, HEADER = 32768, 7


def records(path):
    """The records of an offline run's file, which has the framing of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, payload = path.read_bytes(), HEADER, b""
    while (at := at + (-at % BLOCK if -at % BLOCK < HEADER else 0)) + HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        payload += data[at + HEADER : (at := at + HEADER + size)]
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(payload)
            payload = b""


def test_a_resumed_run_goes_on_in_the_same_wandb_run(scripted, track, tmp_path):
    key = "0123456789" * 4
    settings = {"project": "mine", "settings": {"api_key": key}}
    scripted.start().train(20)
    assert track("interrupted", wandb=settings) == []
    scripted.start(step=20).train(40).validate(1.5)
    assert track(wandb=settings) == []

    written = [
        record for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in records(path)
    ]
    runs = [record.run for record in written if record.HasField("run")]
    assert len(runs) >= 2 and len({run.run_id for run in runs}) == 1 and runs[0].project == "mine"
    assert key not in str(runs[0].config) and "optimizer" in str(runs[0].config)
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in written
    ]
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == [(step, falling(step)) for step in range(1, 41)]
    assert [(row["step"], row["val/loss"]) for row in rows if "val/loss" in row] == [(40, 1.5)]
