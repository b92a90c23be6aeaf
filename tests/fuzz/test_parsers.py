"""Whole requests, and routes, made of the pieces that the parsers look for."""

from contextlib import closing

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from .growth import CASES
from .target import HEADERS, METHODS, PREFIXES, Target, check_route

SEEDED = settings(max_examples=300, deadline=None, database=None)


def pieces(*words):
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=6).map("".join)


def on_the_wire(*words):
    return pieces(*words).map(str.encode) | st.binary(max_size=8)


@pytest.fixture(scope="module")
def target():
    with closing(Target()) as target:
        yield target


@seed(1)
@SEEDED
@given(
    method=st.sampled_from(METHODS),
    prefix=st.sampled_from(PREFIXES),
    path=st.just(b"") | on_the_wire("/", "1", "1.5", "-", "/x/", "/y/", "/edit", ":run", "\n"),
    query=on_the_wire("id=", "%69d=", "&", "%", "%ff", "format=json", "a" * 16),
    headers=st.lists(
        st.tuples(st.sampled_from(HEADERS), on_the_wire("t=", "1800000000", "000", ".", ",", "nan", "a" * 16)),
        max_size=3,
    ),
)
def test_any_request_gets_a_documented_answer(target, method, prefix, path, query, headers):
    target.check(method, prefix.encode() + path, query, headers)


@pytest.mark.parametrize("case", CASES)
def test_a_huge_request_gets_the_same_answer_under_both_protocols(target, case):
    under_asgi, under_wsgi = target.check("POST", *CASES[case](100_000))
    assert under_asgi == under_wsgi


@seed(1)
@SEEDED
@given(
    route=pieces("/", "/a", "{x}", "{x:path}", "<int:x>", "<a(/):x>", "[", "]", "!", "\\", "\0", "\1", "*", "{", ">"),
    path=pieces("/", "/a", "1", "\n"),
)
def test_any_text_is_a_route_or_a_clear_error(route, path):
    check_route(f"/{route}", path)


def test_the_targets_reach_the_parsers(target):
    assert target.check("POST", b"/agent", b"", [("x-deadline-ms", b"0")]) == (408, 408)
    assert target.check("POST", b"/agent", b"", [("x-wait-id", b"short")]) == (400, 400)
    assert target.check("GET", b"/status", b"id=short", []) == (400, 400)
    assert [check_route("/{x:int}", "/1"), check_route("/{x:int}", "/a"), check_route("/{", "/")] == [True, False, None]
