"""Keeps crews warm between jobs, as many as there is room for."""

from __future__ import annotations

from harness.engine import placement
from harness.engine.crew import Crew
from harness.engine.dispatcher import Dispatcher
from harness.model.jobs import CrewSpec, Job

_MOST_CPU_RANKS = 64
_MOST_WARM_RANKS_A_GPU = 24


class Pool:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._taken: dict[int, None] = {}  # The ids of crews, from the least recently used on.

    def warm(self) -> list[Crew]:
        """The crews that can take a job, the least recently used first."""
        crews = {crew.id: crew for crew in self._dispatcher.crews if not crew.ending}
        self._taken = {id: None for id in self._taken if id in crews}
        return [crews.pop(id) for id in self._taken] + list(crews.values())

    def matching(self, spec: CrewSpec) -> list[Crew]:
        return [crew for crew in self.warm() if crew.spec == spec]

    def rivals(self, spec: CrewSpec) -> list[Crew]:
        """The warm crews that take up the same kind of room as one with this spec would."""
        return [crew for crew in self.warm() if crew.spec.uses_gpus == spec.uses_gpus]

    def take(self, job: Job) -> Crew:
        """The best crew for the job. If none is warm, room is made and one is started."""
        dispatcher, spec = self._dispatcher, job.crew
        dispatcher.catch_up()
        dispatcher.close([crew for crew in self.warm() if crew.broken and crew.jobs], wait=False)
        if spec.exclusive:
            keep = self.matching(spec)[:1]
            dispatcher.close([crew for crew in dispatcher.crews if crew not in keep], wait=True)
        elif job.memory:
            dispatcher.close([crew for crew in dispatcher.crews if crew.ending], wait=True)
        if matching := self.matching(spec):
            crew = max(matching, key=lambda crew: (crew.ready, crew.jobs > 0))
        else:
            while (rivals := self.rivals(spec)) and not self.has_room(spec):
                dispatcher.close(rivals[:1], wait=spec.uses_gpus)
            crew = dispatcher.start(job)
        self._taken.pop(crew.id, None)
        self._taken[crew.id] = None
        return crew

    def has_room(self, spec: CrewSpec) -> bool:
        rivals, nodes = self.rivals(spec), self._dispatcher.nodes
        if not spec.uses_gpus:
            return spec.size + sum(crew.spec.size for crew in rivals) <= _MOST_CPU_RANKS * len(nodes)
        wanted = placement.place(spec, nodes)
        load = placement.gpu_load(wanted + [place for crew in rivals for place in crew.placements])
        # Idle ranks get at most a third of the memory.
        return all(
            load[place.gpu.uuid] <= min(_MOST_WARM_RANKS_A_GPU, place.gpu.free // (3 * placement.RANK_MEMORY))
            for place in wanted
            if place.gpu
        )
