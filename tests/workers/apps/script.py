"""Starts uvicorn from Python. Each worker imports this module again, before it knows that it is a worker."""

import sys

import uvicorn

from .asgi import app  # noqa: F401

if __name__ == "__main__":
    uvicorn.run("tests.workers.apps.asgi:app", port=int(sys.argv[1]), workers=2, access_log=False)
