"""How much of its lead on a PI the motor's agent keeps when it is distilled."""

from pathlib import Path
from statistics import mean

import beliefrl
from benchmarks.common import Results, lead, listed, main, stored, table
from benchmarks.families.loops import Motor
from benchmarks.tuned_pi import PI

SEEDS, TRIALS = range(5), 1024
STUDENTS = {"Quantised (the default)": {}, "7 learned bits": {"latent.bits": 7}}


def measure(scratch: Path) -> Results:
    family = beliefrl.TaskFamily(Motor, Motor.draw, episodes_per_trial=1, max_episode_steps=100)
    plants = stored("plants")

    def earned(controller: object, **options: str) -> float:
        return beliefrl.evaluate(controller, env=family, trials=TRIALS, **options).trial_return

    def student(seed: int, settings: dict[str, int]) -> float:
        out, labels = scratch / f"{seed}-{len(settings)}", {"fast": f"obs[0] > {Motor.LIMIT}"}
        given = {"labels": labels, "seed": seed, "config": settings, "progress": False}
        return earned(beliefrl.distill(family, teacher=teacher, out=out, **given))

    teacher = beliefrl.train(
        "varibad", family, out=scratch / "teacher", calibrate=False, progress=False
    )
    found = {name: [student(seed, x) for seed in SEEDS] for name, x in STUDENTS.items()}
    pi = earned(PI(Motor, plants["motor_pi"]["fixed"]["gains"]))
    return found | {"teacher": earned(teacher, checkpoint="best"), "pi": pi}


def render(results: Results) -> str:
    pi, teacher = results["pi"], results["teacher"]
    rows = [["The tuned PI", f"{pi:.1f}", ""], ["The teacher, VariBAD", f"{teacher:.1f}", ""]]
    for name in STUDENTS:
        kept = [(x - pi) / (teacher - pi) for x in results[name]]
        rows.append([name, f"{mean(results[name]):.1f}", listed(kept, ".0%")])
    rows.append(["Quantised less learned", lead(*map(results.get, STUDENTS)), ""])
    return table(["On the motor", "Return", "Lead on the PI that each seed keeps"], rows)


if __name__ == "__main__":
    main("fine_actions", {"runs": measure}, lambda results: render(results["runs"]))
