"""The agreement of two classifiers, on chosen probabilities."""

import math

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from mpexp.engine.decisions import Decisions


def compared(reference, candidate, counted=None, are_logits=False):
    decisions, reference = Decisions(are_logits), np.array(reference)
    counted = np.ones(reference.shape[:-1], bool) if counted is None else np.array(counted)
    decisions.add(0, reference, np.array(candidate), counted)
    return decisions


def test_a_near_tie_that_flips_is_no_disagreement():
    decisions = compared([[0.55, 0.45], [0.7, 0.3], [0.9, 0.1], [0.2, 0.8]], [[0.4, 0.6]] * 2 + [[0.6, 0.4], [0, 1]])
    assert (decisions.ties, decisions.disagreement) == (1, 0.25)


def test_padding_is_not_counted():
    decisions = compared([[[0.9, 0.1], [0.9, 0.1]]], [[[0.9, 0.1], [0.1, 0.9]]], [[True, False]])
    assert (decisions.count, decisions.disagreement, decisions.divergence) == (1, 0, 0)


def test_the_divergence_is_the_rise_of_the_perplexity():
    exact, noise = np.random.default_rng(0).normal(size=(2, 50, 7))
    found = exact + 0.3 * noise + 100
    expected = math.expm1(entropy(softmax(exact, -1), softmax(found, -1), axis=-1).mean())
    assert compared(exact, found, are_logits=True).divergence == pytest.approx(expected, rel=1e-3)


def test_a_nan_counts_only_where_float32_has_none():
    assert compared([[0.9, 0.1]], [[math.nan, math.nan]]).divergence == math.inf
    assert compared([[math.nan, math.nan], [0.9, 0.1]], [[math.nan, math.nan], [0.9, 0.1]]).divergence == 0
