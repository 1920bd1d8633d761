"""A scheduler without threads: tasks run when a test advances the clock or a caller waits."""

from math import inf

from ra_django.tasks import Scheduler


class FakeTask:
    """Implements the interface of `ra_django.tasks.Task` on the caller's thread."""

    def __init__(self, scheduler, function):
        self._scheduler = scheduler
        self._function = function
        self.next_run_at = inf
        self.is_running = False

    def schedule_run(self, max_delay=0):
        self.next_run_at = min(self.next_run_at, self._scheduler.clock() + max_delay)

    def wait_until_idle(self, timeout):
        self._scheduler.sleep(0)

    def get_running_seconds(self):
        # A run takes no fake time, but a result of 0 would mean that the task is idle.
        return 1e-9 if self.is_running else 0

    def run_function(self):
        self.next_run_at = inf
        self.is_running = True
        self._function()
        self.is_running = False


class FakeScheduler(Scheduler):
    """Advances `wall_clock`, a time_machine traveller, together with its own monotonic clock."""

    def __init__(self, wall_clock):
        self._wall_clock = wall_clock
        self._now = 0.0
        self._tasks = []

    def clock(self):
        return self._now

    def sleep(self, seconds):
        """Advance the clocks by `seconds`, and run each due task at its scheduled time."""
        wake_at = self._now + seconds
        while due_tasks := self._get_due_tasks(wake_at):
            next_task = min(due_tasks, key=lambda task: task.next_run_at)
            self._advance_clocks(next_task.next_run_at)
            next_task.run_function()
        self._advance_clocks(wake_at)

    def create_task(self, name, function):
        task = FakeTask(self, function)
        self._tasks.append(task)
        return task

    def create_connected_task(self, name, function):
        return self.create_task(name, function)

    def wait_for_result(self, future, timeout):
        self.sleep(0)
        return future.result(0)

    def run_query_with_timeout(self, query):
        return query()

    def stop_all_tasks(self):
        """Simulate killing every process: no existing task runs again."""
        self._tasks = []

    def _get_due_tasks(self, deadline):
        return [
            task for task in self._tasks if task.next_run_at <= deadline and not task.is_running
        ]

    def _advance_clocks(self, timestamp):
        if timestamp > self._now:
            self._wall_clock.shift(timestamp - self._now)
            self._now = timestamp
