import itertools
import math
import runpy

import numpy as np
import pytest
import stormpy
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, stats

from beliefrl import UsageError
from beliefrl.verify import bounds, files, solving, storm
from beliefrl.verify.audit import Audit, Terms
from beliefrl.verify.finite import FiniteModel
from beliefrl.verify.intervals import bernstein, clopper_pearson, samples_for
from beliefrl.verify.latent import LatentModel, Walks, counted_model
from beliefrl.verify.properties import parse_property
from beliefrl.verify.ranges import Ranges

COVERAGE = runpy.run_path(str(ROOT / "benchmarks" / "coverage.py"))
NAMES = ["a", "b", "end", "reset"]
FORMULAS = [
    'P=? [F "a"]',
    'P=? [G !"a" | "b"]',
    'P=? [X "b"]',
    'P=? [!"a" U "b"]',
    'P=? [F<=0 "a"]',
    'P=? [F<3 "a" & "b"]',
    'P=? [G<=2 "a" => "b"]',
    'P=? ["a" | "b" U[2,3] !"b"]',
    'P>=0.5 [F=2 ("a" & !false)];',
]


def model(matrix, rewards=None, initial=None, **labels):
    size = len(matrix[0])
    return FiniteModel(
        sparse.csr_array(np.array(matrix, float)),
        np.zeros(len(matrix)) if rewards is None else np.array(rewards, float),
        np.eye(size)[0] if initial is None else np.array(initial, float),
        {name: np.array(x, bool) for name, x in ({"reset": [0] * size} | labels).items()},
    )


def stationary(matrix):
    size = len(matrix)
    equations = np.vstack([np.transpose(matrix) - np.eye(size), np.ones(size)])
    return np.linalg.lstsq(equations, np.eye(size + 1)[-1])[0]


def true_losses(real, latent, code):
    """(losses, stationary distribution), for `code[s]` the latent state of s."""
    matrix = real.transitions.toarray()
    law, merged = stationary(matrix), matrix @ np.eye(latent.states)[code]
    distance = np.abs(merged - latent.transitions.toarray()[code]).sum(axis=1) / 2
    return bounds.Losses(law @ np.abs(real.rewards - latent.rewards[code]), law @ distance), law


def reaching(chain, discount):
    return solving.reachability(chain, np.ones(chain.states, bool), chain.labels["a"], discount)


def episodic(seed, size=7, choices=1):
    """Random, with rewards of both signs. Its last two states are reset states."""
    rng = np.random.default_rng(seed)
    matrix = rng.dirichlet(np.ones(size), size * choices) * (
        rng.random((size * choices, size)) < 0.6
    )
    matrix[:, -1] += 0.02
    matrix[-2 * choices :] = np.repeat(np.eye(size)[-2:], choices, axis=0)
    rewards = rng.random(size * choices) * np.resize([1, -2], size * choices)
    rewards *= np.arange(size * choices) < (size - 2) * choices
    labels = {"a": rng.random(size) < 0.4, "b": rng.random(size) < 0.5}
    start, over = np.append(rng.dirichlet(np.ones(size - 2)), [0, 0]), np.arange(size) >= size - 2
    return model(matrix / matrix.sum(axis=1, keepdims=True), rewards, start, reset=over, **labels)


def test_the_bounds_of_a_chain_that_was_solved_on_paper():
    real = model([[0, 1, 0], [0, 0, 1], [0.5, 0, 0.5]], [0, 0.5, -0.5], a=[0, 0, 1])
    latent, code = model([[0.5, 0.5]] * 2, [0.25, -0.5], a=[0, 1]), [0, 0, 1]
    losses, law = true_losses(real, latent, code)
    values, latent_values = solving.returns(real, 0.5), solving.returns(latent, 0.5)
    np.testing.assert_allclose([*law, *losses], [1 / 4, 1 / 4, 1 / 2, 1 / 8, 1 / 4])
    np.testing.assert_allclose([*values * 11, *latent_values * 8], [1, 2, -7, 1, -5])
    assert law @ np.abs(values - latent_values[code]) == pytest.approx(5 / 176)
    assert bounds.return_gap(losses, 0.5, np.ptp(latent_values)) == pytest.approx(7 / 16)
    assert law @ np.abs(reaching(real, 0.5) - reaching(latent, 0.5)[code]) == pytest.approx(1 / 16)
    assert bounds.reachability_gap(losses, 0.5) == pytest.approx(1 / 4)


def bisimulation(real, latent, discount, by_reward):
    """From each real state to each latent one, by iterating optimal transport."""
    rows, columns = real.transitions.toarray(), latent.transitions.toarray()
    shape = (real.states, latent.states)
    marginals = np.vstack(
        [np.kron(np.eye(shape[0]), np.ones(shape[1])), np.tile(np.eye(shape[1]), shape[0])]
    )
    distance = np.zeros(shape)
    for _ in range(8):
        moved = [
            optimize.linprog(distance.ravel(), A_eq=marginals, b_eq=np.append(row, column)).fun
            for row, column in itertools.product(rows, columns)
        ]
        distance = discount * np.reshape(moved, shape)
        if by_reward:
            distance += (1 - discount) * np.abs(real.rewards[:, None] - latent.rewards)
        else:
            distance[real.labels["a"][:, None] != latent.labels["a"]] = 1
    return distance


@pytest.mark.parametrize("seed", range(20))
def test_the_bounds_hold_on_random_chains(seed):
    rng, code, discount = np.random.default_rng(seed), np.array([0, 0, 1, 1]), 0.4
    real = model(rng.dirichlet(np.ones(4), 4), rng.random(4) - 0.5, a=code)
    latent = model(rng.dirichlet(np.ones(2), 2), rng.random(2) - 0.5, a=[0, 1])
    (losses, law), values = true_losses(real, latent, code), solving.returns(latent, discount)
    gap = law @ np.abs(solving.returns(real, discount) - values[code])
    assert 0 < gap <= bounds.return_gap(losses, discount, np.ptp(values))
    gap = law @ np.abs(reaching(real, discount) - reaching(latent, discount)[code])
    assert 0 < gap <= bounds.reachability_gap(losses, discount)
    if seed < 3:
        by_reward, by_label = (
            law @ bisimulation(real, latent, discount, x)[range(4), code] for x in (True, False)
        )
        assert by_reward <= bounds.reward_bisimulation(losses, discount, np.ptp(latent.rewards))
        assert by_label <= bounds.reachability_gap(losses, discount)


def test_an_exact_quotient_has_no_loss_and_no_gap():
    latent, code = model([[0.3, 0.7], [0.6, 0.4]], [0.2, -0.4], a=[0, 1]), [0, 0, 1]
    real = model([[0.1, 0.2, 0.7], [0.3, 0, 0.7], [0.5, 0.1, 0.4]], [0.2, 0.2, -0.4])
    np.testing.assert_allclose(true_losses(real, latent, code)[0], 0, atol=1e-12)
    np.testing.assert_allclose(solving.returns(real, 0.9), solving.returns(latent, 0.9)[code])


def terms(*formulas, **changes):
    usual = {"confidence": 0.99, "precision": 0.02, "discount": 0.5, "ranges": Ranges((-1, 1))}
    return Terms(
        properties=[parse_property(text, NAMES) for text in formulas],
        label_names=NAMES,
        **usual | {"episodes_per_trial": 1, "trial_steps": 2} | changes,
    )


def test_an_audit_sums_each_move_of_a_cycle_and_charges_for_unknown_states():
    # From code 0 to "a" or "b", and on to an end.
    seen = Walks.of(
        np.array([[0, 1, 4, 8], [0, 2, 4, 8]]), np.array([[1, -1, 0, 0], [0, 1, 0, 0]]), 4
    )
    counted = counted_model([seen], NAMES, remembered=False)
    assert counted.chain.initial @ solving.returns(counted.chain) == pytest.approx(0.5)
    audit = Audit(counted, terms('P=? [F "a"]'))
    audit.add(seen)
    audit.add(Walks.of(np.array([[0, 3, 4, 8]]), np.array([[0.5, -1, 0, 0]]), 4))
    found = audit.findings([0.5])
    assert found["transition_loss"].estimate == pytest.approx((0.5 + 0.5 + 2) / 12)
    assert found["reward_loss"].estimate == pytest.approx((0.5 + 0.5 + 1) / 2 / 12)
    assert (found["unseen"], found["properties"][0].observed) == pytest.approx((1 / 9, 2 / 3))
    assert all(bound.vacuous for bound in found["bounds"])


def test_a_perfect_model_gives_bounds_that_are_not_vacuous():
    walks = Walks.of(np.tile([0, 1, 4, 8], (5000, 1)), np.tile([-1, -0.5, 0, 0], (5000, 1)), 4)
    audit = Audit(counted_model([walks], NAMES, remembered=False), terms())
    audit.add(walks)
    found = audit.findings([])
    assert not any(bound.vacuous for bound in found["bounds"])
    assert -1.55 < found["trial_return"].low < found["trial_return"].latent == -1.5


def test_declared_ranges_are_enforced_and_others_clip():
    def paying(*rewards):
        return Walks.of(np.array([[0, 0, 4, 8]]), np.array([[*rewards, 0, 0]]), 4)

    guessed = Ranges.declared(None, None).fitted([paying(2, 12)])
    clipped, count = guessed.imposed(paying(-5, 3))
    assert (clipped.rewards.tolist(), count) == ([[1, 3, 0, 0]], 1)
    declared = Ranges.declared([-3, 0.1], [-4, 9])
    assert declared.imposed(paying(np.float32(0.1), -3))[1] == 0
    assert declared.of_returns(1, 2) == pytest.approx((-4, 0.2))
    for rewards, cause in (((0, 0.11), "a reward of 0.11"), ((-3, -3), "a return of -6")):
        with pytest.raises(UsageError, match=cause):
            declared.imposed(paying(*rewards))


def test_certificates_cover_the_truth_where_counting_steps_does_not():
    wrong = COVERAGE["misses"](150, 0.1, hazard=0.03)
    assert wrong["certificate"] <= 15 < wrong["steps"]


def test_a_model_with_history_gets_first_visits_right_and_one_without_does_not():
    walks = COVERAGE["play"](np.random.default_rng(0), COVERAGE["moves"](0.03), 300)
    # A second visit now looks like any other state.
    walks, names = walks._replace(codes=walks.codes & 7), COVERAGE["NAMES"]
    asked = parse_property('P=? [F<=30 "unsafe"]', names)
    observed = (walks.codes[:, :31] & 1).any(axis=1).mean()
    with_history, without = (
        solving.probability(counted_model([walks], names, x).chain, asked) for x in (True, False)
    )
    assert with_history == pytest.approx(observed)
    assert abs(without - observed) > 0.1


def test_the_audits_estimates_approach_the_true_losses():
    rng, matrix, names = np.random.default_rng(0), COVERAGE["moves"](0.03), COVERAGE["NAMES"]
    counted = counted_model([COVERAGE["play"](rng, matrix, 300)], names, remembered=False)
    audit = Audit(counted, terms(trial_steps=60))
    audit.add(COVERAGE["play"](rng, matrix, 20_000))
    found, true = audit.findings([]), COVERAGE["truths"](matrix, counted)
    for name in ("reward", "transition"):
        assert found[f"{name}_loss"].estimate == pytest.approx(true[name], abs=0.005)


def test_bounds_by_values_are_tight_where_the_start_decides_the_return():
    # Two paths share their codes. The model's values are the means, 0.75 and 0.5.
    rewards = np.tile([[1, 1, 0, 0], [0, 0, 0, 0]], (50_000, 1))
    walks = Walks.of(np.tile([0, 1, 4, 8], (len(rewards), 1)), rewards, 4)
    audit = Audit(counted_model([walks], NAMES, remembered=False), terms())
    audit.add(walks)
    found = {x.name: x.value for x in audit.findings([])["bounds"]}
    assert 0.75 < found["Return gap from the start, by values"] < 0.752
    assert (0.75 + 0.5) / 4 < found["Return gap, by values"] < 0.314 < found["Return gap"]


def test_bounds_by_values_lie_above_the_true_gaps_and_far_below_the_classic_ones():
    rng, matrix, names = np.random.default_rng(0), COVERAGE["moves"](0.03), COVERAGE["NAMES"]
    counted = counted_model([COVERAGE["play"](rng, matrix, 300)], names, remembered=False)
    audit = Audit(counted, terms(trial_steps=60, discount=0.99))
    audit.add(COVERAGE["play"](rng, matrix, 5000))
    found = {x.name: x for x in audit.findings([])["bounds"]}
    for name, gap in COVERAGE["true_gaps"](matrix, counted, 0.99).items():
        assert 1 < gap < found[name].value
    assert found["Return gap"].vacuous and not found["Return gap, by values"].vacuous


def test_intervals_match_scipy_and_say_how_many_samples_they_need():
    exact = stats.binomtest(7, 50).proportion_ci(0.99, "exact")
    assert clopper_pearson(7, 50, 0.01) == pytest.approx(exact)
    assert clopper_pearson(0, 299, 0.1)[1] < 0.01 < clopper_pearson(0, 298, 0.1)[1]
    assert samples_for(0.01, 0, 0.1) == 299
    assert samples_for(0.02, 0.5, 0.01) == pytest.approx((2.5758 / 0.02) ** 2, rel=0.01)
    margin = math.sqrt(2 * 0.25 * math.log(40) / 999) + 7 * 3 * math.log(40) / (3 * 999)
    assert bernstein(np.arange(1000) % 2, -1, 2, 0.05) == pytest.approx(
        (0.5 - margin, 0.5 + margin)
    )


@pytest.mark.parametrize("seed", range(6))
def test_storm_agrees_with_the_built_in_solver(seed, tmp_path):
    chain, asked = episodic(seed), [parse_property(text, NAMES) for text in FORMULAS]
    files.write_model(chain, tmp_path, "chain")
    expected = [solving.probability(chain, each) for each in asked]
    np.testing.assert_allclose(storm.probabilities(tmp_path, "chain", asked), expected, atol=1e-6)
    totals = []
    for kind in ("gains", "costs"):
        paths = [tmp_path / "storm" / f"chain.{x}" for x in ("tra", "lab", f"{kind}.srew")]
        built = stormpy.build_model_from_explicit(*paths[:2], state_rewards=paths[2])
        result = stormpy.model_checking(built, stormpy.parse_property('R=? [F "reset"]'))
        totals.append(result.get_value(chain.states))
    assert totals[0] - totals[1] == pytest.approx(chain.initial @ solving.returns(chain), abs=1e-5)


def test_both_solvers_finish_on_a_large_chain_that_is_rarely_left(tmp_path):
    size, leak = 20_000, 1e-7
    inner = np.arange(2, size)
    targets = np.random.default_rng(0).choice(inner, (len(inner), 8))
    targets[:, :2] = 0, 1
    chances = np.tile([2 * leak, leak, *[(1 - 3 * leak) / 6] * 6], len(inner))
    places = ([0, 1, *inner.repeat(8)], [0, 1, *targets.ravel()])
    matrix, state = sparse.csr_array(([1, 1, *chances], places)), np.arange(size)
    labels = {"reset": state == 0, "a": state == 1}
    chain = FiniteModel(matrix, np.zeros(size), 1.0 * (state == 2), labels)
    files.write_model(chain, tmp_path, "chain")
    asked = parse_property('P=? [F "a"]', NAMES)
    found = [solving.probability(chain, asked), *storm.probabilities(tmp_path, "chain", [asked])]
    assert found == pytest.approx([1 / 3, 1 / 3], abs=1e-6)


def test_storm_finds_the_best_policy_of_an_exported_mdp(tmp_path):
    mdp, asked = episodic(1, size=5, choices=2), parse_property('P=? [!"b" U "a"]', NAMES)
    files.write_model(mdp, tmp_path, "mdp")
    chains = [mdp.under(np.array(x)) for x in itertools.product(range(2), repeat=5)]
    paths = [tmp_path / "storm" / f"mdp.{x}" for x in ("tra", "lab", "gains.trew")]
    built = stormpy.build_model_from_explicit(*paths[:2], transition_rewards=paths[2])
    formula = stormpy.parse_property(asked.after_init().replace("P=?", "Pmax=?"))
    values = [solving.probability(chain, asked) for chain in chains]
    assert min(values) < max(values)
    assert stormpy.model_checking(built, formula).get_value(5) == pytest.approx(
        max(values), abs=1e-6
    )


def test_prism_files_have_their_headers_and_the_whole_model(tmp_path):
    chain = model([[0, 0.25, 0.75], [0, 1, 0], [0, 0, 1]], [-2, 0, 0], a=[0, 1, 0], reset=[0, 1, 1])
    files.write_model(chain, tmp_path, "x")
    assert {path.name: path.read_text() for path in (tmp_path / "prism").iterdir()} == {
        "x.tra": "4 5\n0 1 0.25\n0 2 0.75\n1 1 1\n2 2 1\n3 0 1\n",
        "x.lab": '0="init" 1="deadlock" 2="reset" 3="a"\n1: 2 3\n2: 2\n3: 0\n',
        "x.costs.srew": "4 1\n0 2\n",
    }


def test_storms_parser_of_prism_properties_reads_the_whole_file(tmp_path):
    chain, asked = episodic(0), [parse_property(text, NAMES) for text in FORMULAS]
    files.write_model(chain, tmp_path, "chain")
    files.write_properties(asked, tmp_path)
    built = stormpy.build_model_from_explicit(
        *(tmp_path / f"storm/chain.{x}" for x in ("tra", "lab"))
    )
    read = stormpy.parse_properties((tmp_path / "properties.pctl").read_text())
    for each, formula in zip(asked, read, strict=True):
        value = stormpy.model_checking(built, formula).get_value(chain.states)
        expected = solving.probability(chain, each)
        assert (1 - value if each.negated else value) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("text", FORMULAS)
def test_paths_decide_what_the_solver_computes(text):
    """A chain without loops, so that all its paths can be listed."""
    rng, asked = np.random.default_rng(2), parse_property(text, NAMES)
    matrix = np.triu(rng.random((5, 5)), 1) + np.diag([0, 0, 0, 0, 1])
    labels = {"a": [0, 1, 0, 1, 1], "b": [1, 0, 1, 1, 0]}
    chain = model(matrix / matrix.sum(axis=1, keepdims=True), None, [0.6, 0.3, 0.1, 0, 0], **labels)
    paths = np.array([*itertools.product(range(5), repeat=5)])
    chances = chain.transitions.toarray()[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    satisfied = asked.on_paths({name: x[paths] for name, x in chain.labels.items()})
    expected = (chain.initial[paths[:, 0]] * chances) @ satisfied
    assert solving.probability(chain, asked) == pytest.approx(expected)


def test_large_and_endless_chains():
    rng, size = np.random.default_rng(0), 3000
    columns = np.column_stack([rng.integers(size - 1, size=(size, 3)), np.full(size, size - 1)])
    columns[-1] = size - 1
    entries = (np.tile([0.33, 0.33, 0.33, 0.01], size), columns.ravel(), np.arange(size + 1) * 4)
    over = {"reset": np.arange(size) == size - 1}
    chain = FiniteModel(sparse.csr_array(entries), -np.ones(size), np.eye(size)[0], over)
    np.testing.assert_allclose(solving.returns(chain)[:-1], -100, rtol=1e-8)
    trapped = model([[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]], [1, 1, 0], reset=[0, 0, 1], end=[0] * 3)
    np.testing.assert_equal(solving.returns(trapped), [np.nan, np.nan, 0])
    latent = LatentModel(trapped, np.array([0, 1, 8]), np.zeros(3, int), False)
    audit = Audit(latent, terms())
    audit.add(Walks.of(np.array([[0, 8]] * 2), np.zeros((2, 2)), 4))
    assert audit.findings([])["trial_return"].latent is None


@pytest.mark.parametrize("row", [[0.5, 0.4], [0.5, np.nan], [1.5, -0.5]])
def test_rows_that_are_no_distribution_are_refused(row):
    with pytest.raises(UsageError, match=r"row 1 sum to|negative probability"):
        model([[0, 1], row])


def test_a_threshold_is_decided_only_by_the_whole_interval():
    asked = parse_property('P<=0.1 [F "a"]', NAMES)
    verdicts = [asked.verdict(*x) for x in ((0, 0.1), (0.05, 0.2), (0.11, 0.2))]
    assert verdicts == ["holds", "undecided", "fails"]
    # With no hit, the upper limit is 1 - (risk / 2)^(1 / count).
    assert asked.episodes_to_decide(0, 0.02) == np.ceil(np.log(0.01) / np.log(0.9))
    assert asked.episodes_to_decide(0.1, 0.02) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('P=? [F "c"]', "Unknown label 'c'"),
        ("P=? [F a]", "double quotes"),
        ('P=? [F "a"', "needs ]"),
        ('P=? ["a"]', "needs U"),
        ('P=? [F G "a"]', "nested"),
        ('P=? [F P>0.5 [X "a"]]', "nested"),
        ('P>2 [F "a"]', "a probability"),
        ('P=? [F<=1.5 "a"]', "whole number"),
        ('P=? [F[3,2] "a"]', "no step"),
        ('P=? [F>=3 "a"]', "upper one"),
        ('R=? [F "reset"]', "return already"),
        ('P=? [F "a"] P=? [F "b"]', "follows its end"),
        ("P=? [F " + "(" * 900, "too deeply"),
    ],
)
def test_malformed_properties_are_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_property(text, NAMES)


@given(
    st.sampled_from(FORMULAS), st.integers(0, 30), st.text('P=?[]()FGUX"a<>,.1e!&|٣ ', max_size=3)
)
def test_a_damaged_property_is_read_or_refused(text, place, noise):
    parse_property(text, NAMES)
    try:
        asked = parse_property(text[:place] + noise + text[place + 1 :], NAMES)
    except UsageError:
        return
    assert stormpy.parse_property(asked.after_init())
