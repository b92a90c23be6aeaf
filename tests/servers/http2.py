"""An HTTP/2 connection without TLS, read only when the test asks."""

import json
import socket
from collections import defaultdict
from types import SimpleNamespace
from urllib.parse import urlencode

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection


class Http2:
    def __init__(self, connection):
        self._connection = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._h2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self._streams = defaultdict(lambda: SimpleNamespace(headers={}, body=b"", trailers={}, hints=[], end=None))
        self._h2.initiate_connection()
        self._flush()

    def send(self, path="/run", *, headers=(), body=None, **query):
        """Send a request, and give its stream's id. An empty body is left open for `upload`."""
        stream = self._h2.get_next_available_stream_id()
        head = {":method": "GET" if body is None else "POST", ":scheme": "http", ":authority": "localhost"}
        head |= {":path": f"{path}?{urlencode(query)}", **dict(headers)}
        self._h2.send_headers(stream, list(head.items()), end_stream=body is None)
        self._flush()
        self.upload(stream, body)
        return stream

    def upload(self, stream, body):
        """Send as much as the server takes before it ends the stream."""
        while body and not self._streams[stream].end:
            if size := min(self._h2.local_flow_control_window(stream), self._h2.max_outbound_frame_size):
                self._h2.send_data(stream, body[:size], end_stream=len(body) <= size)
                body = body[size:]
                self._flush()
            else:
                self._read()

    def reset(self, stream):
        self._h2.reset_stream(stream)
        self._flush()

    def response(self, stream):
        return self._read_until(stream, "end")

    def status(self, stream):
        return int(self._read_until(stream, "headers").headers[":status"])

    def json(self, stream):
        return json.loads(self.response(stream).body)

    def _read_until(self, stream, part):
        response = self._streams[stream]
        while not getattr(response, part):
            self._read()
        return response

    def _read(self):
        data = self._connection.recv(2**16)
        assert data, "the server closed the connection"
        for event in self._h2.receive_data(data):
            response = self._streams[getattr(event, "stream_id", 0)]
            match event:
                case events.InformationalResponseReceived():
                    response.hints.append(dict(event.headers)["link"])
                case events.ResponseReceived():
                    response.headers = dict(event.headers)
                case events.TrailersReceived():
                    response.trailers = dict(event.headers)
                case events.DataReceived():
                    response.body += event.data
                    self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case events.StreamEnded() | events.StreamReset():
                    response.end = response.end or type(event).__name__
        self._flush()

    def _flush(self):
        self._connection.sendall(self._h2.data_to_send())
