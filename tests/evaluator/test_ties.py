import pytest
import torch

from kernelsweep.evaluator.judge.answers.ties import with_ties_broken_alike
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.values import split_output

RULES = Rules(EvalSettings())
_DRAW = torch.Generator().manual_seed(0)
SCORES = torch.randint(1, 7, (40, 24), generator=_DRAW).float()
PAYLOAD = torch.rand(40, 24, generator=_DRAW)
# Far less than the tolerance, but enough to decide every tie.
NUDGED = SCORES + 1e-5 * torch.rand(40, 24, generator=_DRAW)

SELECTIONS = {
    "topk": lambda x: x.topk(5),
    "smallest_along_rows": lambda x: x.topk(3, dim=0, largest=False).indices.t(),
    "argmax": lambda x: x.argmax(1),
    "argmin_of_all": lambda x: x.argmin(),
    "max": lambda x: x.max(0, keepdim=True),
    "median": lambda x: x.median(1),
    "sort": lambda x: x.sort(descending=True),
    "slice_of_an_argsort": lambda x: x.argsort(1)[:, :4].int().reshape(-1),
    "with_what_they_select": lambda x: (at := x.topk(2).indices, PAYLOAD.gather(1, at)),
}


def _mismatch(reference, output):
    def rerun(watch):
        with watch:
            return Outputs(*split_output(reference(SCORES)))

    actual, plain = Outputs(*split_output(output)), Outputs(*split_output(reference(SCORES)))
    assert compare(plain, actual, RULES).mismatch
    *_, nearest = plain, *with_ties_broken_alike(rerun, actual, RULES)
    return compare(nearest, actual, RULES).mismatch


@pytest.mark.parametrize("name", SELECTIONS)
def test_any_of_the_tied_may_be_chosen_and_no_other(name):
    select = SELECTIONS[name]
    assert not _mismatch(select, select(NUDGED))
    assert _mismatch(select, select(-NUDGED))


def test_an_index_must_be_in_range_and_taken_once():
    def select(x):
        return x.topk(2).indices

    chosen = select(NUDGED)
    assert _mismatch(select, chosen[:, :1].expand(-1, 2))
    assert _mismatch(select, chosen - 24)


def test_what_is_selected_must_follow_the_indices():
    select = SELECTIONS["with_what_they_select"]
    assert "output[1]" in _mismatch(select, (select(NUDGED)[0], select(SCORES)[1]))


def test_a_stable_sort_leaves_no_choice():
    assert _mismatch(lambda x: x.argsort(stable=True), NUDGED.argsort())


def test_a_choice_that_is_not_returned_may_be_the_runner_up():
    def select(x):
        return PAYLOAD[:, :2].gather(1, x[:, :2].argmax(1, keepdim=True))

    assert not _mismatch(select, select(NUDGED))
    assert _mismatch(select, select(-NUDGED))


@pytest.mark.parametrize("largest", [True, False])
def test_any_three_of_six_that_tie_may_be_taken_unseen(largest):
    """Each row's best two stand alone, and the next six are equal."""
    ranks = torch.rand(SCORES.shape, generator=torch.Generator().manual_seed(1)).argsort(1)
    scores = ranks.masked_fill((ranks >= 2) & (ranks < 8), 2).float() * (-1 if largest else 1)

    def total(scores):
        return PAYLOAD.gather(1, scores.topk(5, largest=largest).indices).sum(1)

    assert not _mismatch(lambda _: total(scores), total(scores + NUDGED - SCORES))
    assert _mismatch(lambda _: total(scores), total(scores.roll(1, 1)))
