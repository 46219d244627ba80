"""Tells the controller about the ranks, no faster than it reads.

Events are sent at once. While the controller is slow, journals wait in their files and live output waits in its
pipes. So an event is never far back in the queue, and the queue stays small.
"""

from __future__ import annotations

from harness.model.messages import Done, Event, Exited, FromNode, Halted, Report, ToNode
from harness.supervisor.child import Child
from harness.supervisor.output import Output
from harness.supervisor.poller import Poller
from harness.wire import Wire

_JOURNAL_PIECE = 1 << 15  # About 2,000 operations, which take the controller a few milliseconds.
_LAST_JOURNAL_PIECE = 1 << 17  # For a rank that has ended. Its job has failed, so the rest can be dropped.


class Reporter:
    def __init__(self, controller: Wire[ToNode, FromNode], poller: Poller) -> None:
        self._controller, self._poller = controller, poller
        self._behind: set[Child] = set()  # The ranks whose journals have yet to catch up with their events.

    def event(self, child: Child, event: Event) -> None:
        """Send the event, with as much of the journal that leads up to it as there is room for."""
        ends, most = isinstance(event, Halted | Exited), 0
        if not child.end_reported:
            child.mark_journal()
            has_room = not (self._controller.backlog or self._behind)
            most = _LAST_JOURNAL_PIECE if ends else _JOURNAL_PIECE if has_room else 0
        stdout, stderr = (child.stdout.take(), child.stderr.take()) if ends or isinstance(event, Done) else ("", "")
        child.end_reported |= ends
        self._send(child, event, most, stdout, stderr)

    def live_output(self, child: Child, output: Output) -> None:
        if self._controller.backlog:
            self._poller.pause(output.fd)
        elif lines := output.take_lines():
            self._send(child, None, 0, *((lines, "") if output is child.stdout else ("", lines)))

    def catch_up(self) -> bool:
        """Send some of what has had to wait. Return whether there is room to send more of it right away."""
        if self._controller.backlog:
            return False
        self._poller.resume_all()
        # The same fraction of each journal keeps the ranks about level in the ledger, and so keeps that small.
        unsent = sum(child.journal_unsent for child in self._behind)
        for child in list(self._behind):
            self._send(child, None, 1 + child.journal_unsent * _JOURNAL_PIECE // unsent)
        return bool(self._behind) and not self._controller.backlog

    def _send(self, child: Child, event: Event | None, most: int, stdout: str = "", stderr: str = "") -> None:
        journal = child.take_journal(most)
        behind = child.journal_unsent > 0
        if behind and not child.end_reported:
            self._behind.add(child)
        else:
            self._behind.discard(child)
        self._poller.post(self._controller, Report(child.crew, child.rank, event, journal, behind, stdout, stderr))
