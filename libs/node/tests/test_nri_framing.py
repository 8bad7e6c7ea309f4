import asyncio
import struct
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayplan.node.nri import framing
from bayplan.node.nri.connection import CallError, _respond, converse
from bayplan.node.nri.framing import Decoder, Message, ProtocolError, encode
from bayplan.wire import nri_pb2 as nri
from bayplan.wire import ttrpc_pb2 as ttrpc

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
messages = st.builds(
    Message,
    st.sampled_from([1, 2]),
    st.integers(0, 2**32 - 1),
    st.integers(0, 255),
    st.builds(lambda part, times: part * times, st.binary(max_size=40), st.integers(0, 300)),
)


def frame(channel, payload):
    return struct.pack(">II", channel, len(payload)) + payload


@quick
@given(st.lists(messages, max_size=5), st.integers(1, 5000))
def test_messages_survive_being_cut_anywhere(sent, step):
    data, decoder = b"".join(map(encode, sent)), Decoder()
    pieces = (data[at : at + step] for at in range(0, len(data), step))
    assert [message for piece in pieces for message in decoder.feed(piece)] == sent


@quick
@given(st.lists(messages, min_size=1, max_size=3), st.data())
def test_damaged_bytes_give_messages_or_a_protocol_error(sent, data):
    damaged = bytearray(b"".join(map(encode, sent)))
    for _ in range(data.draw(st.integers(1, 4))):
        damaged[data.draw(st.integers(0, min(len(damaged) - 1, 60)))] = data.draw(
            st.integers(0, 255)
        )
    with suppress(ProtocolError):
        received = Decoder().feed(bytes(damaged))
        assert sum(len(message.body) + 10 for message in received) <= len(damaged)


@quick
@given(st.sampled_from(["CreateContainer", "Synchronize", "StateChange", "Other"]), st.binary())
def test_any_payload_is_answered_or_drops_the_connection(method, payload):
    async def answer(method, request):
        return nri.Empty()

    call = ttrpc.Request(service="nri.pkg.api.v1alpha1.Plugin", method=method, payload=payload)
    with suppress(ProtocolError):
        response = asyncio.run(_respond(call.SerializeToString(), answer))
        assert response.status.code == (12 if method == "Other" else 0)


def test_the_two_channels_are_reassembled_apart():
    one, two = (struct.pack(">IIBB", 3, 7, 1, 0) + body for body in (b"one", b"two"))
    data = frame(1, one[:4]) + frame(2, two[:11]) + frame(1, one[4:]) + frame(2, two[11:])
    assert Decoder().feed(data) == [Message(1, 7, 1, b"one"), Message(2, 7, 1, b"two")]


def test_a_long_message_goes_as_4096_bytes_and_then_the_rest():
    data = encode(Message(1, 1, 2, bytes(100_000)))
    assert struct.unpack_from(">II", data) == (1, 4096)
    assert struct.unpack_from(">II", data, 8 + 4096) == (1, 100_010 - 4096)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (struct.pack(">II", 1, 2**31), "passes the limit"),
        (frame(1, struct.pack(">IIBB", framing.MAX_STREAMED_BYTES + 1, 1, 1, 0)), "the limit"),
        (frame(2, struct.pack(">IIBB", framing.MAX_MESSAGE_BYTES + 1, 1, 2, 0)), "the limit"),
        (frame(1, struct.pack(">IIBB", 5 << 20, 1, 1, 0) + b"\x0f\x00"), "cannot be read"),
        (frame(3, b"x"), "channel 3"),
    ],
)
def test_a_bad_header_is_refused_before_its_payload_is_awaited(data, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        Decoder().feed(data)


def test_a_call_of_any_size_is_read_in_little_memory_and_keeps_what_the_plugin_reads():
    bulk, ours = {"example.com/config": "x" * 250_000}, {"bayplan.dev/exclusive-cpus": "true"}
    env = ttrpc.Request(payload=bytes(250_000)).SerializeToString().replace(b"\x1a", b"\x42", 1)
    sent = nri.SynchronizeRequest(more=True)
    for number in range(110):
        sent.pods.add(id=f"p{number}", annotations=bulk | ours, labels=bulk)
        sent.containers.add(id=f"c{number}", annotations=bulk).MergeFromString(env)
    call = ttrpc.Request(method="Synchronize", payload=sent.SerializeToString(), timeout_nano=2)
    body = call.SerializeToString()
    data = frame(1, struct.pack(">IIBB", len(body), 3, 1, 0) + body) + encode(
        Message(1, 5, 1, b"a")
    )
    assert len(data) > 100 << 20

    decoder, pieces = Decoder(ours), range(0, len(data), 1 << 16)
    tracemalloc.start()
    first, second = (m for at in pieces for m in decoder.feed(data[at : at + (1 << 16)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    received = nri.SynchronizeRequest.FromString(ttrpc.Request.FromString(first.body).payload)
    assert [(pod.id, pod.annotations) for pod in received.pods] == [(p.id, ours) for p in sent.pods]
    assert [each.id for each in received.containers] == [each.id for each in sent.containers]
    assert (received.more, second, peak < 4 << 20) == (True, Message(1, 5, 1, b"a"), True)


async def test_a_refused_registration_gives_the_runtimes_reason(short_tmp):
    async def refuse(reader, writer):
        await reader.read(1000)
        body = ttrpc.Response(status=ttrpc.Status(code=2, message="bad index")).SerializeToString()
        writer.write(encode(Message(2, 1, 2, body)))
        writer.close()

    async def answer(method, request):
        raise CallError("nothing should be asked")

    async with await asyncio.start_unix_server(refuse, short_tmp / "nri.sock"):
        with pytest.raises(ProtocolError, match="refused the plugin: bad index"):
            await converse(short_tmp / "nri.sock", answer, name="test", index="99")
