"""Kernel Tuner's check of an answer, with a shortcut that spares downloading the outputs.

The daemon's comparison is not quite `np.allclose`. So it only ever accepts, with tolerances a little tighter than
Kernel Tuner's, and whatever it does not accept is downloaded for Kernel Tuner to judge.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from kernel_tuner import core, util
from kernel_tuner.accuracy import Tunable
from numpy.typing import NDArray

from arenad.client import SweepResult
from arenad.client._spec import SweepOptions
from arenad.tuning.kernel_tuner.arguments import array_indices, flatten, unflatten

_RTOL = 1e-5  # NumPy's default, which Kernel Tuner leaves alone
# Shares of a tolerance. What is left covers NumPy's rounding, and its scaling by the output rather than the answer.
_FOR_DAEMON = 0.97
_FOR_CAST = 0.01


@dataclass
class AnswerCheck:
    tuning_options: Any
    output_observers: Sequence[Any]
    on_daemon: bool = True

    def answer_for(self, params: Mapping[str, object]) -> Any:
        answer = self.tuning_options.answer
        return answer.select_for_configuration(params) if isinstance(answer, Tunable) else answer

    def sweep_options(self, instance: Any) -> SweepOptions:
        given, arguments = self.tuning_options, instance.arguments
        if not (given.answer or given.verify or self.output_observers):
            return {}
        answer = self.answer_for(instance.params)
        if answer and len(answer) != len(arguments):
            raise TypeError(f"`answer` has {len(answer)} entries, and there are {len(arguments)} arguments.")
        plain = not (given.verify or self.output_observers) and isinstance(given.atol, numbers.Real)
        if self.on_daemon and plain and 0 <= given.atol < math.inf:
            casts = {i: _cast(np.asarray(a), arguments[i], given.atol) for i, a in enumerate(answer) if a is not None}
            if (expect := {i: cast for i, cast in casts.items() if cast is not None}).keys() == casts.keys():
                rtol, atol = _RTOL * _FOR_DAEMON, given.atol * _FOR_DAEMON
                return {"expect": expect, "rtol": rtol, "atol": atol, "check_inputs": False}
        outputs = [i for i in array_indices(arguments) if not answer or answer[i] is not None]
        return {"download": outputs, "download_again": bool(given.verify or not self.output_observers)}

    def judge(self, instance: Any, result: SweepResult) -> None:
        """Raises what Kernel Tuner does for a wrong answer: of the first run, or of one after the timed ones."""
        failed = f"Kernel result verification failed for: {util.get_config_string(instance.params)}"
        if not self._is_right(instance, result.downloads, self.output_observers):
            raise RuntimeError(failed)
        if result.later_downloads and not self._is_right(instance, result.later_downloads, ()):
            raise RuntimeError(f"{failed}. It was right at first, and wrong after it was timed.")

    def _is_right(self, instance: Any, downloads: Mapping[int, NDArray[Any]], observers: Sequence[Any]) -> object:
        given, answer = self.tuning_options, self.answer_for(instance.params)
        if answer is not None:
            answer = [None if entry is None else np.array(entry) for entry in answer]
        outputs = [unflatten(downloads[i], a) if i in downloads else None for i, a in enumerate(instance.arguments)]
        for observer in observers:
            observer.process_output(answer, outputs)
        if given.verify:
            return given.verify(answer, outputs, atol=given.atol)
        return observers or core._default_verify_function(instance, answer, outputs, given.atol, given.verbose)


def _cast(answer: NDArray[Any], argument: object, atol: float) -> NDArray[Any] | None:
    """The answer in the argument's dtype, if the daemon can safely compare with that."""
    if not isinstance(argument, np.ndarray) or answer.size != argument.size:
        return None
    dtype = argument.dtype
    whole = dtype.kind in "iub"
    if not (whole or dtype.char in "fdFD") or answer.dtype.kind not in "iubfc" or not np.can_cast(dtype, answer.dtype):
        return None
    if np.iscomplexobj(answer) != np.iscomplexobj(argument) or not np.isfinite(answer).all():
        return None
    with np.errstate(all="ignore"):
        cast = answer.astype(dtype, copy=False)
    share = 0 if whole else _FOR_CAST
    faithful = cast is answer or np.allclose(cast, answer, _RTOL * share, atol * share)
    return flatten(cast, argument) if faithful else None
