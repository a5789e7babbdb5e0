"""The rules that turn an interval into a verdict. docs/verdicts.md states them in prose."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hyperdn_lib.study.intervals import Interval

HOLDS, FAILS, UNDECIDED, UNTESTED = "holds", "does not hold", "undecided", "not tested here"
GAP_TOLERANCE_DB = 0.005  # the paper rounds its gaps to two decimals
SIZE_FRACTION = 0.75  # an effect has the claimed size if it reaches this fraction of the paper's


class Claim(NamedTuple):
    """One row of a verdicts.csv. `question` is "gap", "sign", "size" or "every case"."""

    claim: str
    question: str
    paper: str
    limit: str
    here: str
    verdict: str
    to_decide: str = ""


def decide_verdict(interval: Interval, limit: float, is_lower_limit: bool) -> str:
    """Return the verdict on the claim that the quantity is above a lower limit, or below an upper limit."""
    if interval.lower > limit:
        return HOLDS if is_lower_limit else FAILS
    if interval.upper < limit:
        return FAILS if is_lower_limit else HOLDS
    return UNDECIDED


def describe_required_evidence(interval: Interval, limit: float) -> str:
    """Estimate how much more evidence would move the bound past `limit`, if the estimate stayed where it is."""
    bound = interval.upper if limit > interval.estimate else interval.lower
    variance = interval.photo_variance + interval.seed_variance
    if not math.isfinite(bound) or not variance:
        return "more than one photograph"
    variance_fraction = ((limit - interval.estimate) / (bound - interval.estimate)) ** 2  # the most that may remain
    if variance_fraction < 0.01:
        return "over 100 times the seeds and photographs: the estimate is at the limit"
    allowed_seed_variance = variance_fraction * variance - interval.photo_variance
    if allowed_seed_variance > 0.5 * variance_fraction * interval.seed_variance:
        return f"about {math.ceil(interval.seed_variance / allowed_seed_variance)} times the seeds"
    return (
        f"about {math.ceil(1 / variance_fraction)} times the {'seeds and ' * bool(interval.seed_variance)}photographs"
    )


def judge_limit(claim: str, question: str, paper_value: float, interval: Interval, limit: float, unit: str) -> Claim:
    """Return the row of one question. A gap must be under `limit`, and any other quantity over it."""
    is_lower_limit = question != "gap"
    verdict = decide_verdict(interval, limit, is_lower_limit)
    limit_text = f"{'over' if is_lower_limit else 'under'} {limit:.4g}{unit}"
    to_decide = describe_required_evidence(interval, limit) if verdict == UNDECIDED else ""
    return Claim(claim, question, f"{paper_value:.2f}{unit}", limit_text, str(interval), verdict, to_decide)


def judge_gap(claim: str, paper_gap_db: float, interval: Interval) -> Claim:
    """Judge whether a gap is as small as the paper's."""
    return judge_limit(claim, "gap", paper_gap_db, interval, paper_gap_db + GAP_TOLERANCE_DB, " dB")


def judge_lead(claim: str, paper_lead_db: float, interval: Interval) -> Iterator[Claim]:
    """Judge whether there is a lead, and whether it is as large as the paper's."""
    yield judge_limit(claim, "sign", paper_lead_db, interval, 0, " dB")
    yield judge_limit(claim, "size", paper_lead_db, interval, SIZE_FRACTION * paper_lead_db, " dB")


def judge_ratio(claim: str, paper_ratio: float, interval: Interval) -> Iterator[Claim]:
    """Judge whether a ratio is over 1, and whether its excess over 1 is as large as the paper's."""
    yield judge_limit(claim, "sign", paper_ratio, interval, 1, "×")
    yield judge_limit(claim, "size", paper_ratio, interval, 1 + SIZE_FRACTION * (paper_ratio - 1), "×")


def judge_every_case(claim: str, cases: Iterable[Claim]) -> Claim:
    """Judge a claim about several cases: it holds if each holds, and fails if any fails."""
    cases = list(cases)
    verdicts = [case.verdict for case in cases]
    verdict = FAILS if FAILS in verdicts else UNDECIDED if UNDECIDED in verdicts else HOLDS
    counts = ", ".join(f"{each}: {verdicts.count(each)}" for each in (HOLDS, UNDECIDED, FAILS) if each in verdicts)
    open_cases = [f"{case.claim}: {case.to_decide}" for case in cases if case.verdict == verdict == UNDECIDED]
    return Claim(claim, "every case", "all cases", cases[0].limit, counts, verdict, "; ".join(open_cases))
