"""What the controller says while a case is still running."""

from __future__ import annotations

import sys

import pytest

from harness.wire import Message


class Console:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def say(self, line: str) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is None or hasattr(self._config, "workerinput"):
            print(line, file=sys.stderr, flush=True)  # An xdist worker's stderr is the terminal.
        else:
            if self._config.get_terminal_writer().width_of_current_line:
                terminal.write("\n")
            terminal.write(line + "\n", flush=True)

    def waiting_for_gpus(self, who: str, count: int) -> None:
        self.say(f"harness: {who} is waiting for {count} GPU{'s' * (count > 1)}, leased by other runs or workers")

    def relay_output(self, message: Message) -> None:
        """Under -s, take the output out of a rank's message and show it now."""
        if self._config.getoption("capture", "no") == "no":
            text = message.pop("stdout", "") + message.pop("stderr", "")
            if text:
                self.say("\n".join(f"[rank {message['rank']}] {line}" for line in text.splitlines()))
