"""A run's trials: their lines in trials.jsonl, their weights, and the results that strategies see."""

from typing import Any

import jax
import numpy as np

from medsearch_jax.errors import UserError
from medsearch_jax.genome import to_json
from medsearch_jax.model import Variables
from medsearch_jax.search.context import SearchContext
from medsearch_jax.search.protocol import Result, Trial
from medsearch_jax.search.trial_io import GenomeWithVariables, TrialInput, TrialOutput
from medsearch_jax.store import files
from medsearch_jax.store.workdir import Workdir


class TrialStore:
    """Stores trials in the order of their ids.

    A result is always read from its record, so a resumed run sees exactly what an uninterrupted one does.

    Attributes:
      records: the lines of trials.jsonl. In a resumed run they are ahead of `results`.
      results: those that the driver has reached.
    """

    def __init__(self, workdir: Workdir, context: SearchContext, key: jax.Array) -> None:
        self._workdir, self._context, self._key = workdir, context, key
        self.records: list[dict[str, Any]] = files.read_lines(workdir.trials)
        self.results: list[Result] = []
        self._partial_variables: dict[int, Variables] = {}

    @property
    def search_results(self) -> list[Result]:
        """The results of the search rounds, without the final trainings."""
        return [result for result in self.results if result.trial.stage == "search"]

    def make_input(self, trial_id: int, trial: Trial) -> TrialInput:
        """Returns the trial with its key and the weights that it reads."""
        key_data = np.asarray(jax.random.key_data(jax.random.fold_in(self._key, trial_id)))
        parent = self.load_network(trial.parent) if trial.inherit and trial.parent is not None else None
        teacher = None if trial.teacher is None else self.load_network(trial.teacher)
        ensemble_members = tuple(map(self.load_network, trial.ensemble_member_ids))
        return TrialInput(trial_id, trial, key_data, parent, teacher, ensemble_members)

    def load_network(self, trial_id: int) -> GenomeWithVariables:
        """Returns a trial's genome and trained weights."""
        genome = self.results[trial_id].genome
        return genome, self._partial_variables.get(trial_id) or self._workdir.load_weights(trial_id, genome)

    def is_ready(self, trial: Trial) -> bool:
        """Whether all trials whose weights it reads have run, and none has failed."""
        ids = (trial.parent if trial.inherit else None, trial.teacher, *trial.ensemble_member_ids)
        return all(i is None or (i < len(self.results) and not self.results[i].error) for i in ids)

    def write(self, trial_id: int, trial: Trial, output: TrialOutput, seconds: float, elapsed_seconds: float) -> None:
        """Stores the next trial's output, unless an earlier command already has."""
        if trial_id < len(self.records):
            return
        if output.variables is not None:
            self._workdir.save_weights(trial_id, output.variables)
        timing = {"seconds": round(seconds, 3), "clock": round(elapsed_seconds, 3)}
        record = self._make_record(trial_id, trial, output) | timing
        files.append_line(self._workdir.trials, record)
        self.records.append(record)

    def read_next(self, trial: Trial) -> None:
        """Appends the next record to `results`, as the result of `trial`."""
        record = self.records[len(self.results)]
        if record["digest"] != trial.genome.digest:
            raise UserError(
                f"{self._workdir.path} cannot be resumed: another release or strategy chose its trial {record['id']}. "
                "Its models and report still open. Give a new --workdir."
            )
        self.results.append(_make_result(trial, record))

    def add_partial_result(self, trial: Trial, output: TrialOutput) -> None:
        """Counts an interrupted training as a result, without storing it: a resumed run repeats it."""
        if output.variables is not None and output.steps:
            self._partial_variables[len(self.results)] = output.variables
            self.results.append(_make_result(trial, self._make_record(len(self.results), trial, output)))

    def _make_record(self, trial_id: int, trial: Trial, output: TrialOutput) -> dict[str, Any]:
        genome, score = trial.genome, output.score
        return {
            "id": trial_id,
            "stage": trial.stage,
            "parent": trial.parent,
            "inherited": trial.inherit,
            "mates": list(trial.ensemble_member_ids),
            "teacher": trial.teacher,
            "fold": trial.fold,
            "operators": [str(edit) for edit in trial.edits],
            "note": trial.note,
            "score": score and score.value,
            "start_score": output.start_score,
            "error": output.error,
            "params": genome.params,
            "flops": genome.flops(self._context.image_shape),
            "steps": output.steps,
            "work": round(output.steps * self._context.estimate_step_cost(genome), 4),
            "busy_seconds": round(output.train_seconds, 3),
            "digest": genome.digest,
            "genome": to_json(genome),
            "curve": list(output.curve),
            "thresholds": [float(value) for value in score.thresholds] if score else [],
            "samples": score.per_image_scores.round(7).tolist() if score else [],
        }


def _make_result(trial: Trial, record: dict[str, Any]) -> Result:
    if record["error"]:
        return Result(record["id"], trial, error=record["error"])
    return Result(record["id"], trial, record["score"], tuple(record["samples"]), tuple(record["thresholds"]))
