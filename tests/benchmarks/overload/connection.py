"""The least HTTP client that will do: a full one would take the CPU from the servers that it measures."""

import asyncio

from httptools import HttpResponseParser


class Connection(asyncio.Protocol):
    _answer = None
    _retry_after = None

    def ask(self, request):
        """A future of the response's status and its `retry-after-ms` in seconds, if any."""
        self._answer = asyncio.get_running_loop().create_future()
        self._retry_after = None
        if self.is_open():
            self._transport.write(request)
        else:
            self.connection_lost(None)
        return self._answer

    def is_open(self):
        return not self._transport.is_closing()

    def close(self):
        self._transport.close()

    def connection_made(self, transport):
        self._transport = transport
        self._parser = HttpResponseParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError("closed without an answer"))

    def on_header(self, name, value):
        if name.lower() == b"retry-after-ms":
            self._retry_after = float(value) / 1000

    def on_message_complete(self):
        if not self._parser.should_keep_alive():
            self.close()
        if self._answer and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), self._retry_after))
