"""The loader calls a sampler's `set_epoch` for a script that does not call it itself."""

from typing import Any

from torch.utils.data import DataLoader

from oarlock.parallel.loader.agreement import samplers_of


class _SetEpoch:
    """This wrapper of a sampler's `set_epoch` notes that the script has called it.

    The sampler's attributes would not show a call with the epoch that it has already.
    """

    def __init__(self, method: Any) -> None:
        self._method, self.is_called = method, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.is_called = True
        return self._method(*args, **kwargs)


class SamplerEpochs:
    def __init__(self, loader: DataLoader[Any]) -> None:
        samplers = [each for each in samplers_of(loader) if hasattr(each, "set_epoch")]
        outermost = (loader.sampler, loader.batch_sampler)
        self._outermost: list[Any] = [x for x in samplers if any(x is y for y in outermost)]
        self._samplers = [each for each in samplers if hasattr(each, "__dict__")]
        #: A call from before the loader was wrapped may have left its epoch in these attributes.
        self._earlier: list[tuple[Any, str, int]] = []
        for each in self._samplers:
            if not isinstance(each.set_epoch, _SetEpoch):
                attributes = vars(each).items()
                self._earlier += [(each, k, x) for k, x in attributes if type(x) is int and x > 0]
                vars(each)["set_epoch"] = _SetEpoch(each.set_epoch)

    def set(self, epoch: int) -> None:
        if any(each.set_epoch.is_called for each in self._samplers):
            return
        earlier, self._earlier = self._earlier, []
        self._set_all(epoch)
        for sampler, name, old in earlier:
            if old != epoch and vars(sampler).get(name) is epoch:
                sampler.set_epoch(old)
                if vars(sampler)[name] == old:  # So it is not a counter that each epoch resets.
                    return
                self._set_all(epoch)

    def _set_all(self, epoch: int) -> None:
        for each in self._outermost:
            each.set_epoch(epoch)
        for each in self._samplers:
            each.set_epoch.is_called = False
