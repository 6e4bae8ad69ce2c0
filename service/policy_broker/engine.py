"""One tick of a worker: decode, route, run, reply. Only the event loop's thread comes here, so nothing takes a lock.

A call usually passes all four stages in one tick. One whose job goes to a helper thread carries on in a later tick.
"""

from collections.abc import Callable, Iterable, Mapping

from policy_broker.calls import Call, PendingCall
from policy_broker.inference.scheduler import DecodingScheduler, Helpers, Scheduler

# Gives the reply at once, or what is pending for it. Raising refuses the call.
Handler = Callable[[Call], bytes | PendingCall]


class Engine:
    def __init__(
        self, handlers: Mapping[str, Handler], refuse: Callable[[Call, Exception], None], helpers: Helpers
    ) -> None:
        self._handlers = handlers
        self._refuse = refuse
        self._helpers = helpers
        self._decoders = DecodingScheduler(helpers)
        self._models = Scheduler(helpers)
        self._deferred: list[Call] = []

    def tick(self, calls: Iterable[Call]) -> bool:
        """Returns whether the next tick has work even if no call arrives."""
        calls, self._deferred = [*self._deferred, *calls], []

        decoded = [pending for call in calls if (pending := self._decode(call))]
        decoded += [job.take_owner() for job in self._decoders.run()]

        for pending in decoded:
            self._route(pending)

        finished = self._models.run()

        for job in finished:
            pending = job.take_owner()
            pending.unfinished_jobs -= 1
            if not pending.unfinished_jobs:
                self._reply(pending)

        # Jobs that could not start in this tick are waiting for a helper, which wakes the loop.
        has_jobs = self._decoders.unfinished_jobs or self._models.unfinished_jobs
        return bool(self._deferred or (has_jobs and (decoded or finished)))

    def _decode(self, call: Call) -> PendingCall | None:
        """Returns the call if it is ready to be routed."""
        try:
            pending = self._handlers[call.method](call)
        except Exception as error:
            self._refuse(call, error)
            return None
        if isinstance(pending, bytes):
            call.reply(pending)
        elif pending.call is not call:  # its player is still waiting for another reply
            pending.followers += (call,)
        elif pending.decoding:
            self._decoders.submit(pending.decoding, pending)
        else:
            return pending
        return None

    def _route(self, pending: PendingCall) -> None:
        jobs = pending.route()
        pending.unfinished_jobs = len(jobs)
        for job in jobs:
            self._helpers.note(job.queue, pending.call.peer)
            self._models.submit(job, pending)
        if not jobs:
            self._reply(pending)

    def _reply(self, pending: PendingCall) -> None:
        try:
            pending.call.reply(pending.reply())
        except Exception as error:
            self._refuse(pending.call, error)
        if pending.decoding:
            self._decoders.release(pending.decoding)
        self._deferred += pending.followers
