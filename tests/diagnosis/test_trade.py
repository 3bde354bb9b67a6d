"""The search along a coarse format's curve, on harms that are chosen."""

from types import SimpleNamespace

import pytest

from mpexp.diagnosis import trade
from mpexp.diagnosis.search import Found
from mpexp.report import Finding
from mpexp.settings import Policy


@pytest.fixture
def cheapest(monkeypatch):
    def cheapest(harms):
        """`harms` gives each layer's harm in margins, in the order of the rank."""

        def trial(policy):
            harm = sum(one for layer, one in harms.items() if layer not in policy.keep_float32)
            finding = Finding("predictions", "fail" if harm > 1 else "pass", "", harm, 1.0)
            evidence = SimpleNamespace(policy=policy, measurements=[])
            return SimpleNamespace(evidence=evidence, findings=[finding], culprits=(), harmless=harm <= 1)

        monkeypatch.setattr(trade, "quantized_shares", lambda _: dict.fromkeys(harms, 1 / len(harms)))
        trials = SimpleNamespace(outcome=trial, audit=trial, confirm=trial)
        return trade.Trade(Found([], trial(Policy("int8"))), trials).cheapest().wide

    return cheapest


def test_layers_are_left_out_in_the_order_of_their_rank(cheapest):
    assert cheapest({"a": 0.9, "b": 0.7, "c": 0.5, "d": 0.4, "e": 0.3, "f": 0.2}) == ["a", "b", "c"]


def test_a_layer_that_holds_most_of_the_harm_goes_first_whatever_its_rank(cheapest):
    assert cheapest({"a": 0.6, "b": 0.2, "c": 0.2, "d": 0.1, "e": 15, "f": 0.1}) == ["e", "a"]


def test_every_layer_may_be_needed(cheapest):
    assert sorted(cheapest({"a": 2, "b": 2, "c": 9})) == ["a", "b", "c"]
