"""Routes, headers and answers, written once for ASGI and WSGI."""
