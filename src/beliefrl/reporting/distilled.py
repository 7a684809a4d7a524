"""The part of the page about a distilled controller."""

from collections.abc import Iterator

import numpy as np

from beliefrl.compiling import compile_program
from beliefrl.distillation.controller import Controller
from beliefrl.distillation.sampling import encoded
from beliefrl.reporting import certified, codes, html
from beliefrl.reporting.source import RunData
from beliefrl.store.certificates import VIDEO, latest_certificate, read_certificate
from beliefrl.store.folder import Folder
from beliefrl.verify.latent import packed


def section(run: RunData) -> Iterator[str]:
    controller, path = run.policy, latest_certificate(Folder(run.name))
    assert isinstance(controller, Controller)
    blueprint = controller.blueprint
    if path is None:
        yield html.note("It has no certificate yet. `beliefrl certify` makes one.")
        unknown = np.zeros((*run.examples.valid.shape, 2, len(blueprint.labels.function_names)))
        examples = run.examples._replace(info={"labels": unknown})  # type: ignore[dict-item]
        visited = packed(np.asarray(compile_program(encoded)(controller, examples)[0]))
        of = "three trials of its evaluation" + ", without its label function" * bool(unknown.size)
        yield html.picture(codes.usage(blueprint, *np.unique(visited, return_counts=True), of))
        return
    certificate, evidence = read_certificate(path)
    yield from certified.claims(certificate, controller)
    unit, graph = certificate.unit[:-1], evidence.graph
    yield html.picture(codes.graph(blueprint, graph))
    yield html.picture(codes.usage(blueprint, graph.codes, graph.visits, f"the model's {unit}s"))
    for caption, example in zip(evidence.captions, evidence.examples, strict=True):
        yield html.picture(
            codes.trial(blueprint.bit_names, example, f"A real {unit} that {caption}")
        )
    if (video := path / VIDEO).is_file():
        caption = f"The {unit} that {evidence.captions[0]}."
        yield html.image("Video", video.read_bytes(), caption, "gif")
