import re

import numpy as np
import pytest
from c_programs import InC, run, self_tested

import beliefrl

NOT_FINITE, OUT_OF_ORDER, OUT_OF_RANGE = 1, 2, 3


@pytest.fixture
def folder(tiny_run, tmp_path):
    return beliefrl.export(tiny_run, out=tmp_path / "c", format="c")


def test_a_refused_call_changes_nothing_even_with_fast_math(folder, tiny_run):
    agent, loaded = InC(folder, "-ffast-math", "-nostartfiles"), beliefrl.load(tiny_run)

    def refused(call, *arguments):
        before = agent.state.tobytes()
        call(*arguments)
        assert agent.state.tobytes() == before
        return agent.error

    assert refused(agent.act, [0, 0]) == OUT_OF_ORDER
    agent.new_task()
    loaded.new_task()
    assert refused(agent.observe, [0, 0], 0, False) == OUT_OF_ORDER
    assert refused(agent.act, [np.nan, 0]) == NOT_FINITE
    assert refused(agent.act, [5, 0]) == refused(agent.act, [0.5, 0]) == OUT_OF_RANGE
    assert agent.act([0, 0]) == loaded.act([0, 0]) and not agent.error
    assert refused(agent.act, [0, 0]) == OUT_OF_ORDER
    assert refused(agent.observe, [0, np.inf], 0, False) == NOT_FINITE
    assert refused(agent.observe, [0, 1], np.nan, False) == NOT_FINITE


def test_it_needs_only_libm_and_its_self_test_can_fail(folder):
    run(folder, "gcc", "-std=c99", "-c", "-fno-stack-protector", "controller.c")
    needed = set(run(folder, "nm", "-u", "-j", "controller.o").split())
    assert needed <= {"expf", "logf", "floorf", "sqrtf", "truncf", "fmodf"}
    vectors = folder / "test_vectors.h"
    vectors.write_text(re.sub(r"(test_actions\[\] = \{\s+)", r"\g<1>1 + ", vectors.read_text()))
    with pytest.raises(AssertionError, match="FAILED at step 1 "):
        self_tested(folder)


def test_an_export_says_that_it_has_no_alarm(tiny_run, tmp_path, capsys):
    beliefrl.export(tiny_run, out=tmp_path / "c", format="c")
    assert "no estimate or alarm. It has not been calibrated" in capsys.readouterr().err


def test_its_certificate_names_the_compiler(folder, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffp-contract=off")
    found = beliefrl.certify(folder, env="gridworld", episodes=100, progress=False)
    version = run(folder, "cc", "--version").splitlines()[0]
    assert found.played_on["compiler"] == f"cc -O2 -ffp-contract=off ({version})"
