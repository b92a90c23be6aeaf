"""The corners of ASGI, with no framework in between."""

from hashlib import sha256

import anyio
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.websockets import WebSocket

from .stage import TICK

START = {"type": "http.response.start", "status": 200, "headers": []}


def build(stage):
    async def hold(name):
        with stage.running(name):
            while stage.holds(name):
                await anyio.sleep(TICK)

    async def app(scope, receive, send):
        if scope["type"] == "websocket":
            websocket = WebSocket(scope, receive, send)
            await websocket.accept()
            await websocket.send_text((await websocket.receive_text()).upper())
            return await websocket.close(4001)
        request, response = Request(scope, receive), Response()
        match scope["path"][1:]:
            case "other":
                await hold(request.query_params["name"])
            case "request":
                body = sha256(await request.body()).hexdigest()
                response = JSONResponse([request.headers.items(), sorted(scope), body])
            case "stream":
                response = StreamingResponse(iter([b"one", b"", b"two"]))
            case "file":
                response = FileResponse(stage.directory / "file")
            case "empty":
                response = Response(status_code=204)
            case "own-500":
                response = Response("mine", 500)
            case "background":
                response = Response(background=BackgroundTask(stage.note, "background", "done"))
            case "afterwards":
                response = Response(background=BackgroundTask(hold, request.query_params["name"]))
            case "whole-early":
                query = request.query_params
                length = [(b"content-length", query["length"].encode())] if "length" in query else []
                await send({**START, "status": int(query["status"]), "headers": length})
                if "text" in query:
                    await send({"type": "http.response.body", "body": query["text"].encode(), "more_body": True})
                await hold("answered")
                await send({"type": "http.response.body"})
                return stage.note("background", "done")
            case "trailers":
                await send({**START, "trailers": True})
                await send({"type": "http.response.body", "body": b"whole"})
                return await send({"type": "http.response.trailers", "headers": [(b"checksum", b"7")]})
            case "hint":
                await send({"type": "http.response.early_hint", "links": [b"</style.css>; rel=preload"]})
                if "held" in request.query_params:
                    await hold("hint")
                response = Response(await request.body())
            case "raise-late":
                await send(START)
                await send({"type": "http.response.body", "body": b"half", "more_body": True})
                await hold("raise-late")
                raise RuntimeError("late")
            case "raise":
                raise RuntimeError("early")
        await response(scope, receive, send)

    return app
