"""The scheduler, on integers alone."""

from lanec.lanes.engine.scheduler import Scheduler


class Cells:
    """A memory of one cell for each row that a request has run."""

    def __init__(self, size, prompts):
        self.size, self.prompts, self.held = size, prompts, dict.fromkeys(prompts, 0)

    def allocate(self, request, most):
        rows = min(most, max(1, self.prompts[request] - self.held[request]))
        if sum(self.held.values()) + rows > self.size:
            return 0
        self.held[request] += rows
        return rows

    def preempt(self, request):
        self.held[request] = 0

    def should_wait(self, request, batch):
        return False


def queued(prompts, size=999, max_rows=8, max_batch=3):
    scheduler = Scheduler(max_rows, max_batch)
    for request in prompts:
        scheduler.add(request, None)
    return scheduler, Cells(size, prompts)


def test_each_running_request_gets_a_row_and_prompts_get_the_rest():
    scheduler, cells = queued({0: 2, 1: 15, 2: 4, 3: 1})
    batches = [scheduler.schedule(cells) for _ in range(4)]
    assert batches == [{0: 2, 1: 6}, {0: 1, 1: 7}, {0: 1, 1: 2, 2: 4}, {0: 1, 1: 1, 2: 1}]
    scheduler.paused.add(1)
    assert scheduler.schedule(cells) == {0: 1, 2: 1, 3: 1}


def test_the_youngest_is_preempted_and_returns_first_when_somebody_leaves():
    scheduler, cells = queued({0: 2, 1: 2, 2: 2, 3: 2}, size=8)
    assert [scheduler.schedule(cells) for _ in range(2)] == [{0: 2, 1: 2, 2: 2}, {0: 1, 1: 1}]
    assert (list(scheduler.waiting), scheduler.schedule(cells)) == ([2, 3], {0: 1, 1: 1})
    scheduler.remove(0)
    cells.preempt(0)
    assert scheduler.schedule(cells) == {1: 1, 2: 2}
