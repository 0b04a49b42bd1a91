"""The oracle itself, against a case worked out from the contract."""

import numpy as np

from tests import oracle


def test_rows_are_grouped_by_expert_and_ordered_by_rank_token_and_choice():
    ids = np.array([[[1, 0], [3, 1]], [[1, -1], [9, 2]]])
    plan = oracle.plan(ids, num_experts=4, align=2)
    assert plan.capacity == 10
    assert plan.rank.tolist() == [[[0, 0], [1, 0]], [[0, -1], [-1, 1]]]
    assert plan.row.tolist() == [[[2, 0], [2, 3]], [[4, -1], [-1, 0]]]
    assert plan.fields["row_expert"][0].tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
    assert plan.fields["num_invalid"].tolist() == [[0], [1]]


def test_overflow_cuts_to_a_level_and_gives_the_rest_to_the_lowest_experts():
    assert oracle.keep([5, 1, 5, 5], capacity=12, align=1) == [4, 1, 4, 3]
    assert oracle.keep([3, 1, 9], capacity=9, align=2) == [3, 1, 2]
    assert oracle.keep([3, 1], capacity=1, align=2) == [0, 0]
