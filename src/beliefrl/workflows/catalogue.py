"""What is built in."""

from beliefrl.envs import registry as envs
from beliefrl.methods import registry as methods


def catalogue() -> str:
    lines = ["Methods"]
    lines += [f"  {name:<12} {method.summary}" for name, method in methods.BUILT_IN.items()]
    lines += ["", "Environments"]
    lines += [f"  {name:<12} {kind.__doc__}" for name, kind in envs.BUILT_IN.items()]
    lines += ["", "Presets", f"  {'default':<12} every method on every environment"]
    for name, method in methods.BUILT_IN.items():
        for preset, by_env in method.presets.items():
            if preset != "default":
                lines.append(f"  {preset:<12} {name} on {', '.join(by_env)}")
    return "\n".join([*lines, "", "None of these needs an extra."])
