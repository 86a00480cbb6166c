"""A torch without one of the private names loses one feature, and says so."""

import json

import pytest

from monitor.torch_private import needs
from tests.harness import REPOSITORY, run_python

NEEDS = {name: each for name, each in vars(needs).items() if isinstance(each, needs.Need)}
#: What goes with each, besides the features that rest on it.
LOST = {
    "PASSES": {"activation", "loss", "clipping", "collectives", "trace", "activations_bytes", "estimate"},
    "CLIPPING": {"clipping"},
    "COLLECTIVES": {"collectives"},
    "TRACES": {"trace", "estimate"},
    "MEMORY_COUNTS": {"weights_bytes", "activations_bytes", "estimate"},
    "SAVED_TENSORS": {"activations_bytes"},
}


def own_names(feature):
    return [name for name in NEEDS[feature].names if feature == "PASSES" or name not in needs.PASSES.names]


@pytest.mark.slow
def test_each_feature_goes_alone_and_with_a_note():
    cases = {"nothing": [], **{feature: own_names(feature) for feature in LOST}}
    command = f"from tests.without_names import try_each; try_each({cases!r})"
    lines = [line for line in run_python(command, cwd=REPOSITORY).stdout.splitlines() if not line.startswith("[Gloo]")]
    outcomes = dict(zip(cases, map(json.loads, lines), strict=True))
    whole = outcomes.pop("nothing")
    assert set(whole["recorded"]) >= {"unclipped", "grad", "weight", "state", *(LOST["PASSES"] - {"activations_bytes"})}
    for feature, outcome in outcomes.items():
        assert outcome["weights"] == whole["weights"]
        assert set(whole["recorded"]) - set(outcome["recorded"]) == LOST[feature] & set(whole["recorded"]), feature
        assert any(note.startswith(NEEDS[feature].loss) for note in outcome["notes"]), feature
        assert all(" has no torch." in note or note.startswith("no loss") for note in outcome["notes"]), outcome[
            "notes"
        ]
        assert set(outcome["alerts"]) <= {"clip_before_unscale"}


def test_a_lack_names_the_loss_the_version_and_the_name():
    assert needs.Need("nothing is lost", ("torch:Tensor.sum",)).lack == ""
    lack = needs.Need("sums are off", ("torch:Tensor.sum", "torch.no_module:name")).lack
    assert lack.startswith("sums are off, as torch 2.")
    assert "has no torch.no_module.name." in lack
