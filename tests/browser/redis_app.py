"""A status page whose gate is in the Redis at `STORE`."""

import os

from starlette.applications import Starlette

from tidegate import Gate, protect

app = Starlette()
protect(app, Gate(2, routes=["POST /ask"], store=os.environ["STORE"]), status_path="/status")
