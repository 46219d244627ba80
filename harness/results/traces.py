"""Writes one Perfetto trace for a case, with all its ranks on one timeline."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def combine(traces: Mapping[int, list[Event]]) -> list[Event]:
    """Give each rank's processes and flows numbers of their own, and start the clock at the first event."""
    start = min((e["ts"] for events in traces.values() for e in events if e.get("ph") == "X"), default=0)
    combined: list[Event] = []
    pids: dict[tuple[int, object], int] = {}
    for rank, events in sorted(traces.items()):
        labels = {e["pid"]: e["args"]["labels"] for e in events if e.get("name") == "process_labels"}
        used = {e["pid"] for e in events if e.get("ph") == "X" and e["pid"] in labels}
        for event in events:
            if event.get("pid") not in used or (event["ph"] == "M" and event["name"].startswith("process_")):
                continue
            if (rank, event["pid"]) not in pids:
                pid = pids[rank, event["pid"]] = len(pids) + 1
                title = {"name": f"rank {rank} {labels[event['pid']]}"}
                combined.append({"ph": "M", "name": "process_name", "pid": pid, "args": title})
            moved = event | {"pid": pids[rank, event["pid"]], "ts": max(0, event["ts"] - start)}
            if isinstance(event.get("id"), int):
                moved["id"] = event["id"] * 1024 + rank
            combined.append(moved)
    return combined


def write(folder: Path, nodeid: str, traces: Mapping[int, list[Event]]) -> None:
    stem = re.sub(r"[^\w.-]+", "_", nodeid, flags=re.ASCII).strip("_.")[-160:]
    digest = hashlib.sha256(nodeid.encode(errors="replace")).hexdigest()[:8]  # Two ids may have one stem.
    (folder / f"{stem}-{digest}.json").write_text(json.dumps({"traceEvents": combine(traces), "case": nodeid}))
