"""The options of a run, validated and converted to what the search and the workdir take."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medsearch_jax.api.spatial_rank import choose_spatial_rank
from medsearch_jax.data import DataOptions, Dataset
from medsearch_jax.errors import UserError
from medsearch_jax.genome import Genome, Recipe
from medsearch_jax.morphisms import OPERATORS, Morphism, inflate_genome
from medsearch_jax.networks import named_genome
from medsearch_jax.search import SearchContext, Strategy
from medsearch_jax.search.strategies import STRATEGIES
from medsearch_jax.search.strategies.fixed import Fixed
from medsearch_jax.settings import DEFAULT_BUDGET, STRATEGY_OPTIONS, NoOptions, Settings
from medsearch_jax.settings.extensions import (
    Option,
    import_reference,
    is_reference,
    list_operator_options,
    list_options,
)
from medsearch_jax.store.models import load_genome

GIVEN_GENOME = "given_genome.json"  # The workdir's copy of a genome that has no name.


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `search` or `train`, with the objects that some of them name.

    Attributes:
      extension_flags: `import`, and the values of the strategy's and the operators' own flags.
    """

    command: str
    source: str
    settings: Settings
    data_options: DataOptions
    strategy_factory: Callable[[SearchContext], Strategy[Any]]
    strategy_options: Any
    genome: Genome | None
    operators: tuple[Morphism, ...]
    extension_flags: Mapping[str, Any]

    @classmethod
    def parse(cls, command: str, data: Dataset | str | os.PathLike[str], options: Mapping[str, Any]) -> Request:
        """Validates the keyword arguments of `run_search` or `run_training`, and imports what they name."""
        values = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
        imports = _split_list(values.pop("import", ()))
        for reference in imports:
            import_reference("import", reference)
        extension_flags: dict[str, Any] = {"import": imports}
        data_options = _pop_data_options(data, values)
        factory: Any = Fixed
        strategy_options, operators = None, []
        if command == "search":
            factory = _resolve("strategy", STRATEGIES, values.get("strategy", Settings.strategy))
            strategy_class = getattr(factory, "func", factory)  # `func` is that of a partial.
            if is_reference(values.get("strategy")) and not hasattr(factory, "ask"):
                raise UserError(f"--strategy={values['strategy']} is no strategy: it must be a subclass of Strategy.")
            options_class = getattr(strategy_class, "Options", NoOptions)
            strategy_options = _construct(options_class, list_options(options_class), values, extension_flags)
            if not isinstance(values.get("strategy", ""), str):
                values["strategy"] = strategy_class.__name__
            specifications = _split_list(values.get("operators", ()))
            operators = [_resolve_operator(reference, values, extension_flags) for reference in specifications]
            values["operators"] = [
                reference if isinstance(reference, str) else reference.name for reference in specifications
            ]
            if values.get("trials") is None and values.get("budget") is None:
                values["budget"] = DEFAULT_BUDGET
        genome = _resolve_genome(values.get("genome"))
        if genome is not None:
            values["genome"] = GIVEN_GENOME
        settings = _make_settings(command, values)
        source = data.source if isinstance(data, Dataset) else os.fspath(data)
        return cls(
            command, source, settings, data_options, factory, strategy_options, genome, (*operators,), extension_flags
        )

    @property
    def flags(self) -> dict[str, Any]:
        """Every flag that affects the result, as JSON values."""
        values = {field.name: getattr(self.settings, field.name) for field in Settings.list_fields(self.command)}
        values |= {**self.extension_flags, **dataclasses.asdict(self.data_options)}
        return json.loads(json.dumps(values, default=repr))

    @property
    def stop_limits(self) -> dict[str, float | None]:
        """The total seconds and trials."""
        return {"budget": self.settings.seconds, "trials": self.settings.trials}

    def choose_spatial_rank(self, dataset: Dataset) -> int:
        """Returns 2 or 3. A strategy of the user's own gets slices unless `--spatial_dims` or `--genome` is 3D."""
        settings = self.settings
        genome = self.genome or (named_genome(settings.genome) if settings.genome else None)
        is_builtin = self.strategy_factory in STRATEGIES.values()
        spatial_dims = "2" if settings.spatial_dims == "auto" and not (genome or is_builtin) else settings.spatial_dims
        return choose_spatial_rank(dataset, spatial_dims, genome.spatial_rank if genome else None)

    def make_strategy(self, dataset: Dataset, spatial_rank: int) -> Strategy[Any]:
        """Returns the strategy for this data, with `--genome` adapted to its channels, classes and spatial rank."""
        settings = self.settings
        if self.command == "train":
            settings = dataclasses.replace(settings, final_epochs=settings.epochs)
        context, genome = SearchContext.from_dataset(dataset, settings, spatial_rank), None
        if settings.genome is not None:
            counts = (context.channel_count, context.task.outputs)
            genome = self.genome.adapted(*counts) if self.genome else named_genome(settings.genome, *counts)
            if bool(genome.output.scale) != context.task.segmentation:
                predicted, required = ("labels", "masks") if context.task.segmentation else ("masks", "labels")
                raise UserError(f"The --genome predicts {predicted}, and the data has {required}. Give another genome.")
            if genome.spatial_rank < spatial_rank:
                genome = inflate_genome(genome)
        return self.strategy_factory(
            dataclasses.replace(
                context, genome=genome, operators=self.operators, strategy_options=self.strategy_options
            )
        )


def _split_list(value: str | Sequence[Any]) -> list[Any]:
    return value.split(",") if isinstance(value, str) else list(value)


def _pop_data_options(data: Dataset | str | os.PathLike[str], values: dict[str, Any]) -> DataOptions:
    arguments = {
        field.name: values.pop(field.name) for field in dataclasses.fields(DataOptions) if field.name in values
    }
    if not isinstance(data, Dataset):
        return DataOptions(**arguments)
    if arguments:
        raise UserError(f"{min(arguments)} has no effect on data that is already loaded. Pass it to load.")
    return data.options


def _resolve(flag_name: str, registry: Mapping[str, Any], value: Any) -> Any:
    if is_reference(value):
        return import_reference(flag_name, value)
    if isinstance(value, str) and value not in registry:
        raise UserError(f"--{flag_name}={value} is unknown. Use module:Class, or one of: {', '.join(registry)}.")
    return registry[value] if isinstance(value, str) else value


def _resolve_operator(specification: Any, values: dict[str, Any], extension_flags: dict[str, Any]) -> Morphism:
    if isinstance(specification, type):
        raise UserError(f"An operator is an object, not a class. Write {specification.__name__}().")
    operator = _resolve("operators", OPERATORS, specification)
    if isinstance(operator, type):
        operator = _construct(operator, list_operator_options(operator), values, extension_flags)
    if not all(hasattr(operator, name) for name in ("name", "sites", "apply")):
        raise UserError(f"--operators={specification} is no morphism: it needs `name`, `sites` and `apply`.")
    return operator


def _construct(cls: type, options: Sequence[Option], values: dict[str, Any], extension_flags: dict[str, Any]) -> Any:
    """Constructs `cls` from its flags, which move from `values` to `extension_flags`."""
    reserved_names = {field.name for owner in (Settings, DataOptions) for field in dataclasses.fields(owner)}
    for flag_name, _, field in options:
        if flag_name in reserved_names:
            raise UserError(f"The field {cls.__name__}.{field.name} conflicts with the flag --{flag_name}. Rename it.")
        if flag_name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"--{flag_name} is missing: {cls.__name__}.{field.name} has no default.")
    instance = cls(**{field.name: values.pop(flag_name) for flag_name, _, field in options if flag_name in values})
    extension_flags |= {flag_name: getattr(instance, field.name) for flag_name, _, field in options}
    return instance


def _resolve_genome(value: Any) -> Genome | None:
    """Returns the genome of an object, a .json file or `module:name`; None for a built-in name or no value."""
    if isinstance(value, Genome | None):
        return value
    if os.fspath(value).lower().endswith(".json"):
        return load_genome(Path(value))
    if not is_reference(value):
        return None
    target = import_reference("genome", value)
    genome = target() if callable(target) else target
    if not isinstance(genome, Genome):
        raise UserError(f"--genome={value} must be a Genome or a function that returns one, not {genome!r}.")
    return genome


def _make_settings(command: str, values: Mapping[str, Any]) -> Settings:
    for name in sorted(values.keys() - {field.name for field in Settings.list_fields(command)}):
        owners = [owner for owner, options in STRATEGY_OPTIONS.items() if hasattr(options, name)]
        if owners and command == "search":
            strategy = values.get("strategy", Settings.strategy)
            raise UserError(f"--{name} is an option of --strategy={' or '.join(owners)}, not of {strategy}.")
        raise UserError(f"{command} has no option {name!r}. `medsearch {command} --help` lists them.")
    settings = Settings(**values)
    Recipe(**settings.recipe_overrides)
    if settings.budget and (settings.final_epochs or (command == "train" and settings.epochs)):
        flag = "--final_epochs" if command == "search" else "--epochs"
        hint = "Give one of them." if command == "train" else "Drop it, or give --trials in place of a budget."
        raise UserError(f"{flag} and the budget each say how long the final training is. {hint}")
    return settings
