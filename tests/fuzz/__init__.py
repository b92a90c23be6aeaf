"""Arbitrary requests through both middlewares."""
