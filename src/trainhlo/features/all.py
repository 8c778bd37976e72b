"""Lists the features, in the order in which their hooks are called."""

from typing import Any

from trainhlo.capture.feature import Feature
from trainhlo.capture.session import Session
from trainhlo.features.branches.absent_gradients import AbsentGradients
from trainhlo.features.branches.cond import Cond
from trainhlo.features.branches.extremes import extreme_of_tensors
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.branches.statements import Statements
from trainhlo.features.collectives.stand_ins import Collectives
from trainhlo.features.composites.regions import Regions
from trainhlo.features.distributions import Distributions
from trainhlo.features.python_state.kept_gradients import KeptGradients
from trainhlo.features.python_state.variables import Variables
from trainhlo.features.recurrent import Recurrent
from trainhlo.features.rewriting.functions import Rewriting
from trainhlo.features.rewriting.handlers import Handlers
from trainhlo.features.selections.counts import Counts
from trainhlo.features.selections.functions import Selections
from trainhlo.features.selections.packed import PackedSequences
from trainhlo.features.selections.padding import Paddings
from trainhlo.features.selections.slices import Slices
from trainhlo.features.sparse import Sparse


def all_features(session: Session, composites: Any, marks_attention: bool) -> list[Feature]:
    tracer = session.tracer
    rewriting, gradients, paddings = Rewriting(session), Gradients(session), Paddings(tracer)
    rewriting.stand_ins.of_tensors = extreme_of_tensors(tracer, gradients, rewriting.joined)
    return [
        # The step's Python.
        rewriting,
        rewriting.joined,
        Handlers(rewriting, session.step.calls),
        Variables(session),
        KeptGradients(session, gradients),
        # Replicas average the gradients after all else that ends a backward pass.
        Collectives(session, gradients),
        # Branches.
        Statements(session, rewriting, gradients),
        gradients,
        Cond(session, gradients),
        # Composites see an update without its gates, so they come after those.
        AbsentGradients(session, gradients),
        Regions(session, paddings, composites, marks_attention),
        # Torch functions that need more than their ops.
        Distributions(tracer.checks),
        Sparse(tracer, gradients, paddings),
        paddings,
        Counts(paddings),
        PackedSequences(paddings),
        Selections(paddings),
        Slices(paddings),
        Recurrent(tracer),
    ]
