"""Trades the harm of a coarse format against its share of the model, by leaving layers out in order of rank."""

import math
from collections import defaultdict
from dataclasses import replace

from mpexp.diagnosis.search import Found, Trial
from mpexp.diagnosis.trials import Diagnosis, SearchEnded, Trials, pinned
from mpexp.engine.accounting import quantized_shares
from mpexp.report import TradePoint
from mpexp.settings import Policy

Layers = list[str]
OF_THE_OUTCOME = {"predictions": 0.0, "metrics": 0.0, "loss_curve": 1.0}
"""The checks that have a margin, each with the value that its findings have without any harm."""


class Trade:
    """It starts from `failed`, whose `wide` pins stay."""

    def __init__(self, failed: Found, trials: Trials) -> None:
        self._failed, self._trials, self._evidence = failed, trials, failed.diagnosis.evidence
        self._shares = quantized_shares(self._evidence)
        self._order = ranked_layers(failed.diagnosis, self._shares)
        self._points: dict[frozenset[str], TradePoint] = {frozenset(): self._point([], failed.diagnosis)}
        self.cut_short: str | None = None

    @property
    def curve(self) -> tuple[TradePoint, ...]:
        return tuple(sorted(self._points.values(), key=lambda point: (-point.share, point.left_out)))

    def cheapest(self) -> Found | None:
        """Gives the audit of the point that leaves least out and holds. That may be the one that leaves all out."""
        try:
            count = self._fewest_first(self._trials.outcome, 0, len(self._order))
            layers = self._order[:count]
            if count > 1 and self._last_held_most(layers):
                # The rank is only an estimate. With this layer first, those that came before it may not be needed.
                self._order[:count] = [layers[-1], *layers[:-1]]
                count = self._fewest_first(self._trials.outcome, 0, count)
                layers = self._order[:count]
            if not self._holds(layers, self._trials.confirm):
                layers = self._order[: self._fewest_first(self._trials.audit, count, len(self._order))]
        except SearchEnded as ended:
            self.cut_short = str(ended)
            holding = [sorted(layers) for layers, point in self._points.items() if point.holds]
            layers = min(holding, key=self._share_of, default=[])
        if not layers or not self._holds(layers, self._trials.confirm):
            return None
        diagnosis = self._trials.confirm(self._without(layers))
        if self._evidence.policy.precision.is_for_serving:
            return Found([*self._failed.wide, *layers], diagnosis)
        return Found(self._failed.wide, diagnosis, tuple(layers))

    def _fewest_first(self, trial: Trial, failing: int, holding: int) -> int:
        """Bisects for the count of layers to leave out. It begins with one more, since one layer is often enough."""
        count = failing + 1
        while failing < count < holding:
            if self._holds(self._order[:count], trial):
                holding = count
            else:
                failing = count
            count = (failing + holding) // 2
        return holding

    def _last_held_most(self, layers: Layers) -> bool:
        """Tells whether most of the excess harm was still there with all but the last of these layers left out."""
        before = self._points[frozenset(layers[:-1])]
        return before.harm > (self._points[frozenset()].harm + 1) / 2

    def _holds(self, layers: Layers, trial: Trial) -> bool:
        diagnosis = trial(self._without(layers))
        point, earlier = self._point(layers, diagnosis), self._points.get(frozenset(layers))
        # An audit stops at its first fault, and may not have measured the outcome by then.
        self._points[frozenset(layers)] = replace(point, harm=earlier.harm) if earlier and not point.holds else point
        return point.holds

    def _without(self, layers: Layers) -> Policy:
        policy = self._evidence.policy
        return pinned(policy, layers) if policy.precision.is_for_serving else pinned(policy, (), layers)

    def _share_of(self, layers: Layers) -> float:
        return sum(self._shares[where] for where in layers)

    def _point(self, layers: Layers, diagnosis: Diagnosis) -> TradePoint:
        left = self._share_of([where for where in self._order if where not in layers])
        return TradePoint(len(layers), left, harm_in_margins(diagnosis), diagnosis.harmless)


def ranked_layers(failed: Diagnosis, shares: dict[str, float]) -> Layers:
    """The culprits come first. The others follow by what their error costs the loss, for each share that they save."""
    costs: dict[str, float] = defaultdict(float)
    for replay in failed.evidence.measurements:
        costs[replay.where] += replay.cost
    least = min(filter(None, shares.values()), default=1.0)
    blamed = {culprit.where for culprit in failed.culprits}
    return sorted(shares, key=lambda where: (where not in blamed, -costs[where] / max(shares[where], least)))


def harm_in_margins(diagnosis: Diagnosis) -> float:
    """Gives the worst measure of the outcome as a multiple of its margin. One that only warns is left out."""
    harms = [0.0]
    for finding in diagnosis.findings:
        none = OF_THE_OUTCOME.get(finding.check)
        if none is not None and finding.status in ("pass", "fail") and finding.value is not None and finding.limit:
            harms.append((finding.value - none) / (finding.limit - none) if finding.limit > none else math.inf)
    return max(harms)
