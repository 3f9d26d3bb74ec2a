"""`fit_default` for every task."""

import pytest
from transformer_cases import TASKS, make_learner


@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_and_says_what_it_chose(task, capsys):
    learn = make_learner(task)
    before, names = learn.validate()[0], learn.metrics.attrgot("name")
    learn.fit_default(2)
    assert learn.validate()[0] < before
    assert learn.metrics.attrgot("name") == names
    assert "which has the best validation" in capsys.readouterr().out
