"""Messages are checked, arrive whole, and never make their sender wait."""

import socket

import pytest

from harness.model import messages as m
from harness.wire import BadMessage, Wire


@pytest.fixture
def ends():
    left, right = socket.socketpair()
    with left, right:
        yield Wire(left, m.FromNode), Wire(right, m.FromNode), left


def test_a_message_arrives_as_it_was_sent(ends):
    failure = m.Failure("call", 'a "file" named \udcff\n\u2028', where=("test_it.py", 3))
    ends[0].send(sent := m.Report(1, 2, failure, journal=bytes(range(256))))
    assert ends[1].receive() == sent


@pytest.mark.parametrize(
    "line", [b"\xff", b"[]", b'{"type":"Quit","status":0}', b'{"type":"Report","crew":0,"rank":"1"}', b"[" * 10_000]
)
def test_anything_else_is_refused(ends, line):
    ends[2].sendall(line + b"\n")
    with pytest.raises(BadMessage):
        ends[1].read()


def test_both_ends_can_flood_each_other_before_either_reads(ends):
    sent = [m.Report(0, n, stdout="x" * 100_000) for n in range(50)]
    got = {wire: [] for wire in ends[:2]}
    for wire in got:
        for message in sent:
            wire.post(message)
        assert wire.backlog
    for _ in range(1000):
        for wire, messages in got.items():
            wire.flush()
            messages += wire.read()
    assert list(got.values()) == [sent, sent]


def test_a_peer_that_is_silent_or_gone_is_an_error(ends):
    with pytest.raises(TimeoutError):
        ends[0].receive(timeout=0.01)
    ends[1].close()
    ends[0].post(m.Preloaded())
    with pytest.raises(ConnectionError):
        ends[0].read()
