"""``%take``: the values that cells have made, but that were set aside and not bound.

They are a step's ``salvaged`` and ``withheld`` values. Taking one leaves it on offer, or a second
run of the same ``%take`` would get an older cell's value.

Invariant: listing loads no value, and no variable changes until all the named values have loaded.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from IPython.core.error import UsageError

from nbcancel._util import Loss, Participant, Recovery, list_names
from nbcancel.cancel import CancellationManager, call_interruptibly, checkpoint, summarize
from nbcancel.kernel.hidden_references import is_ipythons_own
from nbcancel.recovery.restore.salvage import Salvaged
from nbcancel.steps import Step
from nbcancel.variables.handles.handle import Handle, target_of
from nbcancel.variables.objects import is_constant
from nbcancel.widgets import tables

from . import ids
from .notebook import Notebook

_NOTHING_ON_OFFER = (
    "Nothing is on offer. Values are set aside only when a cell is forced, "
    "or when a background cell would replace a variable that you have changed, "
    "and last until Python is restarted."
)


@dataclass(frozen=True, eq=False)
class _Offer:
    """One value of one cell."""

    name: str
    step: Step
    values: Mapping[str, Any]

    @property
    def is_dropped(self) -> bool:
        return self.name not in self.values

    @property
    def is_salvaged(self) -> bool:
        return self.values is self.step.salvaged

    @property
    def may_be_half_done(self) -> bool:
        return self.is_salvaged or self.step.state != "done"

    @property
    def type_name(self) -> str:
        if isinstance(self.values, Salvaged):
            return self.values.type_name(self.name)
        return type(self.values[self.name]).__name__

    def is_bound_in(self, namespace: dict[str, Any]) -> bool:
        is_loaded = not isinstance(self.values, Salvaged) or self.values.is_loaded(self.name)
        return (
            is_loaded and self.name in namespace and namespace[self.name] is self.values[self.name]
        )

    def load(self) -> Any:
        what = f"the {self.name} of {self.step.title}"
        if self.is_dropped:
            raise UsageError(f"nothing was taken, as {what} has been dropped to free memory")
        try:
            value = call_interruptibly(self.values.__getitem__, self.name)
            if type(value) is Handle:
                target_of(value).check()
        except Exception as error:
            why = summarize(error)
            raise UsageError(f"nothing was taken, as {what} cannot be loaded ({why})") from None
        return value


class Offers(Participant):
    """Lists the values that are on offer in a notebook, and takes them."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        # By manager, which is what a step shares with its record in the history.
        self._taken = weakref.WeakKeyDictionary[CancellationManager, set[str]]()

    def show(self, source: str | None) -> None:
        """List them, or those of the cell with the ID ``source``."""
        offers = self._find(source)
        kept = [offer for offer in offers if not offer.is_dropped]
        if kept:
            newest = _newest(self._find(None))
            rows = [
                (each.name, each.type_name, each.step.title, self._marks(each, newest[each.name]))
                for each in kept
            ]
            print("Your variables are unchanged. These values are on offer:")
            print(tables.as_text(("Name", "Type", "From", "Notes"), rows))
            command = "%take NAME" + f" --from {kept[0].step.magic_id}" * bool(source)
            print(f"To take some, name them: {command}")
        if dropped := [f"{each.name} of {each.step.title}" for each in offers if each.is_dropped]:
            text = f"No longer on offer, and dropped to free memory: {list_names(dropped)}."
            print(text, file=sys.stderr)
        if not offers:
            print(_NOTHING_ON_OFFER)

    def take(self, names: list[str], source: str | None) -> None:
        """Bind all of these names, or none."""
        offers = self._find(source)
        newest = _newest(offers)
        if not offers:
            raise UsageError(f"nothing was taken. {_NOTHING_ON_OFFER}")
        if unknown := [name for name in names if name not in newest]:
            who = "no cell offers" if source is None else f"{offers[0].step.title} offers no"
            others = list_names(name for name, each in newest.items() if not each.is_dropped)
            raise UsageError(
                f"nothing was taken, as {who} {list_names(unknown)}. On offer: {others or 'none'}."
            )
        values = {newest[name]: newest[name].load() for name in names}
        checkpoint()
        namespace = self._notebook.shell.user_ns
        had = [offer for offer in values if offer.is_bound_in(namespace)]
        new = {offer: value for offer, value in values.items() if offer not in had}
        replaced = {offer.name: namespace[offer.name] for offer in new if offer.name in namespace}
        namespace.update({offer.name: value for offer, value in new.items()})
        for offer in had:
            print(f"Left {offer.name} unchanged: you have that of {offer.step.title} already.")
        for offer, value in new.items():
            rivals = [each for each in offers if each.name == offer.name and each is not offer]
            print("\n  ".join(self._report(offer, value, replaced, rivals)))
            self._taken.setdefault(offer.step.manager, set()).add(offer.name)
        if unfinished := [offer.name for offer in new if offer.may_be_half_done]:
            sys.stdout.flush()
            text = f"{list_names(unfinished)} may be half done, as the cell did not finish."
            print(text, file=sys.stderr)

    def losses(self, recovery: Recovery) -> list[Loss]:
        """A background cell's results are nowhere else. A forced cell's were lost with it."""
        offers = self._find(None) if recovery.restarts else []
        waiting = (each for each in offers if not (each.is_salvaged or self._was_taken(each)))
        return [
            Loss(f"the {each.name} of {each.step.title} that %take offered") for each in waiting
        ]

    def _find(self, source: str | None) -> list[_Offer]:
        """The newest cell's come first."""
        steps = [step for step in self._notebook.latest_session().steps if any(_offers_of(step))]
        if source is not None:
            others = f"These have values: {ids.list_titles(steps)}." if steps else _NOTHING_ON_OFFER
            steps = ids.find_steps(
                steps,
                [source],
                if_unknown=lambda what: f"there is nothing to take from {what}. {others}",
                is_at_stake=lambda step: True,
            )
        steps.sort(key=lambda step: -step.id)
        return [offer for step in steps for offer in _offers_of(step)]

    def _marks(self, offer: _Offer, newest: _Offer) -> str:
        namespace = self._notebook.shell.user_ns
        is_bound = offer.is_bound_in(namespace)
        marks = {
            "may be half done": offer.may_be_half_done,
            "you have it already": is_bound,
            f"would replace your {offer.name}": offer.name in namespace and not is_bound,
            "taken before": self._was_taken(offer) and not is_bound,
            f"needs --from {offer.step.magic_id}": newest.step.id != offer.step.id,
        }
        return "; ".join(mark for mark, applies in marks.items() if applies)

    def _was_taken(self, offer: _Offer) -> bool:
        return offer.name in self._taken.get(offer.step.manager, ())

    def _report(
        self, offer: _Offer, value: Any, replaced: dict[str, Any], rivals: list[_Offer]
    ) -> Iterator[str]:
        """The sentences about a value that has just been bound."""
        name, shell = offer.name, self._notebook.shell
        instead = f", in place of the {name} that you had" * (name in replaced)
        yield f"Took {name} from {offer.step.title}{instead}."
        if _can_change(value) and self._was_taken(offer):
            yield "You took it before, and it has any changes that you made to it then."
        elif _can_change(value) and offer.is_salvaged:  # each was pickled alone
            yield "It is a copy that shares nothing with your other variables."
        if name in replaced and _can_change(old := replaced[name]):
            holders = (key for key, held in shell.user_ns.copy().items() if held is old)
            if aliases := [key for key in holders if not is_ipythons_own(shell, key)]:
                yield f"The {name} that you had is still in {list_names(aliases)}."
        if older := [f"--from {each.step.magic_id}" for each in rivals if not each.is_dropped]:
            yield f"For an earlier cell's {name}, add {' or '.join(older)}."


def _offers_of(step: Step) -> Iterator[_Offer]:
    dropped = step.salvaged.dropped if isinstance(step.salvaged, Salvaged) else ()
    yield from (_Offer(name, step, step.salvaged) for name in sorted([*step.salvaged, *dropped]))
    yield from (_Offer(name, step, step.withheld) for name in sorted(step.withheld))


def _newest(offers: list[_Offer]) -> dict[str, _Offer]:
    """By name, of offers that are newest first."""
    newest: dict[str, _Offer] = {}
    for offer in offers:
        newest.setdefault(offer.name, offer)
    return newest


def _can_change(value: Any) -> bool:
    """Whether it matters which variables share it."""
    return not (is_constant(value) or issubclass(type(value), (ModuleType, FunctionType, type)))
