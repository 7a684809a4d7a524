"""What a certificate says, as data and as text."""

from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

from beliefrl.text import aligned


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The real value lies between `low` and `high`. `latent` is the model's estimate of it."""

    formula: str
    latent: float | None
    """None without a model, or where its episodes might never end."""
    low: float
    high: float
    observed: float
    verdict: str | None = None
    """For a property with a threshold: holds, fails or undecided."""
    episodes_to_decide: int | None = None
    """Episodes that would decide it at the observed rate; None if decided, or if none would."""
    episodes_needed: int | None = None
    """Episodes for an interval as narrow as the certificate's `precision`, at the observed rate."""
    region: str | None = None
    """The tasks that it is about; None for the whole family."""
    episodes: int | None = None
    """The episodes behind this claim, which may be fewer than the certificate's."""


@dataclass(frozen=True, kw_only=True)
class Loss:
    estimate: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Bound:
    name: str
    value: float
    trivial: float
    """The bound that holds for any model."""
    vacuous: bool


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """All its intervals, losses and bounds hold together, except with the chance 1 - confidence."""

    controller: str
    """The SHA-256 of the controller, which for a run its exports' agent.json repeats."""
    confidence: float
    precision: float
    episodes: int
    unit: str
    """What `episodes` counts: "episodes", or "trials" of several."""
    labels: dict[str, str]
    """What each label, and each quantity that one uses, stands for."""
    properties: tuple[Claim, ...]
    trial_return: Claim
    reward_loss: Loss | None = None
    """As a share of the range of rewards. This and the next four need a distilled controller."""
    transition_loss: Loss | None = None
    discount: float | None = None
    bounds: tuple[Bound, ...] = ()
    model: dict[str, Any] = field(default_factory=dict)
    """Its kind, states, transitions and episodes, its solver, and the share of real states that
    it lacks."""
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    played_on: dict[str, str] = field(default_factory=dict)
    """The environment, its settings, and the SHA-256 of each of the user's files behind it."""
    checks: tuple[str, ...] = ()
    """What was done to see that the trials are independent draws from that environment."""
    folder: str = ""
    """Holds this certificate, and any model for Storm and PRISM. Empty if it was not stored."""

    def __str__(self) -> str:
        blocks = [f"Controller {self.controller}\n{heading(self)}"]
        blocks += map(aligned, tables(self))
        blocks += [about_model(self)] if self.model else []
        labels = [f"{name}: {text}" for name, text in self.labels.items()]
        for title, lines in ({"Labels": labels} | grounds(self)).items():
            blocks += ["\n".join([title, *(f"- {line}" for line in lines)])] * bool(lines)
        return "\n\n".join(blocks + [f"Files: {self.folder}"] * bool(self.folder))


def certificate_of(content: dict[str, Any]) -> Certificate:
    parts: dict[str, Any] = {
        "properties": tuple(Claim(**x) for x in content["properties"]),
        "trial_return": Claim(**content["trial_return"]),
        "bounds": tuple(Bound(**x) for x in content["bounds"]),
    }
    parts |= {x: content[x] and Loss(**content[x]) for x in ("reward_loss", "transition_loss")}
    parts |= {name: tuple(content[name]) for name in ("assumptions", "warnings")}
    # Version 1 has neither this nor `played_on`.
    parts["checks"] = tuple(content.get("checks", ()))
    return Certificate(**content | parts)


def grounds(certificate: Certificate) -> dict[str, list[str]]:
    """The certificate's environment, checks and assumptions, as lines by title."""
    lists = {
        "Played on": [f"{name}: {text}" for name, text in certificate.played_on.items()],
        "Checked": [*certificate.checks],
        "Assumptions": [*certificate.assumptions],
    }
    return {title: lines for title, lines in lists.items() if lines}


def heading(certificate: Certificate) -> str:
    return (
        f"From {certificate.episodes:,} fresh {certificate.unit}; all limits hold together with "
        f"{100 * certificate.confidence:g}% confidence."
    )


def about_model(certificate: Certificate) -> str:
    model = certificate.model
    return (
        f"The model ({model['kind']}, from {model['episodes']:,} other {certificate.unit}) has "
        f"{model['states']:,} states and {model['transitions']:,} transitions, and lacks "
        f"{model['unseen']:.2%} of the states that were met. Checked by {model['solver']}."
    )


def tables(certificate: Certificate) -> list[list[tuple[str, ...]]]:
    """The tables of claims, losses and bounds. Each starts with its header row."""
    if certificate.reward_loss is None or certificate.transition_loss is None:
        return [_without_a_model(certificate)]
    claims = [
        (
            x.formula
            + (f": {x.verdict}" if x.verdict else "")
            + (
                f" below {x.episodes_to_decide:,} {certificate.unit}"
                if x.episodes_to_decide
                else ""
            ),
            f"{_rounded(x.low, -1)} to {_rounded(x.high, 1)}",
            f"{x.observed:.5g}",
            "undefined" if x.latent is None else f"{x.latent:.5g}",
            "" if x.episodes_needed is None else f"{x.episodes_needed:,}",
        )
        for x in (*certificate.properties, certificate.trial_return)
    ]
    needs = f"{certificate.unit.capitalize()} for a width of {certificate.precision:g}"
    losses = {"Reward": certificate.reward_loss, "Transition": certificate.transition_loss}
    return [
        [("Claim", "Real system", "Observed", "Model", needs), *claims],
        [
            ("Local loss", "Estimate", "At most"),
            *((name, f"{x.estimate:.4g}", _rounded(x.high, 1)) for name, x in losses.items()),
        ],
        [
            (f"Bound at a discount of {certificate.discount:g}", "At most", "Trivially", ""),
            *(
                (x.name, _rounded(x.value, 1), f"{x.trivial:.4g}", "vacuous" * x.vacuous)
                for x in certificate.bounds
            ),
        ],
    ]


def _without_a_model(certificate: Certificate) -> list[tuple[str, ...]]:
    rows = [
        (
            x.formula + f" for {x.region}" * bool(x.region) + f": {x.verdict}" * bool(x.verdict),
            f"{_rounded(x.low, -1)} to {_rounded(x.high, 1)}",
            f"{x.observed:.5g}",
            f"{x.episodes:,}",
        )
        for x in (*certificate.properties, certificate.trial_return)
    ]
    return [("Claim", "Real system", "Observed", certificate.unit.capitalize()), *rows]


def _rounded(limit: float, direction: int) -> str:
    """Rounded outwards to five digits, so that a printed limit is as sound as the exact one."""
    context = Context(prec=5, rounding=ROUND_CEILING if direction > 0 else ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(limit))):.5g}"
