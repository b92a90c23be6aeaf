"""The corners of WSGI, with no framework in between."""

import sys
from hashlib import sha256
from itertools import islice
from urllib.parse import parse_qs

from werkzeug.wsgi import ClosingIterator, wrap_file

from tidegate import Overloaded, current_ticket

TEXT = [("Content-Type", "text/plain")]


def build(stage):
    def lazy(start_response):
        start_response("200 OK", [*TEXT])
        yield from (b"one", b"", b"two")

    def fail_late():
        yield b"half"
        stage.hold("raise-late")
        raise RuntimeError("late")

    def work_on():
        with stage.running("answered"):
            stage.hold("answered")
        stage.note("background", "done", remaining=current_ticket().remaining())

    def whole_early():
        yield b"whole"
        work_on()

    def app(environ, start_response):
        case, upload = environ["PATH_INFO"][1:], environ["wsgi.input"]
        if case == "stream":
            return lazy(start_response)
        if case == "raise":
            raise RuntimeError("early")
        if case == "overloaded":
            raise Overloaded
        if case == "empty":
            start_response("204 No Content", [])
            return []
        if case in ("whole-early", "afterwards"):
            start_response("200 OK", [*TEXT, ("Content-Length", "5")])
            return whole_early() if case == "whole-early" else ClosingIterator([b"whole"], work_on)
        write = start_response("500 Mine" if case == "own-500" else "200 OK", [*TEXT])
        match case:
            case "other":
                with stage.running(name := parse_qs(environ["QUERY_STRING"])["name"][0]):
                    stage.hold(name)
            case "request":
                headers = sorted(item for item in environ.items() if item[0].startswith("HTTP_"))
                body = upload.read(int(environ.get("CONTENT_LENGTH") or 0))
                return [repr([headers, sha256(body).hexdigest()]).encode()]
            case "input":
                pieces = [upload.read(0), upload.read(3), upload.readline(), upload.readline(2), *islice(upload, 2)]
                extras = [hasattr(upload, name) for name in ("seek", "tell", "fileno", "close")]
                return [repr([pieces, extras, sha256(upload.read()).hexdigest(), upload.read(1)]).encode()]
            case "readlines":
                return [sha256(b"|".join(upload.readlines())).hexdigest().encode()]
            case "write":
                write(b"one")
                write(b"two")
            case "endless-write":
                while stage.holds(case):
                    write(bytes(8192))
            case "tuple":
                return (b"whole",)
            case "file":
                return wrap_file(environ, open(stage.directory / "file", "rb"))
            case "background":
                return ClosingIterator([b"whole"], lambda: stage.note("background", "done"))
            case "second-thoughts":
                try:
                    raise RuntimeError("handled")
                except RuntimeError:
                    start_response("500 Sorry", [*TEXT], sys.exc_info())
            case "raise-late":
                return fail_late()
        return [b"whole"]

    return app
