"""Searches for pins that remove a harm, of which none can be left out."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from mpexp.diagnosis.candidates import indicated, outermost, ranked
from mpexp.diagnosis.in_updates import is_of_update
from mpexp.diagnosis.trials import Diagnosis, SearchEnded, Trials, pinned
from mpexp.engine.subject import AuditedSubject
from mpexp.observations import NO_CAUSE, TRAIN_STEP
from mpexp.pins import FEW
from mpexp.report import Culprit
from mpexp.settings import Policy

Trial = Callable[[Policy], Diagnosis]
GROWTH = 4


@dataclass(frozen=True)
class Found:
    """Further pins, and what was seen with them."""

    wide: list[str]
    diagnosis: Diagnosis
    unquantized: tuple[str, ...] = ()


class Search:
    """It pins the culprits, or else goes by rank, and then drops what is not needed.

    Screenings decide wherever they show the harm, so that most searches train only once.
    """

    def __init__(self, failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> None:
        self._failed, self._trials, self._subject, self._policy = failed, trials, subject, failed.evidence.policy
        self.hope: list[str] = list(failed.cure)
        """The pins to confirm, should the time run out."""
        self.best: Found | None = None
        """The fewest pins with which a whole audit has shown no harm."""
        self.fails_in_float32: Diagnosis | None = None
        """What was seen with every layer pinned, if that failed too."""
        self._hope_is_harmless = False
        self._reasons: dict[str, Culprit] = {}
        self._needed: set[str] = set()

    def screened(self) -> Found:
        """Goes as far as screenings can."""
        if self._failed.cure:
            return Found(list(self._failed.cure), self._trials.screen(pinned(self._policy, self._failed.cure)))
        start = Found([], self._failed)
        if not self._trials.can_screen:
            more = self._indicated(start)
            return self._try(more, self._trials.screen) if more else start
        return self._cure(start, self._trials.screen)

    def audited(self, screened: Found) -> Found:
        """Goes on from there with whole audits."""
        if screened.diagnosis is not self._failed and screened.diagnosis.harmless:
            screened = self._try(screened.wide, self._trials.audit)
            if screened.diagnosis.harmless and (self._trials.can_screen or self._failed.cure):
                return screened
        return screened if self.fails_in_float32 else self._cure(screened, self._trials.audit)

    def further_culprits(self, found: Found) -> list[Culprit]:
        """Gives the faults that showed only once others were pinned, and that these pins rest on or leave."""
        met = [self._reasons[pin] for pin in (*found.wide, *found.unquantized) if pin in self._reasons]
        left = self.fails_in_float32 or found.diagnosis
        if not left.harmless and left is not self._failed:
            met += [self._after_pins(culprit, left) for culprit in left.culprits]
        known = {(culprit.where, culprit.source) for culprit in self._failed.culprits}
        return list({(one.where, one.source): one for one in met if (one.where, one.source) not in known}.values())

    def _cure(self, found: Found, trial: Trial) -> Found:
        while not found.diagnosis.harmless:
            more = self._indicated(found)
            if not more:
                found = self._by_rank(found, trial)
                break
            found = self._try([*found.wide, *more], trial)
        if not found.diagnosis.harmless:
            return found

        def suffices(pins: list[str]) -> bool:
            return bool(pins) and self._try(pins, trial, is_hope=False).diagnosis.harmless

        return self._try(fewest(found.wide, suffices, self._needed, is_dear=trial == self._trials.audit), trial)

    def _indicated(self, found: Found) -> list[str]:
        diagnosis = found.diagnosis
        more = [
            pin
            for pin in indicated(diagnosis, self._failed.evidence, self._subject.read_by_crash)
            if pin not in found.wide
        ]
        if len(more) > FEW:
            self._needed.update(more)  # Each of these fails when it is replayed alone.
        if diagnosis.evidence.crash and more and more[0] != diagnosis.culprits[0].where:
            self._reasons.setdefault(more[0], self._after_pins(diagnosis.culprits[0], diagnosis))
        return more

    def _by_rank(self, found: Found, trial: Trial) -> Found:
        """Tries the first candidate, then all of them to see whether any pins can help, and then ever more."""
        culprits = found.diagnosis.culprits
        candidates = [] if culprits and is_of_update(culprits[0]) else ranked(found.diagnosis, self._failed.evidence)
        if not candidates:
            return found

        def with_first(count: int) -> Found:
            return self._try([*found.wide, *candidates[:count]], trial, is_hope=count == 1 and not found.wide)

        if with_first(1).diagnosis.harmless:
            return with_first(1)
        quantized = len({*candidates} & {*found.diagnosis.evidence.quantized_layers})
        most = quantized if quantized and with_first(quantized).diagnosis.harmless else len(candidates)
        if not with_first(most).diagnosis.harmless:
            self.fails_in_float32 = with_first(most).diagnosis
            return found
        count = GROWTH
        while count < most and not with_first(count).diagnosis.harmless:
            count *= GROWTH
        return with_first(min(count, most))

    def _try(self, pins: list[str], trial: Trial, is_hope: bool = True) -> Found:
        """The result keeps the pins that a block's covers, which stay if that one is dropped."""
        if is_hope:
            self.hope, self._hope_is_harmless = outermost(pins), False
        diagnosis = trial(pinned(self._policy, outermost(pins)))
        for culprit in diagnosis.culprits:
            # A block may crash merely because a layer inside it was pinned, which is no fault of its own.
            if not (diagnosis.evidence.crash and any(pin.startswith(f"{culprit.where}/") for pin in pins)):
                self._reasons.setdefault(culprit.where, self._after_pins(culprit, diagnosis))
        if diagnosis.harmless and (is_hope or not self._hope_is_harmless or len(outermost(pins)) < len(self.hope)):
            self.hope, self._hope_is_harmless = outermost(pins), True
        if diagnosis.passed:
            self.best = Found(outermost(pins), diagnosis)
        return Found(pins, diagnosis)

    def _after_pins(self, culprit: Culprit, diagnosis: Diagnosis) -> Culprit:
        pins = diagnosis.evidence.policy.keep_float32[len(self._policy.keep_float32) :]
        return (
            replace(culprit, message=f"This shows once the pins cover {listed(pins)}. {culprit.message}")
            if pins
            else culprit
        )


def listed(pins: Sequence[str]) -> str:
    return ", ".join(pins) if len(pins) <= FEW else f"{', '.join(pins[:FEW])} and {len(pins) - FEW} more"


def fewest(
    pins: list[str], suffices: Callable[[list[str]], bool], needed: Container[str] = (), is_dear: bool = False
) -> list[str]:
    """Drops halves, then quarters and so on, the last first, until no single pin can go.

    If each trial `is_dear`, it stops once more than a few such parts are needed, since the harm is then spread out.
    """
    size = len(pins)
    while size > 1:
        size = (size + 1) // 2
        doubtful = [pin for pin in pins if pin not in needed]
        for end in range(len(doubtful), 0, -size):
            fewer = [pin for pin in pins if pin not in doubtful[max(end - size, 0) : end]]
            if suffices(fewer):
                pins = fewer
        if is_dear and len([pin for pin in pins if pin not in needed]) > FEW * size:
            break
    return outermost(pins)


def locate_by_pins(failed: Diagnosis, trials: Trials, subject: AuditedSubject) -> Diagnosis:
    """A stage is blamed only if the harm goes when it is pinned, and stays when the rest of the model is."""
    search = Search(failed, trials, subject)
    try:
        return _located(failed, search, trials)
    except SearchEnded as ended:
        return replace(failed, cure=tuple(search.best.wide if search.best else search.hope), cut_short=str(ended))


def _located(failed: Diagnosis, search: Search, trials: Trials) -> Diagnosis:
    evidence = failed.evidence
    found = search.audited(search.screened())
    if search.fails_in_float32:
        message = "The harm remains with every layer pinned. No experiment shows which operation is the cause."
        in_step = (Culprit(TRAIN_STEP.path, NO_CAUSE, message, evidence.step_source),) if evidence.own_step else ()
        return replace(failed, culprits=search.fails_in_float32.culprits or in_step)
    cure = tuple(found.wide) if found.diagnosis.harmless else ()
    others = [pin for pin in ranked(failed, evidence) if pin != "input" and not any(_overlap(pin, one) for one in cure)]
    if not cure or len(cure) > FEW:
        return replace(failed, cure=cure)
    # Any pin changes the course of a training, and may tip a narrow verdict. A pin on the input covers its readers.
    if cure[0] != "input" and others and trials.audit(pinned(evidence.policy, outermost(others))).harmless:
        return replace(failed, cure=cure)
    message = (
        f"It is within rounding when replayed alone, yet the harm goes with {', '.join(cure)} in float32. "
        "No experiment shows which operation is the cause."
    )
    return replace(failed, culprits=(Culprit(cure[0], NO_CAUSE, message),), cure=cure)


def _overlap(first: str, second: str) -> bool:
    return f"{first}/".startswith(f"{second}/") or f"{second}/".startswith(f"{first}/")
