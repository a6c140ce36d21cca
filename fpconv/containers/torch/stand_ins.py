"""Inert stand-ins for objects of foreign classes, and their way back into a pickle.

A stand-in only remembers how the file said to build the object. Nothing is imported or called.
"""

import pickle
from collections import OrderedDict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from fpconv.containers.torch.scan import Global


class ForeignClass(type):
    """Stands in for a class or a function."""

    named: Global
    filled_as: type | None
    recipes: "Recipes"

    def __call__(cls, *args: Any) -> Any:
        return cls.stand_in(pickle.REDUCE, args)

    def stand_in(cls, opcode: bytes, args: tuple[Any, ...]) -> Any:
        # Torch's loader fills nothing but plain containers, so one takes the object's place.
        made: Any = object.__new__(cls)  # type: ignore[arg-type]
        if cls.filled_as:
            made = OrderedDict() if cls.filled_as is dict else []
        cls.recipes[id(made)] = Recipe(made, cls, opcode, args)
        return made


@dataclass
class Recipe:
    made: Any
    foreign: ForeignClass
    opcode: bytes
    args: tuple[Any, ...]
    built_with: list[Any] = field(default_factory=list)

    @property
    def states(self) -> list[Any]:
        if isinstance(self.made, OrderedDict) and vars(self.made):
            return [vars(self.made)]
        return self.built_with


Recipes = dict[int, Recipe]  # by the id of what was made


def foreign_class(named: Global, filled_as: type | None, recipes: Recipes) -> ForeignClass:
    members = {
        "named": named,
        "filled_as": filled_as,
        "recipes": recipes,
        "__new__": lambda cls, *args: cls.stand_in(pickle.NEWOBJ, args),
        "__setstate__": lambda self, state: recipes[id(self)].built_with.append(state),
    }
    return ForeignClass("StandIn", (), members)


def pickle_module(recipes: Recipes) -> Any:
    """For `torch.save`: writes each stand-in back as the instructions that it came from."""

    # The C pickler would import each class, to check its name.
    pure_python: Any = pickle._Pickler

    class Pickler(pure_python):  # type: ignore[misc]
        def save(self, obj: Any, save_persistent_id: bool = True) -> None:
            if isinstance(obj, ForeignClass):
                self.write(pickle.GLOBAL + f"{obj.named.module}\n{obj.named.name}\n".encode())
            elif id(obj) in recipes and id(obj) not in self.memo:
                self._save_stand_in(recipes[id(obj)])
            else:
                super().save(obj, save_persistent_id)

        def _save_stand_in(self, recipe: Recipe) -> None:
            self._save_all(recipe.foreign, recipe.args, then=recipe.opcode)
            self.memoize(recipe.made)
            if isinstance(recipe.made, list):
                for item in recipe.made:
                    self._save_all(item, then=pickle.APPEND)
            elif isinstance(recipe.made, dict):
                for pair in recipe.made.items():
                    self._save_all(*pair, then=pickle.SETITEM)
            for state in recipe.states:
                self._save_all(state, then=pickle.BUILD)

        def _save_all(self, *objects: Any, then: bytes) -> None:
            for obj in objects:
                self.save(obj)
            self.write(then)

    return SimpleNamespace(Pickler=Pickler, dump=pickle.dump, __name__="pickle")
