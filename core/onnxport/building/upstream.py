"""The part before this one, in a model of several, and the samples that it passes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxport._runner import network
from onnxport._support.arrays import ArrayStore
from onnxport.building.inputs.samples import Sample, as_samples
from onnxport.building.prepared import PreparedModel
from onnxport.runtimes.protocol import Runtime, active


@dataclass(frozen=True)
class Upstream:
    """The part that feeds this one, such as the encoder of a decoder."""

    path: Path
    """Its verified float32 file."""
    calls: network.Network
    """What that takes and gives."""
    samples: Sequence[Sample]
    held_out: Sequence[Sample]
    generated: Sequence[Sample]

    def feeds(self, model: PreparedModel) -> bool:
        """Return whether an output of this part is an input of `model`.

        A part is fed by name: an input takes the upstream output or input of the same name.
        """
        return any(tensor.name in model.plan.names for tensor in self.calls.outputs)

    def passed_on(
        self, samples: Sequence[Sample], model: PreparedModel, runtime: Runtime, store: ArrayStore
    ) -> list[Sample]:
        """Turn samples of this part into samples of `model`, by running this part's file.

        Inputs that this part does not give are random. So are the tokens of a decoder, which the
        runner never takes from an encoder's input of the same name.
        """
        plan, passed = model.plan, list[Sample]()
        generates = model.steps and model.steps.pipeline.inference.kind == "generate"
        names = [tensor.name for tensor in (*self.calls.inputs, *self.calls.outputs)]
        with active(runtime, self.path):
            for number, sample in enumerate(samples):
                known = dict(zip(names, [*sample.feed, *runtime.infer(sample.feed)], strict=True))
                if generates:
                    known.pop(plan.names[0], None)
                sizes = dict(model.sizes)
                for name, shape in zip(plan.names, plan.declared_shapes(), strict=True):
                    given = zip(shape, known[name].shape if name in known else (), strict=False)
                    sizes |= {dim: size for dim, size in given if isinstance(dim, str)}
                drawn = zip(plan.names, model.draw(sizes, number), strict=True)
                for own in as_samples(sample.label, [known.get(*pair) for pair in drawn], plan):
                    passed.append(replace(own, feed=store.keep(own.feed), file=sample.file))
        return passed
